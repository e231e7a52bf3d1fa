"""Kinds of work, and how long each takes on this device. Each is timed once in a process, on a small example."""

import contextlib
import enum
import functools
import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.numerics.gptq.solver import gptq
from vllm_mixedq.numerics.weights import dequantize
from vllm_mixedq.planner.model.costs.shapes import LayerShape
from vllm_mixedq.planner.model.packed import pack
from vllm_mixedq.planner.model.precision import fast_dtype, fast_matmuls
from vllm_mixedq.schemes.elements import INT4, Scale
from vllm_mixedq.schemes.schema import WeightScheme

DISK_BYTES_PER_SECOND = 1e9
"""An assumption, for an SSD. Timing a disk would mean reading the weights."""

_SCHEME = WeightScheme(INT4, (1, 128), Scale.HALF)
DECODE_TOKENS = 32


class Step(enum.Enum):
    """A kind of work, by what it is counted in."""

    MATMUL = "floating-point operations in the model's type"
    FLOAT32_MATMUL = "floating-point operations in float32"
    DECODE = "floating-point operations on a few tokens at a time"
    PACKED_DECODE = "the same, with quantized weights"
    CHOLESKY = "floating-point operations of a Cholesky factorization"
    ELEMENTWISE = "values that an elementwise operation writes"
    GATHER = "values that are transposed, or taken in another order"
    CALL = "calls of torch"
    RTN = "weights rounded to nearest"
    CLIP = "weights rounded with a search for the clipping"
    GPTQ = "weights rounded with GPTQ, apart from its matmuls"
    GPTQ_COLUMN = "turns of GPTQ's column loop"
    DEQUANTIZE = "weights dequantized"
    HASH = "bytes hashed"
    DISK = "bytes read or written"


class Work(defaultdict[Step, float]):
    """The amount of each kind of work. `is_quick` says that it runs under `Model.multiplying_quickly`."""

    def __init__(self, *, is_quick: bool = False) -> None:
        super().__init__(float)
        self._is_quick = is_quick

    def add_loading(self, layer: LayerShape, *, times: int = 1, from_disk: int = 1) -> None:
        """Add the work of loading a layer so many `times`, of which some are `from_disk`."""
        self[Step.DISK] += from_disk * layer.stored_bytes
        for unit in layer.units:
            self[Step.DEQUANTIZE if unit.stored_bits < 16 else Step.ELEMENTWISE] += times * unit.num_weights
            self[Step.CALL] += times * unit.num_matrices * 60

    def add_passes(self, layer: LayerShape, seq_length: int, num_tokens: int, num_batches: int, count: float) -> None:
        """Add `count` times the work of a forward pass through a layer."""
        self[Step.MATMUL] += count * num_tokens * layer.forward_flops(seq_length)
        self[Step.ELEMENTWISE] += count * num_tokens * layer.graph_values(seq_length) / 2
        if self._is_quick:
            # Each product's input and output change type, and attention stays in float32, at about half the usual rate.
            self[Step.ELEMENTWISE] += count * num_tokens * (layer.inputs_per_token + layer.outputs_per_token)
            self[Step.FLOAT32_MATMUL] += count * num_tokens * 4 * seq_length * layer.mixer.kv_values
        self[Step.CALL] += count * num_batches * (100 + 15 * sum(unit.num_matrices for unit in layer.units))

    def add_factoring(self, cols: int, num_tokens: float, *, times: float) -> None:
        """Add the work of summing, damping and factoring a Hessian."""
        self[Step.FLOAT32_MATMUL] += times * 1.25 * num_tokens * cols**2
        self[Step.CHOLESKY] += times * cols**3 / 3
        self[Step.ELEMENTWISE] += times * (2 * num_tokens * cols + 4 * cols**2)
        self[Step.GATHER] += times * 2 * cols**2
        self[Step.CALL] += times * 80

    def seconds(self, device: torch.device, dtype: torch.dtype) -> float:
        """Return how long it takes on a device that does nothing else, for a model in `dtype`."""
        dtype = fast_dtype(device) if self._is_quick and dtype == torch.float32 else dtype
        amounts = ((*_timed_as(step, dtype), amount) for step, amount in self.items() if amount)
        return sum(
            amount * _seconds_for_one(step, its_dtype, device, self._is_quick and step is Step.MATMUL)
            for step, its_dtype, amount in amounts
        )


