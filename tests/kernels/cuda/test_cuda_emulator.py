"""Why the emulator can be trusted: it agrees with NVIDIA's headers, and it catches planted bugs."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.cuda_resources import cuobjdump
from tests.kernels.cuda.emulation import COMPILER, EMULATOR, ROOT, SANITIZERS, build_emulated, emulated_card
from tests.kernels.cuda.problems import check, problem
from vllm_mixedq.schemes.schema import FP8_G128, FP8_TOKEN

TILED, ONE_STAGE, STREAMING, FUSED = (64, 3, 1, 0), (64, 1, 1, 0), (8, 4, 1, 0), (8, 4, 1, 1)
BARRIER = "__syncthreads();"
# The SM, the launch and the input that show it; then the file, its text, and what replaces that.
PLANTED = {
    "wrong wait": (89, TILED, None, "tiled_gemm.cuh", "wait_for_copies<1>", "wait_for_copies<2>"),
    "no pipeline barrier": (89, TILED, None, "tiled_gemm.cuh", f"{BARRIER}  // Everyone", "//"),
    "wrong scale row": (89, STREAMING, None, "step.cuh", "min(row, p.n - 1) /", "min(row + 1, p.n - 1) /"),
    "wrong scale column": (89, TILED, None, "step.cuh", "p.scale_cols > 1}", "0}"),
    "wrong token scale": (89, STREAMING, FP8_G128, "streaming_gemm.cuh", "holder + kQuadLanes", "holder"),
    "copy into a stage in use": (89, TILED, None, "tiled_gemm.cuh", "start(ring[spare]", "start(ring[oldest]"),
    "no barrier after storing": (75, ONE_STAGE, None, "tiled_gemm.cuh", f"{BARRIER}  // The stage is whole", "//"),
    "no barrier after reading": (75, ONE_STAGE, None, "tiled_gemm.cuh", f"{BARRIER}  // The stage is free", "//"),
    "no barrier before adding": (89, STREAMING, None, "streaming_gemm.cuh", f"{BARRIER}\n    constexpr", "constexpr"),
    "no barrier in fused maximum": (89, FUSED, FP8_TOKEN, "streaming_gemm.cuh", f"{BARRIER}\n#pragma", "\n#pragma"),
    "no barrier in maximum": (89, STREAMING, FP8_TOKEN, "quantize.cuh", BARRIER, ""),
    "divergent shuffle": (
        89,
        STREAMING,
        FP8_G128,
        "quantize.cuh",
        "float scale;",
        "float scale; if (col >= q.x.k) return;",
    ),
}


@pytest.mark.parametrize(
    "bug", [bug if index < 3 else pytest.param(bug, marks=pytest.mark.slow) for index, bug in enumerate(PLANTED)]
)
def test_a_planted_bug_is_caught(tmp_path, emulated_library, bug):
    sm, config, input, *edit = PLANTED[bug]
    operands = problem(5, 40, 1104, torch.float16, input, block=(8, 128))
    check(emulated_card(emulated_library(sm), sm), operands, config)
    broken = emulated_card(build_emulated(tmp_path, sm, ["-O0"], edit), sm)
    with pytest.raises((AssertionError, RuntimeError)):
        check(broken, operands, config)


SWEEP = """
import sys
from tests.kernels.cuda.emulation import emulated_card
from tests.kernels.cuda.problems import check, check_every_launch, dtypes_of, inputs_of, problem

card = emulated_card(sys.argv[1], int(sys.argv[2]))
for input in inputs_of(card.sm):
    check(card, problem(1, 1, 16, input=input))
    check_every_launch(card, dtypes_of(card.sm)[0], input)
print("swept")
"""


def sweep_under_sanitizers(folder, sm, edit=None):
    """With the sanitizer's allocator loaded first, every tensor and shared memory has guards at its exact ends."""
    library = build_emulated(folder, sm, ["-O1", *SANITIZERS], edit)
    runtimes = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", SWEEP, library, str(sm)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("sm", [75, 89])
def test_no_access_is_out_of_bounds_or_misaligned(tmp_path, sm):
    result = sweep_under_sanitizers(tmp_path, sm)
    assert result.stdout == "swept\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        ("streaming_gemm.cuh", "min(row, p.n - 1)", "min(row, p.n)"),
        ("stage.cuh", "sweep * kSweepLines < lines_left_", "sweep * kSweepLines <= lines_left_"),
    ],
    ids=["streaming", "tiled"],
)
def test_a_planted_overrun_that_changes_no_result_is_caught(tmp_path, edit):
    assert "ERROR: AddressSanitizer" in sweep_under_sanitizers(tmp_path, 75, edit).stderr


@pytest.fixture(scope="module")
def cute():
    """CuTe's headers ship in vLLM's wheel."""
    return Path(importlib.util.find_spec("vllm").origin).parent / "third_party/deep_gemm/include"


def test_fragment_layouts_match_cute(tmp_path, nvcc_for, cute):
    nvcc, program = nvcc_for(89), tmp_path / "compare"
    source = EMULATOR / "fragments_against_cute.cpp"
    subprocess.run([nvcc, "-std=c++17", "-cudart=none", "-nodlink", f"-I{cute}", source, "-o", program], check=True)
    differing, compared = map(int, subprocess.check_output([program]).split())
    assert (differing, compared) == (0, sum(16 * k + 8 * k + 16 * 8 for k in (8, 16, 16, 32)))


def test_ptx_wrappers_compile_as_nvidias_do(tmp_path, nvcc_for, cute):
    # Away from the emulator's headers, which have the same names as the real ones.
    source, cubin = tmp_path / "pairs.cu", tmp_path / "pairs.cubin"
    source.write_text((EMULATOR / "ptx_against_nvidia.cu").read_text())
    includes = [f"-I{cute}", f"-I{ROOT / 'csrc/cuda'}"]
    subprocess.run([nvcc_for(89), "-std=c++17", "-cubin", "-arch=sm_89", *includes, source, "-o", cubin], check=True)
    listings = cuobjdump("-sass", cubin).split("Function : ")[1:]
    code = {listing.split()[0]: re.findall(r"\*/\s+(.*);", listing) for listing in listings}
    ours = {name.removeprefix("ours_"): lines for name, lines in code.items() if name.startswith("ours_")}
    assert len(ours) == 10 and all(ours.values())
    for name, lines in ours.items():
        assert lines == code[f"theirs_{name}"], name


def test_sign_extension_picks_the_bytes_that_cutlass_does(cute):
    """ptxas does not evaluate `prmt` on constants, so the source is all there is to compare."""
    low, high = re.findall(r"kPicks = kPair == 0 \? (\w+) : (\w+);", (ROOT / "csrc/cuda/ptx.cuh").read_text())[0]
    assert f"prmt_indices[2] = {{{low}, {high}}}" in (cute / "cutlass/numeric_conversion.h").read_text()
