"""The comparison and the interpreter's bounds check notice the mistakes that kernels usually have."""

import importlib.util
import inspect

import pytest
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from tests.kernels.triton.cases import ON_GPU, check, problem
from vllm_mixedq.kernels.triton import decoders, gemm, loaders, quantize

pytestmark = pytest.mark.skipif(ON_GPU, reason="a stray access would end the CUDA context")

BLOCK_FP8 = "fp8_block", "fp8_g128", 90
NARROW_INT4 = "int4_g32_zp", "none", 80
WRONG, OUTSIDE = (AssertionError, r"at \(|RMS"), (InterpreterError, "outside its tensors")
BUGS = {
    "wrong weight scale": (BLOCK_FP8, gemm, "scale_rows + step // FORM.weight_steps", "scale_rows", WRONG),
    "wrong narrow group": (NARROW_INT4, gemm, "groups += step * RUNS", "groups += step", WRONG),
    "dropped last step": (BLOCK_FP8, gemm, "tl.cdiv(K, TILES.block_k)", "K // TILES.block_k", WRONG),
    "swapped nibbles": (NARROW_INT4, decoders, "tl.interleave(low, high)", "tl.interleave(high, low)", WRONG),
    "wrong byte in PTX": (NARROW_INT4, decoders, "0x4342", "0x4243", WRONG),
    "missing row mask": (BLOCK_FP8, loaders, "mask = rows < num_rows", "mask = rows >= 0", OUTSIDE),
    "missing column mask": (BLOCK_FP8, loaders, "if not EVEN:", "if False:", OUTSIDE),
    "missing store mask": (BLOCK_FP8, gemm, "off_m < M, off_n < N", "off_m >= 0, off_n < N", OUTSIDE),
    "truncated integers": (
        ("int8_channel", "int8_token", 80),
        quantize,
        "(values + _ROUNDER) - _ROUNDER",
        "values",
        WRONG,
    ),
}


@pytest.mark.parametrize(("pair", "module", "right", "wrong", "failure"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(pair, module, right, wrong, failure, tmp_path, monkeypatch):
    operands = problem(*pair, (3, 40, 272))
    check(operands)

    source = inspect.getsource(module)
    assert source.count(right) == 1
    path = tmp_path / "planted.py"
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location("planted", path)
    planted = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(planted)
    for user in (module, gemm):
        for name, function in list(vars(user).items()):
            if isinstance(function, JITFunction) and function.fn.__module__ == module.__name__:
                monkeypatch.setattr(user, name, getattr(planted, name))

    error, message = failure
    with pytest.raises(error, match=message):
        check(operands)
