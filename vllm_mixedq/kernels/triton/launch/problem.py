"""A multiplication without its tensors, and the types in which a GPU can carry it out."""

import math
from typing import NamedTuple

import torch

from vllm_mixedq.kernels.triton.launch.devices import FIRST_FP8_SM, FIRST_TENSOR_CORE_SM, has_block_scaled_mma
from vllm_mixedq.numerics.codes import FLOAT8_DTYPES
from vllm_mixedq.numerics.packing import packed_length
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E2M1
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme

_MAX_BLOCK_K = 128
_BLOCK_SCALED_PAIRS = {
    schema.MXFP8_INPUT: schema.MXFP8,
    schema.MXFP4_INPUT: schema.MXFP4,
    schema.NVFP4_INPUT: schema.NVFP4,
}


class GemmProblem(NamedTuple):
    """Everything but the batch size that a launch plan depends on."""

    weight: WeightScheme
    input: ActivationScheme | None
    rows: int
    cols: int
    block: tuple[int, int]
    dtype: torch.dtype
    scale_dtype: torch.dtype
    has_input_scale: bool
    sm: int

    @property
    def weight_group(self) -> int:
        """The columns that share a weight scale, or 0 for all of K."""
        return 0 if self.block[1] >= self.cols else self.block[1]

    @property
    def input_group(self) -> int:
        return group_of(self.input) if self.input else 0

    @property
    def shared_width(self) -> int:
        """The widest step along K that stays within one group of each operand."""
        return math.gcd(_MAX_BLOCK_K, self.weight_group, self.input_group)

    @property
    def row_bytes(self) -> int:
        return packed_length(self.cols, self.weight.element.bits)

    @property
    def reads_whole_vectors(self) -> bool:
        """Whether the codes are one plane of bytes or nibbles, in rows that start on 16-byte boundaries."""
        return self.weight.element.bits in (4, 8) and self.cols * self.weight.element.bits % 128 == 0

    @property
    def is_block_scaled(self) -> bool:
        """Whether the tensor cores take the codes and their scales as they are stored."""
        native = _BLOCK_SCALED_PAIRS.get(self.input) if self.input else None
        return (
            native is not None
            and (self.weight.element, self.weight.scale, self.block) == (native.element, native.scale, native.block)
            and has_block_scaled_mma(self.sm)
        )

    def operand(self, block_k: int) -> torch.dtype:
        """Return what is multiplied in steps of this width. Packed FP4 is uint8."""
        if self.is_block_scaled:
            return torch.uint8 if self.weight.element == E2M1 else torch.float8_e4m3fn
        if self.sm < FIRST_TENSOR_CORE_SM:
            return torch.float32
        return code_dtype(self.input) if self.input and block_k <= self.shared_width else self.dtype

    def is_decoded(self, block_k: int) -> bool:
        """Return whether the weight passes through registers on its way to the tensor cores."""
        return self.operand(block_k) != torch.float8_e4m3fn or self.weight.element not in FLOAT8_DTYPES

    def has_one_block_row(self, block_n: int) -> bool:
        """Return whether all the rows of any tile this tall have the same scales."""
        return self.block[0] % block_n == 0 or self.block[0] >= self.rows

    def has_late_zeros(self, block_k: int) -> bool:
        """Return whether the zero points are applied to the sums, since a code less one of them overflows int8."""
        return self.weight.zero_point and self.weight.element.bits == 8 and self.operand(block_k) == torch.int8

    def can_quantize_a_step(self, block_k: int) -> bool:
        """Return whether the activations' scale can be found from one step along K."""
        input = self.input
        return input is not None and (input.static or (input.group == block_k and not input.global_scale))

    @property
    def has_token_scales(self) -> bool:
        """Whether each token has one dynamic scale, which takes a pass over all of K to find."""
        input = self.input
        return input is not None and input.group == WHOLE and not (input.static or input.global_scale)

    def stored_type(self, operand: torch.dtype) -> torch.dtype:
        """Return how the codes are viewed: as FP8 only where the hardware takes or widens that directly."""
        if self.sm < FIRST_FP8_SM or operand == torch.bfloat16:
            return torch.uint8
        return FLOAT8_DTYPES.get(self.weight.element, torch.uint8)


def group_of(scheme: ActivationScheme) -> int:
    return 0 if scheme.group == WHOLE else scheme.group


def code_dtype(scheme: ActivationScheme) -> torch.dtype:
    """Return the 8-bit type that holds the input's codes. e4m3 holds FP4's values too."""
    return torch.int8 if scheme.element.is_integer else torch.float8_e4m3fn
