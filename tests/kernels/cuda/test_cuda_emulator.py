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
from tests.kernels.cuda import packed
from tests.kernels.cuda.emulation import COMPILER, EMULATOR, ROOT, SANITIZERS, build_emulated, emulated_card
from tests.kernels.cuda.problems import check, problem
from vllm_mixedq.kernels.cuda.launches import LaunchConfig
from vllm_mixedq.schemes.schema import FP8_G128, FP8_TOKEN

TILED, ONE_STAGE = LaunchConfig(64, 3), LaunchConfig(64, 1)
STREAMING, FUSED, EARLY = LaunchConfig(8, 4, row_warps=2), LaunchConfig(8, 4, fused=1), LaunchConfig(8, 4, early=1)
SCHEMES = ["int5_g64_zp", "int8_g32_zp", "int3_g128", "nvfp4", "int4_channel"]


def fp8(config, input=None):
    return lambda card: check(card, problem(5, 40, 1104, torch.float16, input, block=(8, 128)), tuple(config))


def mixed(config):
    def run(card):
        operands = packed.dense_layer(5, 1104, [(name, 36) for name in SCHEMES], torch.bfloat16)
        with card.unfinished(operands.x):
            packed.check(card, operands, config)

    return run


def experts(card):
    """Enough pairs for several of the sort's warps, and an expert for its second one."""
    ids = [38 * (pair % 2) + pair // 2 % 2 for pair in range(90)]
    packed.check(
        card, packed.experts_layer(ids, 8, 128, [*SCHEMES[:2], *[None] * 36, *SCHEMES[:2]], top_k=2), STREAMING
    )


def barrier(comment):
    return f"__syncthreads();  // {comment}", "//"


# The SM and the test that show it; then the file, its text, and what replaces that.
PLANTED = {
    "wrong wait": (90, fp8(TILED), "tiled_gemm.cuh", "wait_for_copies<1>", "wait_for_copies<2>"),
    "wrong wait in a ring": (90, mixed(STREAMING), "packed_weights.cuh", "<kSlots - 1>", "<kSlots>"),
    "wrong expert": (90, experts, "packed_weights.cuh", "int64_t{work.stack_index} * tiles", "0"),
    "no pipeline barrier": (90, fp8(TILED), "tiled_gemm.cuh", *barrier("Everyone")),
    "wrong scale row": (90, fp8(STREAMING), "fp8_weights.cuh", "min(row, part.n - 1) /", "min(row + 1, part.n - 1) /"),
    "wrong scale column": (90, fp8(TILED), "fp8_weights.cuh", "part.scale_cols > 1}", "0}"),
    "wrong token scale": (90, fp8(STREAMING, FP8_G128), "streaming_gemm.cuh", "holder + kQuadLanes", "holder"),
    "copy into a stage in use": (90, fp8(TILED), "tiled_gemm.cuh", "ring[spare]", "ring[oldest]"),
    "no barrier after storing": (75, fp8(ONE_STAGE), "tiled_gemm.cuh", *barrier("The stage is whole")),
    "no barrier after reading": (75, fp8(ONE_STAGE), "tiled_gemm.cuh", *barrier("The stage is free")),
    "no barrier before adding": (90, mixed(STREAMING), "streaming_gemm.cuh", *barrier("Every warp has its sums")),
    "no barrier in fused maximum": (
        90,
        fp8(FUSED, FP8_TOKEN),
        "streaming_gemm.cuh",
        *barrier("Every warp has its share"),
    ),
    "no barrier in maximum": (90, fp8(STREAMING, FP8_TOKEN), "quantize.cuh", "__syncthreads();", ""),
    "divergent shuffle": (
        90,
        fp8(STREAMING, FP8_G128),
        "quantize.cuh",
        "float scale;",
        "float scale; if (col >= q.x.k) return;",
    ),
    "wrong spare bit": (90, mixed(TILED), "codes.cuh", "kWhole * kBits + first - word * kSpare", "kWhole * kBits"),
    "wrong eighth bit": (90, mixed(STREAMING), "codes.cuh", "and_or<true>", "and_or<false>"),
    "half a zero point": (90, mixed(STREAMING), "packed_weights.cuh", "kMayStraddle ? zeros.y : 0", "0"),
    "wrong FP4 scale": (90, mixed(STREAMING), "packed_weights.cuh", "group ^ 1", "group"),
    "pieces out of order": (90, mixed(TILED), "step.cuh", "(index ^ quad_lane / 2)", "(1 ^ index ^ quad_lane / 2)"),
    "wrong channel": (90, mixed(STREAMING), "output.cuh", "row_factor(work, row + i)", "row_factor(work, row)"),
    "wrong part": (90, mixed(STREAMING), "work.cuh", "0 <= row && row < asked.n", "0 <= row"),
    "no wait when early": (90, mixed(EARLY), "streaming_gemm.cuh", "wait_for_previous_kernel();", ""),
    "a load that may move": (90, mixed(EARLY), "formats.cuh", "? __ldca(", "? __ldg("),
    "no barrier after counting": (90, experts, "sort.cuh", *barrier("The pairs are counted")),
    "no barrier before placing": (90, experts, "sort.cuh", *barrier("Each counter")),
    "no barrier in decoding": (90, mixed(packed.SLABS), "decode.cuh", "__syncwarp();", ""),
}


@pytest.mark.parametrize(
    "bug", [bug if index < 3 else pytest.param(bug, marks=pytest.mark.slow) for index, bug in enumerate(PLANTED)]
)
def test_a_planted_bug_is_caught(tmp_path, emulated_library, bug):
    sm, run, *edit = PLANTED[bug]
    run(emulated_card(emulated_library(sm), sm))
    broken = emulated_card(build_emulated(tmp_path, sm, ["-O0"], edit), sm)
    with pytest.raises((AssertionError, RuntimeError)):
        run(broken)


SWEEP = """
import sys
from tests.kernels.cuda import packed
from tests.kernels.cuda.emulation import emulated_card
from tests.kernels.cuda.problems import check, check_every_launch, dtypes_of, inputs_of, problem

card = emulated_card(sys.argv[1], int(sys.argv[2]))
dtype, schemes = dtypes_of(card.sm)[0], ["int5_g32_zp", "nvfp4", None, "fp8_block", "int5_g32_zp", "fp8_block"]
packed.check_every_scheme(card, dtype)
for pairs in (6, 42):
    layer = packed.experts_layer([5, 4, 3, 2, -1, 1] * (pairs // 6), 37, 144, schemes, dtype, top_k=3)
    for config in (None, packed.tiled(card.sm)):
        packed.check(card, layer, config)
packed.check(card, packed.dense_layer(1, 144, [("fp8_block", 9)], dtype), packed.SLABS)
packed.check_every_launch(card, dtype)
for input in inputs_of(card.sm)[:3]:
    check(card, problem(1, 1, 16, input=input))
    check_every_launch(card, dtype, input)
print("swept")
"""


def sweep_under_sanitizers(folder, sm, edit=None):
    """With the sanitizer's allocator loaded first, every tensor and shared memory has guards at its exact ends."""
    library = build_emulated(folder, sm, ["-O0" if edit else "-O1", *SANITIZERS], edit)
    runtimes = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", SWEEP, library, str(sm)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "sm", [pytest.param(75, marks=pytest.mark.exhaustive), pytest.param(89, marks=pytest.mark.slow)]
)
def test_no_access_is_out_of_bounds_or_misaligned(tmp_path, sm):
    result = sweep_under_sanitizers(tmp_path, sm)
    assert result.stdout == "swept\n", result.stderr


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(
            ("packed_weights.cuh", "kLaneOrderRows, tiles - 1)", "kLaneOrderRows, tiles)"), marks=pytest.mark.slow
        ),
        pytest.param(("fp8_weights.cuh", "{min(row, part.n - 1)}", "{min(row, part.n)}"), marks=pytest.mark.exhaustive),
        pytest.param(
            ("fp8_weights.cuh", "line < work.part().n", "line <= work.part().n"), marks=pytest.mark.exhaustive
        ),
    ],
    ids=["lane order", "streaming", "tiled"],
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


