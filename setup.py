"""Builds the native kernels. Everything else about the package is in pyproject.toml.

The libraries have a C interface and are loaded with ctypes, so building them needs a compiler and nothing
else: no torch, and no Python headers. One that fails to build leaves its reason in a file, and the package
installs without it. With MIXEDQ_REQUIRE_KERNELS=1, which `make wheel` sets, the build fails instead.
"""

import contextlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CPU_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-exceptions"]
# The quantizer must round as torch does, so nothing is fused unless the source says so.
CPU_FLAGS += ["-ftree-vectorize", "-ffp-contract=off"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl"]
PORTABLE_SOURCES = {f"csrc/cpu/{name}.cpp": [] for name in ("form_portable", "layout", "look_up", "dispatch")}
PORTABLE_SOURCES["csrc/host/layers.cpp"] = []
X86_SOURCES = {
    "csrc/cpu/form_avx2.cpp": AVX2,
    "csrc/cpu/form_avx512.cpp": AVX512,
    "csrc/cpu/form_avx512_vnni.cpp": [*AVX512, "-mavx512vnni"],
    "csrc/cpu/form_avx2_zen.cpp": AVX2,
    "csrc/cpu/form_avx512_bf16.cpp": [*AVX512, "-mavx512bf16", "-mavx512vbmi"],
    "csrc/host/layers_avx2.cpp": AVX2,
}
CPU_SOURCES = (X86_SOURCES if platform.machine().lower() in ("x86_64", "amd64") else {}) | PORTABLE_SOURCES

# The static runtime's symbols stay private, so that they never meet torch's copy of it.
CUDA_FLAGS = ["-std=c++17", "-O3", "-shared", "-cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden"]
CUDA_FLAGS += ["-Xlinker=--exclude-libs=ALL"]
CUDA_SOURCE = "csrc/cuda/library.cu"
OLDEST_SM = 75
# The names that torch accepts in TORCH_CUDA_ARCH_LIST. Those before Turing stand for no SM that we support.
ARCH_NAMES = {
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    **dict.fromkeys(["kepler", "kepler+tesla", "maxwell", "maxwell+tegra", "pascal", "volta", "volta+tegra"], ""),
}
NAME_THE_GPU = "set TORCH_CUDA_ARCH_LIST to the GPU's compute capability, such as 8.9, and reinstall vllm_mixedq"


class BuildError(Exception):
    """Its text is shown to users as it is: the reason and the fix, on one line, with no full stop."""


def kernels_are_required() -> bool:
    return os.environ.get("MIXEDQ_REQUIRE_KERNELS") == "1"


def run(command: list[str], fix: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as reason:
        raise BuildError(f"it was not built, because {command[0]} does not run ({reason.strerror}); {fix}") from None
    if result.returncode:
        lines = result.stderr.splitlines() or ["no message"]
        error = next((line for line in lines if "error" in line), lines[0]).strip()
        raise BuildError(f"it failed to build ({command[0]} exited with {result.returncode}: {error}); {fix}")
    return result.stdout


def build_cpu(library: Path, scratch: Path) -> None:
    fix = "install a C++17 compiler, or point CXX at one, and reinstall vllm_mixedq"
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    objects = [str(scratch / f"{Path(source).stem}.o") for source in CPU_SOURCES]
    commands = [
        [*compiler, *CPU_FLAGS, *flags, "-c", source, "-o", target]
        for (source, flags), target in zip(CPU_SOURCES.items(), objects, strict=True)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda command: run(command, fix), commands))
    run([*compiler, "-shared", *objects, "-o", str(library)], fix)


def parse_arch_list(text: str) -> dict[int, bool]:
    """Return each supported SM of the list, and whether it gets PTX too. No kernel needs an `a` or `f` feature."""
    sms: dict[int, bool] = {}
    for word in re.findall(r"""[^\s;,"']+""", text):
        for arch in ARCH_NAMES.get(word.lower(), word).split():
            match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)[af]?(\+ptx)?", arch.lower())
            if not match:
                raise BuildError(f"it was not built, because {word!r} is not a GPU architecture; {NAME_THE_GPU}")
            if (sm := int(match[1] + match[2])) >= OLDEST_SM:
                sms[sm] = sms.get(sm, False) or bool(match[3])
    return sms


def local_arch_list() -> str:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        report = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return " ".join(re.findall(r"^\d+\.\d$", report, re.MULTILINE))


