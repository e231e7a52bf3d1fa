"""What setup.py builds, and the machine code that each SM gets."""

import ctypes
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.cuda_resources import (
    CARDS,
    LLAMA_SHAPES,
    SETUP,
    SMS,
    kib_in_flight,
    packed_kernel,
    per_weight,
    print_counts,
    print_footprints,
    read_kernels,
)
from tests.kernels.cuda.emulation import ROOT, SHARED_KIB, EmulatedCuda
from tests.kernels.cuda.problems import problem
from vllm_mixedq.kernels.cuda.kernel import CudaKernel
from vllm_mixedq.kernels.cuda.launches import shared_bytes, unsplit_launches

BuildError = SETUP["BuildError"]


def expected_mma(sm, math):
    if math == "Fp8" and sm in (89, 120, 121):
        return "QMMA.16832.F32.E4M3.E4M3"
    return "HMMA.16816.F32.BF16" if math == "Bf16" else "HMMA.1688.F32" if sm == 75 else "HMMA.16816.F32"


# Each of these has instructions, or a limit on its counts, that the others lack.
IN_CI = (75, 80, 89, 90)


@pytest.mark.parametrize(
    "sm", [pytest.param(sm, marks=pytest.mark.slow if sm in IN_CI else pytest.mark.exhaustive) for sm in SMS]
)
def test_machine_code(compiled_library, sm, capsys):
    kernels = read_kernels(compiled_library(sm))
    gemms = [kernel for kernel in kernels if kernel.tokens]
    assert len(kernels) == (13 if sm < 80 else 25 if sm < 89 else 40)
    for weights in {gemm.weights() for gemm in gemms if not gemm.is_grouped}:
        reached = {each for gemm in gemms if gemm.weights() == weights for each in gemm.launches(sm)}
        assert reached == set(unsplit_launches(sm, weights))
    for kernel in kernels:
        assert not kernel.stack_bytes and not any(op.startswith(("STL", "LDL")) for op in kernel.opcodes), kernel.name
    for gemm in gemms:
        assert gemm.tensor_opcodes == {expected_mma(sm, gemm.types[-1])}, gemm.name
        assert len(gemm.main_loops) == (9 if gemm.is_packed else 1), gemm.name
        assert ("ACQBULK" in gemm.opcodes) == (sm >= 90), "the wait of an early launch"
        for loop in gemm.main_loops:
            loads = [each.opcode for each in loop if each.opcode.startswith(("LDG.", "LDGSTS", "LDS"))]
            assert any(".128" in op for op in loads) and not any(".U8" in op for op in loads), gemm.name
            is_pipelined = sm >= 80 and (gemm.is_packed or gemm.function == "tiled_gemm")
            assert is_pipelined == any(op.startswith("LDGSTS") and ".128" in op for op in loads), gemm.name
        for launch in gemm.launches(sm):
            assert shared_bytes(launch, gemm.weights()) <= 1024 * SHARED_KIB[sm]
            assert gemm.resident_warps(sm, launch), gemm.name

    print_footprints({sm: kernels})
    assert "| tiled packed 64 fp16 |" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("sm", CARDS)
def test_3_to_6_bits_take_three_instructions_and_keep_32_kib_in_flight(compiled_library, sm, capsys):
    kernels = read_kernels(compiled_library(sm))
    for type, others in (("Bf16", ["mxfp4", "nvfp4"]), ("Fp16", [])):
        kernel = packed_kernel(kernels, 8, type)
        loops = kernel.loops_by_element()
        for element in ["int3", "int4", "int5", "int6", *others]:
            assert 2 < per_weight(loops[element])[0] <= 3, element
            shapes = itertools.chain(*LLAMA_SHAPES.values())
            assert min(kib_in_flight(kernel, sm, int(element[-1]), *shape) for shape in shapes) >= 32, element
    print_counts(sm, kernels)
    assert "| int5 | 2." in capsys.readouterr().out