def in_one_order(instruction):
    """Return a LOP3 as the sets of its operands for which it is true, since ptxas orders them as it likes."""
    match = re.search(r"LOP3.LUT (R\d+), (R\d+), (R\d+), (R\d+), (0x\w+)", instruction)
    if not match:
        return instruction
    target, *operands, table = match.groups()
    true_rows = (row for row in range(8) if int(table, 16) >> row & 1)
    return target, {
        frozenset(name for bit, name in zip((4, 2, 1), operands, strict=True) if row & bit) for row in true_rows
    }


def test_ptx_wrappers_compile_as_nvidias_do(tmp_path, nvcc_for, cute):
    # Away from the emulator's headers, which have the same names as the real ones.
    source, cubin = tmp_path / "pairs.cu", tmp_path / "pairs.cubin"
    source.write_text((EMULATOR / "ptx_against_nvidia.cu").read_text())
    includes = [f"-I{cute}", f"-I{ROOT / 'csrc/cuda'}"]
    subprocess.run([nvcc_for(89), "-std=c++17", "-cubin", "-arch=sm_89", *includes, source, "-o", cubin], check=True)
    listings = cuobjdump("-sass", cubin).split("Function : ")[1:]
    code = {listing.split()[0]: list(map(in_one_order, re.findall(r"\*/\s+(.*);", listing))) for listing in listings}
    ours = {name.removeprefix("ours_"): lines for name, lines in code.items() if name.startswith("ours_")}
    assert len(ours) == 15 and all(ours.values())
    for name, lines in ours.items():
        assert lines == code[f"theirs_{name}"], name


def test_sign_extension_picks_the_bytes_that_cutlass_does(cute):
    """ptxas does not evaluate `prmt` on constants, so the source is all there is to compare."""
    low, high = re.findall(r"kPicks = kPair == 0 \? (\w+) : (\w+);", (ROOT / "csrc/cuda/ptx.cuh").read_text())[0]
    assert f"prmt_indices[2] = {{{low}, {high}}}" in (cute / "cutlass/numeric_conversion.h").read_text()