def wanted_sms() -> dict[int, bool]:
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or local_arch_list()
    if not arch_list:
        raise BuildError(f"it was not built, because the installer saw no NVIDIA GPU; {NAME_THE_GPU}")
    if sms := parse_arch_list(arch_list):
        return sms
    raise BuildError(f"it was not built, because it needs 7.5 or later, not {arch_list}; {NAME_THE_GPU}")


def find_nvccs() -> list[Path]:
    """Return the CUDA compilers of this machine, the preferred one first."""
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    places = [*(Path(home, "bin/nvcc") for home in homes if home), shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc"]
    # An isolated build hides the environment's packages from sys.path.
    prefixes = filter(None, [sys.prefix, os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")])
    sites = [
        *map(Path, sys.path),
        *(site for prefix in prefixes for site in Path(prefix).glob("lib/python*/site-packages")),
    ]
    places += [nvcc for site in sites for nvcc in sorted(site.glob("nvidia/*/bin/nvcc"), reverse=True)]
    return list(dict.fromkeys(Path(place).resolve() for place in places if place and Path(place).is_file()))


def choose_nvcc(sms: set[int]) -> tuple[Path, set[int]]:
    """Return the first compiler that knows the most of these SMs, and those that it knows."""
    fix = "point CUDA_HOME at a CUDA toolkit, 12.4 or later, that supports the GPU, and reinstall vllm_mixedq"
    known = {}
    for nvcc in find_nvccs():
        with contextlib.suppress(BuildError):
            known[nvcc] = sms & set(map(int, re.findall(r"sm_(\d+)", run([str(nvcc), "--list-gpu-code"], fix))))
    if not any(known.values()):
        names = ", ".join(f"SM{sm}" for sm in sorted(sms))
        raise BuildError(f"it was not built, because no nvcc was found that compiles for {names}; {fix}")
    return max(known.items(), key=lambda entry: len(entry[1]))


def compile_cuda(library: Path, sms: dict[int, bool]) -> None:
    nvcc, known = choose_nvcc(set(sms))
    if kernels_are_required() and (unknown := sorted(set(sms) - known)):
        names = ", ".join(f"SM{sm}" for sm in unknown)
        raise BuildError(f"{nvcc} does not compile for {names}; point CUDA_HOME at CUDA 13.0 or later")
    # The library says what it holds, so a GPU that is left out here is refused with a reason.
    with_code, with_ptx = sorted(known), sorted(sm for sm in known if sms[sm])
    flags = [
        *(f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in with_code),
        *(f"-gencode=arch=compute_{sm},code=compute_{sm}" for sm in with_ptx),
        f'-DMIXEDQ_MACHINE_CODE_SMS="{" ".join(map(str, with_code))}"',
        f'-DMIXEDQ_PTX_SMS="{" ".join(map(str, with_ptx))}"',
        f"--threads={os.environ.get('MAX_JOBS') or 0}",
        # The wheels' nvcc looks in lib64, but their runtime is in lib.
        f"-L{nvcc.parents[1] / 'lib'}",
    ]
    fix = "use CUDA 12.4 or later (CUDA_HOME) with a C++ compiler that it supports, and reinstall vllm_mixedq"
    run([str(nvcc), *CUDA_FLAGS, *flags, str(Path(__file__).parent / CUDA_SOURCE), "-o", str(library)], fix)


def build_cuda(library: Path, scratch: Path) -> None:
    compile_cuda(library, wanted_sms())


BUILDERS = {"vllm_mixedq.kernels._cpu": build_cpu, "vllm_mixedq.kernels._cuda": build_cuda}


def failure_text(error: Exception) -> str:
    text = str(error)
    if not isinstance(error, BuildError):
        text = f"it failed to build ({type(error).__name__}: {text}); fix that, and reinstall vllm_mixedq"
    return " ".join(text.split())


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        self.inplace = self.inplace or self.editable_mode
        scratch = Path(self.build_temp)
        scratch.mkdir(parents=True, exist_ok=True)
        for extension in self.extensions:
            library = Path(self.get_ext_fullpath(extension.name))
            failure = library.with_suffix(".failed")
            library.parent.mkdir(parents=True, exist_ok=True)
            for stale in (library, failure):
                stale.unlink(missing_ok=True)
            try:
                BUILDERS[extension.name](library, scratch)
            except Exception as error:
                reason = failure_text(error)
                library.unlink(missing_ok=True)
                if kernels_are_required():
                    raise CompileError(f"{extension.name} is required, and {reason}") from None
                failure.write_text(reason, encoding="utf-8")
                self.warn(f"installing without {extension.name}: {reason}")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        ext_modules=[Extension(name, sources=[], optional=True) for name in BUILDERS],
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
    )
