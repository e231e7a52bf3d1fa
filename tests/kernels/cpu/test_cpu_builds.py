"""Other builds of the CPU library: every form under sanitizers, whatever this CPU has, and one for Arm."""

import ctypes
import os
import platform
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support import cpu_cases as cases
from vllm_mixedq.kernels.cpu.kernel import ISAS, CpuKernel
from vllm_mixedq.schemes.elements import ELEMENTS
from vllm_mixedq.schemes.names import parse_weight
from vllm_mixedq.schemes.schema import INT8_TOKEN

ROOT = Path(__file__).parents[3]
EMULATION = Path(__file__).with_name("avx512_emulation")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def setup_py():
    return runpy.run_path(str(ROOT / "setup.py"))


def run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result.stdout


def build(compiler, sources, folder):
    objects = [folder / f"{Path(source).stem}.o" for source in sources]
    commands = [
        [*compiler, *flags, "-c", source, "-o", folder / f"{Path(source).stem}.o"] for source, flags in sources.items()
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, commands))
    run([*compiler, "-shared", *objects, "-o", folder / "library.so"])
    return folder / "library.so"


def test_the_portable_form_compiles_for_arm(setup_py, tmp_path):
    if not (compiler := shutil.which("aarch64-linux-gnu-g++")):
        pytest.skip("there is no cross compiler (Debian's g++-aarch64-linux-gnu)")
    flags = [*setup_py["CPU_FLAGS"], "-Wl,--no-undefined"]
    library = build([compiler, *flags], setup_py["PORTABLE_SOURCES"], tmp_path)
    assert int.from_bytes(library.read_bytes()[18:20], "little") == 183  # ELF's number for AArch64


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds the x86 forms")
def test_every_form_under_sanitizers(setup_py, tmp_path):
    """The AVX-512 forms run on emulated intrinsics, in a library that believes that the CPU has them."""
    runtime = Path(run(["g++", "-print-file-name=libasan.so"]).strip())
    if not runtime.is_absolute() or "avx2" not in CpuKernel().isas:
        pytest.skip("it needs AddressSanitizer and AVX2")
    sources = {
        source: [f"-I{EMULATION}"] if "avx512" in source else flags for source, flags in setup_py["CPU_SOURCES"].items()
    }
    sources["csrc/cpu/dispatch.cpp"] = ["-D__builtin_cpu_supports(feature)=true"]
    library = build(["g++", *setup_py["CPU_FLAGS"], "-O0", "-Wno-psabi", *SANITIZERS], sources, tmp_path)
    preloaded = f"{runtime} {run(['g++', '-print-file-name=libstdc++.so']).strip()}"
    environment = os.environ | {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0"}
    report = run([sys.executable, "-m", "tests.kernels.cpu.test_cpu_builds", library], env=environment)
    assert report.split() == list(ISAS)


def check_form(kernel):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    for name in cases.SCHEMES:
        for tokens, rows, cols in [(1, 33, 135), (2, 9, 47), (3, 33, 48), (4, 5, 33), (11, 33, 135)]:
            weight = cases.uneven_weight(name, rows, cols)
            for dtype, input in [(torch.bfloat16, None), (torch.float32, None), (torch.float16, INT8_TOKEN)]:
                cases.check_product(kernel, weight, tokens, dtype, input)
        cases.check_one_token(kernel, name)
        cases.check_layout(kernel, weight)
        cases.check_layout_in_place(kernel, name)
        cases.check_quantizer(kernel, cases.uneven_values(33, 135).bfloat16(), parse_weight(name))
    for element in ELEMENTS.values():
        cases.check_every_code(kernel, element)
    for name in ("int8_channel_zp", "int4_channel"):
        cases.check_largest_sums(kernel, name)
    for name in ("int3_g32_zp", "nvfp4", "fp8_24x48"):
        cases.check_experts(kernel, name)


if __name__ == "__main__":
    for form in ISAS:
        check_form(CpuKernel(form, ctypes.CDLL(sys.argv[1])))
        print(form)