@pytest.mark.slow
def test_the_library_loads_with_no_driver_and_exports_only_its_interface(compiled_library):
    path = compiled_library(89)
    library = ctypes.CDLL(str(path))
    assert [sm for sm in SMS if library.mixedq_cuda_runs_on(sm)] == [89]
    assert not hasattr(library, "cudaLaunchKernelExC")
    assert "libcuda" not in subprocess.check_output(["ldd", path], text=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, this would launch on host pointers")
def test_a_launch_with_no_driver_raises(compiled_library):
    stand_in = EmulatedCuda(mock.Mock(), 89, 8)
    kernel = CudaKernel(ctypes.CDLL(str(compiled_library(89))), stand_in, "cpu")
    with pytest.raises(RuntimeError, match=r"did not launch: .*(driver|device)"):
        kernel.multiply(problem(1, 8, 16))


@pytest.mark.parametrize(
    ("text", "sms"),
    [
        ("8.0;9.0a", {80: False, 90: False}),
        (" 7.5  8.6+PTX ", {75: False, 86: True}),
        ('"7.0 10.0f,12.1a+PTX;"', {100: False, 121: True}),
        ("8.9+PTX 8.9 sm_120", {89: True, 120: False}),
        ("Volta;Ampere;Ada", {80: False, 86: True, 89: True}),
    ],
)
def test_arch_lists(text, sms):
    assert SETUP["parse_arch_list"](text) == sms


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_with_no_list_the_gpus_of_the_machine_decide(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="saw no NVIDIA GPU; set TORCH_CUDA_ARCH_LIST"):
        SETUP["wanted_sms"]()
    program(tmp_path / "nvidia-smi", r"printf '8.9\n12.0\n8.9\n[N/A]\n'")
    assert SETUP["wanted_sms"]() == {89: False, 120: False}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert SETUP["wanted_sms"]() == {80: False}


def test_the_first_compiler_that_knows_the_gpu_is_chosen(tmp_path, monkeypatch):
    old = program(tmp_path / "old/bin/nvcc", "echo sm_80")
    wheel = program(tmp_path / "venv/lib/python3.12/site-packages/nvidia/cu99/bin/nvcc", "echo sm_80 sm_990")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    assert SETUP["choose_nvcc"]({80}) == (old.resolve(), {80})
    assert SETUP["choose_nvcc"]({80, 990, 991}) == (wheel.resolve(), {80, 990})


def build_extensions(folder, **variables):
    """Run setup.py on a copy of the sources, with no C++ compiler for the CPU kernel."""
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    shutil.copy(ROOT / "setup.py", folder)
    environment = os.environ | {"CXX": "no-such-compiler", "MAX_JOBS": "1"} | variables
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", "out"]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return folder / "out/vllm_mixedq/kernels"


@pytest.mark.parametrize(
    ("arch_list", "reason"),
    [
        ("8.9", "exited with 1: error: planted); use CUDA 12.4"),
        ("eight", "'eight' is not a GPU architecture; set TORCH_CUDA_ARCH_LIST"),
        ("6.1\n7.0", "needs 7.5 or later, not 6.1 7.0; set TORCH_CUDA_ARCH_LIST"),
        ("99.0", "no nvcc was found that compiles for SM990; point CUDA_HOME"),
    ],
)
def test_a_failure_still_installs_and_leaves_its_fix(tmp_path, arch_list, reason):
    script = r'[ "$1" = --list-gpu-code ] && echo sm_89 && exit; printf "note\nerror: planted\n" >&2; exit 1'
    program(tmp_path / "cuda/bin/nvcc", script)
    built = build_extensions(tmp_path, TORCH_CUDA_ARCH_LIST=arch_list, CUDA_HOME=str(tmp_path / "cuda"))
    texts = {path.name: path.read_text() for path in built.iterdir()}
    assert set(texts) == {"_cpu.failed", "_cuda.failed"}
    assert reason in texts["_cuda.failed"] and "install a C++17 compiler" in texts["_cpu.failed"]
    assert all("\n" not in text and text.endswith("reinstall vllm_mixedq") for text in texts.values())


@pytest.mark.exhaustive
def test_the_wheels_compiler_builds_several_sms_with_ptx(tmp_path, nvcc_for):
    nvcc = next((each for each in SETUP["find_nvccs"]() if "site-packages" in each.parts), None) or nvcc_for(90)
    built = build_extensions(tmp_path, TORCH_CUDA_ARCH_LIST="7.5;8.0 9.0a+PTX", CUDA_HOME=str(Path(nvcc).parents[1]))
    library = ctypes.CDLL(str(built / "_cuda.so"))
    # SM89 would get SM80's code, which has no FP8.
    assert [sm for sm in (70, *SMS) if library.mixedq_cuda_runs_on(sm)] == [75, 80, 86, 90, 100, 120, 121]