def _timed_as(step: Step, dtype: torch.dtype) -> tuple[Step, torch.dtype]:
    if step in (Step.MATMUL, Step.DECODE):
        return step, dtype
    return Step.MATMUL if step is Step.FLOAT32_MATMUL else step, torch.float32


@functools.cache
@torch.no_grad()
def _seconds_for_one(step: Step, dtype: torch.dtype, device: torch.device, is_quick: bool) -> float:
    if step is Step.DISK:
        return 1 / DISK_BYTES_PER_SECOND
    run, amount = _example(step, dtype, device)
    # On a CPU the calling thread takes part in every operation, and its clock leaves out other programs.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    best = math.inf
    for _ in range(2):
        start = clock()
        with fast_matmuls() if is_quick else contextlib.nullcontext():
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        best = min(best, clock() - start)
    return best / amount


def _example(step: Step, dtype: torch.dtype, device: torch.device) -> tuple[Callable[[], object], float]:
    """Return a function that does some of one kind of work, and how much it does."""
    # More threads, or a GPU, need a larger example to reach their rate.
    side = 512 * round(math.sqrt(min(torch.get_num_threads(), 16))) if device.type == "cpu" else 4096

    def values(rows: int, cols: int) -> Tensor:
        return torch.arange(rows * cols, device=device, dtype=torch.float32).sin_().view(rows, cols).to(dtype)

    def identity(size: int) -> Tensor:
        return torch.eye(size, device=device)

    x = values(side, side)
    match step:
        case Step.MATMUL:
            return lambda: x @ x.T, 2 * side**3
        case Step.DECODE:
            weight = x.repeat(16, 1)
            return lambda: x[:DECODE_TOKENS] @ weight.T, 2 * DECODE_TOKENS * weight.numel()
        case Step.PACKED_DECODE:
            packed, tokens = pack(quantize(x.repeat(4, 1), _SCHEME)), x[:DECODE_TOKENS]
            tokens = tokens if device.type == "cpu" else tokens.half()
            return lambda: packed.multiply(tokens, None), 8 * DECODE_TOKENS * x.numel()
        case Step.CHOLESKY:
            hessian = identity(2 * side)
            return lambda: torch.linalg.cholesky_ex(hessian), (2 * side) ** 3 / 3
        case Step.ELEMENTWISE:
            # Past 32 MiB the allocator takes fresh pages for each result, as it does in a run.
            source = x.view(1, -1).expand(max(1, (9 << 20) // x.numel()), -1)
            return lambda: source * 2, source.numel()
        case Step.GATHER:
            order = x[0].argsort()
            return lambda: x[:, order], x.numel()
        case Step.CALL:
            return lambda: [x[:1, :8].mul(2).sum() for _ in range(100)], 300
        case Step.HASH:
            return lambda: hashlib.sha256(bytes(1 << 22)), 1 << 22
        case Step.RTN:
            return lambda: quantize(x, _SCHEME), x.numel()
        case Step.CLIP:
            return lambda: quantize(x, _SCHEME, "clip"), x.numel()
        case Step.GPTQ:
            tall, hessian = x.view(-1, 128), identity(128)
            return lambda: gptq(tall, _SCHEME, hessian, signed_scales=True), x.numel()
        case Step.GPTQ_COLUMN:
            flat, wide = values(8, 256), identity(256)
            return lambda: gptq(flat, _SCHEME, wide), 256
        case _:
            quantized = quantize(x, _SCHEME)
            return lambda: dequantize(quantized), x.numel()
