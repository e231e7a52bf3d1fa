"""The CUDA kernels for FP8 weights, in `csrc/cuda`."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.kernels.base import Config, Kernel, Operands
from vllm_mixedq.kernels.machine import open_library
from vllm_mixedq.schemes.elements import E4M3, Scale
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import FP8_G128, FP8_STATIC, FP8_TOKEN, InputScheme, ceil_div

# These mirror csrc/cuda/problem.h.
_DTYPES = {torch.bfloat16: 1, torch.float16: 2}
_SCALINGS = {None: 0, FP8_STATIC: 1, FP8_TOKEN: 2, FP8_G128: 3}
_INPUT, _QUANTIZATION_TAIL, _PROBLEM_TAIL = struct.Struct("2Pq5i4x"), struct.Struct("2P"), struct.Struct("5P6i")
_STEP_COLS, _ALIGNMENT, _RUN_ROWS, _TILE_ROWS = 128, 16, 4, 128

_FIRST_BF16_SM = _FIRST_PIPELINED_SM = 80
_FIRST_FP8_SM = 89
# Offsets into tensors are 64-bit. Sizes, and offsets within a row, are not.
_LARGEST_SIZE = 1 << 29
_MOST_SPLITS = 16
# The streaming kernel's tiles, and the warps that a block of each can have.
_STREAMING_WARPS = {8: (4, 8, 16), 16: (4, 8)}
_DATA_CENTRE_SMS = range(90, 120)


class Launch(NamedTuple):
    """What the numbers of a `Config` mean."""

    tokens: int
    """A tile's tokens: 8 or 16 for the streaming kernel; 32, 64 or 128 for the tiled one."""
    depth: int
    """The streaming kernel's warps, or the tiled one's stages."""
    splits: int = 1
    """Blocks that share K. More than one costs a workspace and a second launch."""
    fused: int = 0
    """1 if the streaming kernel quantizes the input itself."""


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    input: InputScheme | None


class Gpu(NamedTuple):
    sm: int
    sm_count: int


def shared_limit(sm: int) -> int:
    """Return the bytes of shared memory that a block can have. An unknown SM gets the least of any since SM80."""
    return 1024 * (227 if sm in _DATA_CENTRE_SMS else {75: 64, 80: 163, 87: 163}.get(sm, 99))


def shared_bytes(launch: Launch, is_fp8: bool) -> int:
    if launch.tokens in _STREAMING_WARPS:
        return launch.depth * 4 * launch.tokens * (_rows_of(launch.tokens) + 1)
    values = _STEP_COLS * (_TILE_ROWS + launch.tokens * (1 if is_fp8 else 2))
    return launch.depth * (values + 4 * (_TILE_ROWS + launch.tokens))


@functools.cache
def unsplit_launches(sm: int, is_fp8: bool) -> tuple[Launch, ...]:
    """Return every launch that this SM can run. Each can be split too."""
    streaming = [
        Launch(tokens, warps, fused=fused)
        for tokens, counts in _STREAMING_WARPS.items()
        for warps in counts
        for fused in range(1 + is_fp8)
    ]
    if sm < _FIRST_PIPELINED_SM:
        return *streaming, Launch(32, 1), Launch(64, 1)
    tiled = [Launch(tokens, stages) for tokens in (32, 64, 128) for stages in (2, 3, 4)]
    return *streaming, *(launch for launch in tiled if shared_bytes(launch, is_fp8) <= shared_limit(sm))


