"""The comparison and the interpreter's bounds check notice the mistakes that kernels usually have."""

import importlib.util
import inspect

import pytest
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from tests.kernels.triton.cases import ON_GPU, check, check_grouped, grouped_problem, problem, shuffled_ids
from vllm_mixedq.kernels.triton.device import decoders, gemm, grouped_gemm, loaders, main_loop, quantize
from vllm_mixedq.kernels.triton.launch.grouped_tiles import every_tiling
from vllm_mixedq.kernels.triton.launch.kernel import problem_of

pytestmark = pytest.mark.skipif(ON_GPU, reason="a stray access would end the CUDA context")

BLOCK_FP8 = "fp8_block", "fp8_g128", 90
NARROW_INT4 = "int4_g32_zp", "none", 80
ODD_WIDTH = "int5_g32_zp", "none", 80
PER_TOKEN = "fp8_channel", "fp8_token", 90
WRONG, OUTSIDE = (AssertionError, r"at \(|RMS"), (InterpreterError, "outside its tensors")
BUGS = {
    "wrong weight scale": (BLOCK_FP8, main_loop, "scale_rows + step // VARIANT.weight_steps", "scale_rows", WRONG),
    "wrong narrow group": (NARROW_INT4, main_loop, "groups += step * RUNS", "groups += step", WRONG),
    "dropped last step": (BLOCK_FP8, main_loop, "tl.cdiv(K, TILES.block_k)", "K // TILES.block_k", WRONG),
    "swapped nibbles": (NARROW_INT4, decoders, "tl.interleave(low, high)", "tl.interleave(high, low)", WRONG),
    "wrong byte in PTX": (NARROW_INT4, decoders, "0x4342", "0x4243", WRONG),
    "wrong half of a plane": (ODD_WIDTH, decoders, "0x7632 if half", "0x5410 if half", WRONG),
    "input in another order": (ODD_WIDTH, loaders, "if BY_LANE:", "if False:", WRONG),
    "wrong scale of a word": (ODD_WIDTH, loaders, "(words >> (places * (32 // PER_WORD)))", "words", WRONG),
    "wrong zero point of a word": (ODD_WIDTH, loaders, "(packed >> shifts)", "(packed >> shifts % 8)", WRONG),
    "token scale of a part of K": (
        PER_TOKEN,
        main_loop,
        "first_col, M, K, stride_x",
        "first_col, M, 16, stride_x",
        WRONG,
    ),
    "missing row mask": (BLOCK_FP8, loaders, "mask = rows < num_rows", "mask = rows >= 0", OUTSIDE),
    "missing column mask": (BLOCK_FP8, loaders, "if not EVEN:", "if False:", OUTSIDE),
    "missing store mask": (BLOCK_FP8, main_loop, "off_m < M, off_n < N", "off_m >= 0, off_n < N", OUTSIDE),
    "truncated integers": (
        ("int8_channel", "int8_token", 80),
        quantize,
        "(values + _ROUNDER) - _ROUNDER",
        "values",
        WRONG,
    ),
}
UNSORTED, SORTED = shuffled_ids(9, 0, 2, unrouted=1), [-1, *shuffled_ids(1, 65, 66, unrouted=3)]
NVFP4 = "nvfp4", "none", 80
STRAY = AssertionError, "written outside"
GROUPED_BUGS = {
    "first expert's codes": (BLOCK_FP8, UNSORTED, "        expert * N,", "        expert * 0,", WRONG),
    "first expert's scales": (BLOCK_FP8, UNSORTED, "wide_expert * stride_expert_scales", "0", WRONG),
    "first expert's zeros": (NARROW_INT4, UNSORTED, "wide_expert * stride_expert_zeros", "0", WRONG),
    "first expert's global scale": (NVFP4, UNSORTED, "wide_expert * (N // global_rows)", "0", WRONG),
    "first expert's bias": (BLOCK_FP8, UNSORTED, "Bias + wide_expert * N", "Bias", WRONG),
    "a pair as its own token": (BLOCK_FP8, UNSORTED, "pairs // pairs_per_row", "pairs", WRONG),
    "no second tile": (BLOCK_FP8, UNSORTED, "num_earlier % BLOCK_M != 0", "num_earlier != 0", WRONG),
    "negative ids taken": (BLOCK_FP8, UNSORTED, "(expert < 0) | ", "", OUTSIDE),
    "sort off by one": (BLOCK_FP8, SORTED, "(tl.int32), 0) - 1, pairs", "(tl.int32), 0) - 2, pairs", OUTSIDE),
    "dropped last tile": (BLOCK_FP8, SORTED, "tl.cdiv(counts, BLOCK_M)", "counts // BLOCK_M", WRONG),
    "padding stored": (BLOCK_FP8, SORTED, "mask=places < count, other=P", "mask=places < count, other=0", STRAY),
    "output taken for contiguous": (BLOCK_FP8, UNSORTED, "P, N, stride_out, TILES", "P, N, N, TILES", WRONG),
}


def _plant(module, right, wrong, folder, monkeypatch):
    source = inspect.getsource(module)
    assert source.count(right) == 1
    path = folder / "planted.py"
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location("planted", path)
    planted = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(planted)
    for user in (module, main_loop, gemm):
        for name, function in list(vars(user).items()):
            if isinstance(function, JITFunction) and function.fn.__module__ == module.__name__:
                monkeypatch.setattr(user, name, getattr(planted, name))


@pytest.mark.parametrize(("pair", "module", "right", "wrong", "failure"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(pair, module, right, wrong, failure, tmp_path, monkeypatch):
    operands = problem(*pair, (3, 32, 320) if pair is ODD_WIDTH else (3, 40, 272))
    check(operands)
    _plant(module, right, wrong, tmp_path, monkeypatch)
    error, message = failure
    with pytest.raises(error, match=message):
        check(operands)


@pytest.mark.parametrize(("pair", "ids", "right", "wrong", "failure"), GROUPED_BUGS.values(), ids=GROUPED_BUGS)
def test_a_bug_planted_in_the_grouped_gemm_is_caught(pair, ids, right, wrong, failure, tmp_path, monkeypatch):
    operands = grouped_problem(*pair, (3, 24, 64), ids, len(ids) // 4)
    if ids is UNSORTED:
        operands = operands._replace(config=(*every_tiling(problem_of(operands))[0], 1))
    check_grouped(operands)
    operands.routing.sortings.clear()
    _plant(grouped_gemm, right, wrong, tmp_path, monkeypatch)
    error, message = failure
    with pytest.raises(error, match=message):
        check_grouped(operands)