@functools.lru_cache(maxsize=4096)
def default_launch(shape: Shape, gpu: Gpu, batch_invariant: bool) -> Launch:
    """Choose by reasoning about occupancy and traffic. None of these thresholds has been timed."""
    launches = unsplit_launches(gpu.sm, shape.input is not None)
    # Only unsplit tiled launches all add a sum's terms in the same order.
    tiles = sorted({launch.tokens for launch in launches} - (set(_STREAMING_WARPS) if batch_invariant else set()))
    tokens = next((tile for tile in tiles if tile >= shape.m), tiles[-1])
    if tokens == 128 and _blocks(shape, tokens) < gpu.sm_count:
        tokens = 64
    if tokens in _STREAMING_WARPS:
        # An SM holds 128 / tokens warps, with 32 KiB of weight in flight. Take the most that still run in one wave.
        most = min(gpu.sm_count * 128 // tokens // _blocks(shape, tokens), ceil_div(shape.k, _STEP_COLS))
        warps = max(count for count in _STREAMING_WARPS[tokens] if count <= max(most, 4))
        launch = Launch(tokens, warps, fused=int(_fusing_pays(shape, gpu)))
    else:
        # A third stage hides the latency of memory. A fourth takes the room of a second block.
        launch = max(launch for launch in launches if launch.tokens == tokens and launch.depth <= 3)
    return launch if batch_invariant else _split_to_fill(launch, shape, gpu)


def _rows_of(tokens: int) -> int:
    return 2 * tokens if tokens in _STREAMING_WARPS else _TILE_ROWS


def _blocks(shape: Shape, tokens: int) -> int:
    return ceil_div(max(shape.m, 1), tokens) * ceil_div(shape.n, _rows_of(tokens))


def _fusing_pays(shape: Shape, gpu: Gpu) -> bool:
    """Fusing saves a launch, but every block quantizes the whole input, and reads it twice for a token's scale."""
    if shape.input is None or shape.m > (4 if shape.input == FP8_TOKEN else 8):
        return False
    # These have few instructions to spare for each byte of bandwidth, so it pays only where a launch counts most.
    return gpu.sm not in _DATA_CENTRE_SMS or shape.n * shape.k <= 1 << 24


def _split_to_fill(launch: Launch, shape: Shape, gpu: Gpu) -> Launch:
    """Split K until every SM has a block, while each keeps enough steps to be worth the second launch."""
    steps = ceil_div(shape.k, _STEP_COLS)
    fewest_steps = launch.depth if launch.tokens in _STREAMING_WARPS else 4
    splits = max(1, min(gpu.sm_count // _blocks(shape, launch.tokens), steps // fewest_steps, _MOST_SPLITS))
    return launch._replace(splits=ceil_div(steps, ceil_div(steps, splits)))


class CudaKernel(Kernel):
    """The arguments are for the emulator, which brings its own library and its own `torch.cuda`."""

    def __init__(self, library: ctypes.CDLL | None = None, cuda: Any = torch.cuda, device_type: str = "cuda") -> None:
        opened = open_library("cuda") if library is None else library
        if isinstance(opened, str):
            raise UnsupportedError(f"the cuda kernel is missing: {opened}.")
        self._library, self._cuda, self._device_type = opened, cuda, device_type
        self._gpus: dict[torch.device, Gpu] = {}
        for function in (opened.mixedq_cuda_quantize, opened.mixedq_cuda_multiply):
            function.argtypes = ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p
            function.restype = ctypes.c_char_p

    def configs(self, operands: Operands) -> list[Config]:
        """The default comes first. Under `batch_invariant` they all give the same bits, so they can take turns."""
        shape, gpu = self._check(operands)
        default = default_launch(shape, gpu, operands.batch_invariant)
        tiles = {default.tokens // 2, default.tokens, default.tokens * 2} - ({16} if shape.m <= 8 else set())
        if operands.batch_invariant:
            tiles -= set(_STREAMING_WARPS)
        near = [launch for launch in unsplit_launches(gpu.sm, shape.input is not None) if launch.tokens in tiles]
        split = [] if operands.batch_invariant else [_split_to_fill(launch, shape, gpu) for launch in near]
        unsplit_default = default._replace(splits=1)
        return [tuple(launch) for launch in dict.fromkeys([default, unsplit_default, *(split or near)])]

    def multiply(self, operands: Operands) -> Tensor:
        shape, gpu = self._check(operands)
        launch = _launch_for(operands, shape, gpu)
        x, weight, scheme = _aligned(operands.x), operands.weight, operands.input
        out = x.new_empty(shape.m, shape.n)
        if not shape.m:
            return out
        values, scales = x, operands.input_scale if scheme == FP8_STATIC else None
        if scheme is not None and not launch.fused:
            values, scales = self._quantize(x, scheme, scales)
        partial_sums = None
        if launch.splits > 1:
            runs = ceil_div(shape.n, _RUN_ROWS)
            partial_sums = x.new_empty(launch.splits, shape.m, runs, _RUN_ROWS, dtype=torch.float32)
        problem = _pack_input(values, scales, x.dtype, scheme) + _PROBLEM_TAIL.pack(
            *map(_address, (weight.codes, weight.scales, operands.bias, out, partial_sums)),
            shape.n,
            min(weight.block[0], shape.n),
            weight.scales.shape[1],
            launch.tokens,
            launch.depth,
            launch.splits,
        )
        self._launch(self._library.mixedq_cuda_multiply, problem, x.device)
        return out

    def quantize_input(
        self, x: Tensor, scheme: InputScheme, stored_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return e4m3 codes as uint8 `[M, K]`, and float32 scales `[M, groups]` or the stored one. One launch."""
        self._check_input(x, scheme, stored_scale)
        return self._quantize(_aligned(x), scheme, stored_scale)

    def _quantize(self, x: Tensor, scheme: InputScheme, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        m, k = x.shape
        codes = x.new_empty(m, k, dtype=torch.uint8)
        if scales is None or not scheme.static:
            scales = x.new_empty(m, ceil_div(k, _STEP_COLS) if scheme == FP8_G128 else 1, dtype=torch.float32)
        if m:
            source = _pack_input(x, scales if scheme.static else None, x.dtype, scheme)
            targets = _QUANTIZATION_TAIL.pack(codes.data_ptr(), scales.data_ptr())
            self._launch(self._library.mixedq_cuda_quantize, source + targets, x.device)
        return codes, scales

    def _launch(self, function: Any, arguments: bytes, device: torch.device) -> None:
        with self._cuda.device(device):
            error = function(arguments, device.index or 0, self._cuda.current_stream(device).cuda_stream)
        if error:
            raise RuntimeError(f"the cuda kernel did not launch: {error.decode()}")

    def _gpu_of(self, device: torch.device) -> Gpu:
        if device not in self._gpus:
            if device.type != self._device_type:
                raise ValueError(f"the cuda kernel cannot run on {device}")
            properties = self._cuda.get_device_properties(device)
            sm = 10 * properties.major + properties.minor
            if not self._library.mixedq_cuda_runs_on(sm):
                raise ValueError(
                    f"the cuda kernel was not built for SM{sm}; "
                    f"reinstall vllm_mixedq with TORCH_CUDA_ARCH_LIST={properties.major}.{properties.minor}"
                )
            self._gpus[device] = Gpu(sm, properties.multi_processor_count)
        return self._gpus[device]

    def _check_input(self, x: Tensor, scheme: InputScheme | None, stored_scale: Tensor | None) -> Gpu:
        gpu = self._gpu_of(x.device)
        if x.dtype not in _DTYPES or x.ndim != 2:
            raise ValueError(f"the cuda kernel takes a bf16 or fp16 [M, K] input, not {x.dtype} {list(x.shape)}")
        if x.dtype == torch.bfloat16 and gpu.sm < _FIRST_BF16_SM:
            raise ValueError(f"SM{gpu.sm} has no bf16 tensor cores; use float16")
        if not x.shape[1] or x.shape[1] % _ALIGNMENT or max(x.shape) > _LARGEST_SIZE:
            raise ValueError(
                f"the cuda kernel needs K to be a multiple of 16, and sizes up to 2^29, not {list(x.shape)}"
            )
        if scheme not in _SCALINGS:
            raise ValueError(
                f"the cuda kernel's inputs are none, fp8_static, fp8_token and fp8_g128, not {name_of(scheme)}"
            )
        if scheme is not None and gpu.sm < _FIRST_FP8_SM:
            raise ValueError(f"SM{gpu.sm} has no FP8 tensor cores; use `input: none`")
        if scheme == FP8_STATIC:
            _require("input scale", stored_scale, (1,), torch.float32, x.device)
        return gpu

    def _check(self, operands: Operands) -> tuple[Shape, Gpu]:
        x, weight = operands.x, operands.weight
        gpu = self._check_input(x, operands.input, operands.input_scale)
        (m, k), n, (height, width) = x.shape, weight.rows, weight.block
        if weight.scheme.element != E4M3 or weight.scheme.scale is not Scale.FP32:
            raise ValueError(f"the cuda kernel reads fp8_e4m3 weights with fp32 scales, not {name_of(weight.scheme)}")
        if weight.cols != k or not 0 < n <= _LARGEST_SIZE:
            raise ValueError(f"the cuda kernel cannot multiply a {[m, k]} input by a {[n, weight.cols]} weight")
        if height < 1 or (width != _STEP_COLS and width < k):
            raise ValueError(f"the cuda kernel needs blocks that are 128 wide or as wide as K, not {[height, width]}")
        _require("codes", weight.codes, (n, k), torch.uint8, x.device)
        _require("scales", weight.scales, (ceil_div(n, height), ceil_div(k, width)), torch.float32, x.device)
        if operands.bias is not None:
            _require("bias", operands.bias, (n,), x.dtype, x.device)
        if weight.codes.data_ptr() % _ALIGNMENT:
            raise ValueError("the codes must start on a 16-byte boundary; clone them")
        return Shape(m, n, k, operands.input), gpu


def _launch_for(operands: Operands, shape: Shape, gpu: Gpu) -> Launch:
    if operands.config is None:
        return default_launch(shape, gpu, operands.batch_invariant)
    if len(operands.config) == len(Launch._fields):
        launch = Launch(*operands.config)
        is_known = launch._replace(splits=1) in unsplit_launches(gpu.sm, shape.input is not None)
        if is_known and 1 <= launch.splits <= _MOST_SPLITS:
            return launch
    raise ValueError(f"the cuda kernel has no config {operands.config} for input {name_of(shape.input)} on SM{gpu.sm}")


def _require(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (
        tensor is None
        or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device)
        or not tensor.is_contiguous()
    ):
        raise ValueError(f"the {name} must be contiguous {dtype} {list(shape)} on {device}")


def _aligned(x: Tensor) -> Tensor:
    if x.stride(1) == 1 and not x.data_ptr() % _ALIGNMENT and not x.stride(0) * x.element_size() % _ALIGNMENT:
        return x
    return x.new_empty(x.shape).copy_(x)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _pack_input(values: Tensor, scales: Tensor | None, dtype: torch.dtype, scheme: InputScheme | None) -> bytes:
    row_bytes, is_quantized = values.stride(0) * values.element_size(), values.dtype == torch.uint8
    return _INPUT.pack(
        values.data_ptr(), _address(scales), row_bytes, *values.shape, _DTYPES[dtype], _SCALINGS[scheme], is_quantized
    )
