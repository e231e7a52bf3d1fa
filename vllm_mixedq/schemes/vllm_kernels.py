"""What stock vLLM runs on each GPU generation, for layers of ordinary sizes and with its default settings.

The engine, `explain`, the planner and the export's verdicts all read this table. A test holds it to vLLM's own choice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.elements import E4M3, INT4, INT8, Scale
from vllm_mixedq.schemes.schema import WHOLE, ActivationScheme, WeightScheme
from vllm_mixedq.schemes.targets import OLDEST_SM, Target

COMPRESSED_TENSORS = "compressed-tensors"

_HOPPER = 90
_DATA_CENTER_BLACKWELL = range(100, 110)
_FIRST_FP8_SM, _FIRST_FP4_SM, _FIRST_CONSUMER_BLACKWELL = 89, 100, 120
_INT4_G128 = WeightScheme(INT4, (1, 128), Scale.HALF)
_MIN_REFINED_BLOCK = 32
_MERGES_SCALES = "its kernel takes one scale for a whole fused weight, so it rounds the shards again"
_QUANTIZES_UNASKED = "it quantizes inputs that the checkpoint leaves in 16 bits"


class GemmSpec(NamedTuple):
    """A layer's GEMM, as far as the choice of a kernel depends on it. `cols` is K on one rank, if that is known."""

    weight: WeightScheme
    input: ActivationScheme | None
    cols: int | None = None
    is_grouped: bool = False
    """It is a stack of experts."""
    is_looked_up: bool = False
    """It is an embedding, whose rows are read."""
    source: str | None = None
    """The checkpoint's `quant_method`, if the weight is as stored. vLLM's choice of kernel can depend on it."""
    is_fused: bool = False
    """It is joined from shards that were quantized one by one."""
    allows_16_bit_input: bool = False
    """Nobody asked for its input scheme, so a kernel may leave the input as it is."""
    expert_rows: int | None = None
    """The rows of one expert's gate, up or down on one rank."""


class WeightLayout(Enum):
    """A weight layout that a family of vLLM's kernels reads."""

    FP8_PER_CHANNEL = auto()
    FP8_BLOCK = auto()
    INT8_PER_CHANNEL = auto()
    WNA16 = auto()
    W4A8 = auto()
    MXFP8 = auto()
    MXFP4 = auto()
    NVFP4 = auto()


@dataclass(frozen=True)
class StockChoice:
    """What stock vLLM runs a GEMM on, and whether our adapter takes that kernel."""

    kernel: str
    """Stock's default, by the name that a recipe pins it with. `vllm` is one of vLLM's own Triton kernels."""
    keeps_16_bit_input: bool = False
    why_not_adapted: str | None = None
    """Why a layer that is left as stored goes to stock's own method, as a clause about stock vLLM."""
    why_declined: str | None = None
    """Why the layer gets neither that kernel nor stock's method, and the recipe line that brings the kernel back."""
    substitute: str | None = None
    """The kernel of vLLM's that runs first in our adapter, where stock's default is not simply taken."""
    loads_export: bool = True
    """Stock vLLM serves these schemes from a compressed-tensors checkpoint."""


_MONOLITHIC = StockChoice(
    "flashinfer",
    why_not_adapted="its kernel also routes the tokens, and vLLM's models fuse it with the layers around it",
    substitute="flashinfer",
)


def layout_of(weight: WeightScheme, input: ActivationScheme | None, is_grouped: bool) -> WeightLayout | None:
    """Return the layout that holds this weight exactly and whose kernels take this input, if there is one."""
    if weight.hadamard and is_grouped:
        return None  # nothing can rotate the input between a kernel's two multiplications
    weight = replace(weight, hadamard=False)
    is_per_channel = weight.block[1] == WHOLE and weight.scale in (Scale.FP32, Scale.HALF) and not weight.zero_point
    if weight.element == E4M3 and is_per_channel:
        return WeightLayout.FP8_PER_CHANNEL if input in (None, schema.FP8_TOKEN, schema.FP8_STATIC) else None
    if weight.element == E4M3 and weight.block == (128, 128) and not weight.global_scale:
        return WeightLayout.FP8_BLOCK if input in (None, schema.FP8_G128) else None
    side = weight.block[0]
    if is_grouped and weight.element == E4M3 and weight.block in ((32, 32), (64, 64)) and not weight.global_scale:
        return WeightLayout.FP8_BLOCK if input == ActivationScheme(E4M3, side) else None
    if weight.element == INT8 and is_per_channel and input is not None:
        return (
            WeightLayout.INT8_PER_CHANNEL
            if replace(input, static=input.static and is_grouped) == schema.INT8_TOKEN
            else None
        )
    if (weight, input) == (_INT4_G128, schema.FP8_TOKEN):
        return WeightLayout.W4A8
    if weight.element.is_integer and weight.scale is Scale.HALF and weight.block[0] == 1:
        is_known_group = weight.block[1] == WHOLE or (weight.block[1] >= 16 and weight.block[1].bit_count() == 1)
        return WeightLayout.WNA16 if input is None and is_known_group else None
    for layout, its_weight, its_input in (
        (WeightLayout.MXFP8, schema.MXFP8, schema.MXFP8_INPUT),
        (WeightLayout.MXFP4, schema.MXFP4, schema.MXFP4_INPUT),
        (WeightLayout.NVFP4, schema.NVFP4, schema.NVFP4_INPUT),
    ):
        if weight == its_weight and input in (None, its_input):
            return layout
    return None


def refined_block(*sizes: int | None) -> int | None:
    """Return the side of the blocks that vLLM cuts 128x128 ones into for experts of these sizes, if any will do."""
    side = math.gcd(128, *filter(None, sizes))
    return side if side >= _MIN_REFINED_BLOCK else None


def stock_choice(gemm: GemmSpec, target: Target) -> StockChoice | None:
    """Return what stock vLLM runs this on, or None if it has no kernel for it."""
    if target.sm < OLDEST_SM or gemm.is_looked_up:
        return None
    layout = layout_of(gemm.weight, gemm.input, gemm.is_grouped)
    if layout is None:
        return _other_pairs(gemm, target)
    if layout not in (WeightLayout.FP8_PER_CHANNEL, WeightLayout.FP8_BLOCK, WeightLayout.INT8_PER_CHANNEL):
        # These kernels read whole words of whole groups.
        width = gemm.weight.block[1]
        if gemm.cols and (gemm.cols % 32 or (width != WHOLE and gemm.cols % width)):
            return None
    return _TABLE[layout][gemm.is_grouped](gemm, target.sm)


def adapted_kernel(gemm: GemmSpec, target: Target) -> str | None:
    """Return the kernel of vLLM's that runs this in our adapter, unless another proves faster."""
    choice, kernel = stock_choice(gemm, target), None
    if choice is not None:
        ignores_input = choice.keeps_16_bit_input and gemm.input is not None and not gemm.allows_16_bit_input
        is_replaced = choice.why_not_adapted or choice.why_declined or ignores_input
        kernel = choice.substitute if is_replaced else choice.kernel
    if kernel is None and gemm.input is not None and gemm.allows_16_bit_input:
        return adapted_kernel(gemm._replace(input=None), target)
    return kernel


def _weight_only(sm: int) -> StockChoice:
    return StockChoice("humming" if sm == _HOPPER else "marlin", keeps_16_bit_input=True)


def _fp8_weight_only(gemm: GemmSpec, sm: int) -> StockChoice:
    """Return the choice for W8A16 FP8. compressed-tensors has a method of its own, which tries Humming first."""
    if gemm.is_grouped:
        return replace(_weight_only(sm), loads_export=gemm.input is not None)
    return _weight_only(_HOPPER if gemm.source == COMPRESSED_TENSORS else sm)


def _fp8_per_channel(gemm: GemmSpec, sm: int) -> StockChoice:
    if gemm.input is None or sm < _FIRST_FP8_SM:
        return _fp8_weight_only(gemm, sm)
    if sm < _FIRST_FP4_SM or gemm.input != schema.FP8_STATIC or gemm.weight.block[0] != WHOLE:
        return StockChoice("cutlass")
    return StockChoice("flashinfer", why_not_adapted=_MERGES_SCALES if gemm.is_fused else None, substitute="cutlass")


def _fp8_per_channel_experts(gemm: GemmSpec, sm: int) -> StockChoice | None:
    is_per_tensor, is_static = gemm.weight.block[0] == WHOLE, gemm.input == schema.FP8_STATIC
    if is_static and not is_per_tensor:
        return None
    is_usual_pair = gemm.input is not None and is_static == is_per_tensor
    if gemm.input is None or sm < _FIRST_FP8_SM:
        return replace(_weight_only(sm), loads_export=is_usual_pair)
    if is_static:
        return StockChoice("flashinfer" if sm >= _HOPPER else "vllm", why_not_adapted=_MERGES_SCALES)
    per_channel = "cutlass" if sm == _HOPPER or sm in _DATA_CENTER_BLACKWELL else "vllm"
    if is_per_tensor:
        return StockChoice("vllm", why_not_adapted=_MERGES_SCALES, substitute=per_channel, loads_export=False)
    return StockChoice(per_channel)


def _deep_gemm(gemm: GemmSpec, sm: int, substitute: str) -> StockChoice:
    if sm == _HOPPER or gemm.weight.scale is Scale.UE8M0:
        return StockChoice("deep_gemm")
    why = (
        "stock vLLM rounds these weights again, to power-of-two scales, so that DeepGEMM can run them; "
        "`weight: fp8_block_ue8m0` does the same"
    )
    return StockChoice("deep_gemm", why_declined=why, substitute=substitute)


def _fp8_block(gemm: GemmSpec, sm: int) -> StockChoice:
    if gemm.input is None or sm < _FIRST_FP8_SM:
        return _fp8_weight_only(gemm, sm)
    if sm == _FIRST_FP8_SM:
        return replace(_weight_only(sm), substitute="vllm")
    if _DATA_CENTER_BLACKWELL.stop <= sm < _FIRST_CONSUMER_BLACKWELL:
        return StockChoice("cutlass")
    return _deep_gemm(gemm, sm, "flashinfer" if sm in _DATA_CENTER_BLACKWELL else "cutlass")


def _fp8_block_experts(gemm: GemmSpec, sm: int) -> StockChoice | None:
    side = refined_block(gemm.weight.block[0], gemm.cols, gemm.expert_rows)
    if gemm.input is None or sm < _FIRST_FP8_SM:
        return _fp8_weight_only(gemm, sm) if side == 128 else None
    if side != 128:
        return StockChoice("vllm", loads_export=gemm.weight.block[0] == 128) if side else None
    if sm in _DATA_CENTER_BLACKWELL:
        # Stock's method for ModelOpt's FP8 experts loads only per-tensor scales.
        return StockChoice("flashinfer") if gemm.source == "modelopt" else _MONOLITHIC
    return _deep_gemm(gemm, sm, "vllm") if sm >= _FIRST_CONSUMER_BLACKWELL else StockChoice("vllm")


def _int8_per_channel_experts(gemm: GemmSpec, sm: int) -> StockChoice:
    return StockChoice("vllm", loads_export=gemm.weight.block[0] == 1)


def _is_marlin_type(weight: WeightScheme) -> bool:
    return weight.element == INT4 or (weight.element == INT8 and not weight.zero_point)


def _marlin_takes(weight: WeightScheme) -> bool:
    return _is_marlin_type(weight) and weight.block[1] in (32, 64, 128, WHOLE)


def _wna16(gemm: GemmSpec, sm: int) -> StockChoice:
    weight = gemm.weight
    if sm == _HOPPER and weight.element in (INT4, INT8) and weight.block[1] in (64, 128, WHOLE):
        return StockChoice("machete", keeps_16_bit_input=True)
    return _weight_only(sm if _marlin_takes(weight) else _HOPPER)


def _wna16_experts(gemm: GemmSpec, sm: int) -> StockChoice:
    weight, group = gemm.weight, gemm.weight.block[1]
    # compressed-tensors' method describes these weights in a way that Humming does not recognize.
    is_hidden = weight.zero_point and (weight.element == INT8 or (weight.element == INT4 and group != 32))
    if sm == _HOPPER and not (is_hidden and gemm.source == COMPRESSED_TENSORS):
        kernel = "humming"
    elif _marlin_takes(weight):
        kernel = "marlin"
    else:
        kernel = "vllm" if _is_marlin_type(weight) else "humming"
    loads_export = (kernel == "marlin" or group != WHOLE) and not (is_hidden and weight.element == INT8)
    return StockChoice(kernel, keeps_16_bit_input=True, loads_export=loads_export)


def _w4a8(gemm: GemmSpec, sm: int) -> StockChoice | None:
    if sm != _HOPPER:
        return StockChoice("humming") if gemm.is_grouped and sm >= _FIRST_FP8_SM else None
    why = "its kernel rounds the weight's scales again, to FP8"
    return StockChoice("cutlass", why_not_adapted=why, substitute="humming" if gemm.is_grouped else None)


def _microscaled(gemm: GemmSpec, sm: int) -> StockChoice:
    if sm < 80 and gemm.weight.element != E4M3:
        return replace(_weight_only(sm), loads_export=False)
    if sm >= _FIRST_FP4_SM and gemm.input is not None:
        return StockChoice("flashinfer")
    if sm >= _FIRST_FP4_SM and gemm.source == COMPRESSED_TENSORS:
        return StockChoice("flashinfer", why_not_adapted=_QUANTIZES_UNASKED, substitute="marlin")
    return _weight_only(sm)


def _mxfp8_experts(gemm: GemmSpec, sm: int) -> StockChoice:
    if sm in _DATA_CENTER_BLACKWELL and gemm.input is not None:
        return _MONOLITHIC
    if sm in _DATA_CENTER_BLACKWELL and gemm.source == COMPRESSED_TENSORS:
        return StockChoice("flashinfer", why_not_adapted=_QUANTIZES_UNASKED, substitute="marlin")
    return _weight_only(sm)


def _mxfp4_experts(gemm: GemmSpec, sm: int) -> StockChoice:
    usual, why = _weight_only(sm), "it pads these experts, and lays them out for its kernel as they load"
    substitute = None if gemm.input else usual.kernel
    if gemm.source not in (None, COMPRESSED_TENSORS):
        # These are gpt-oss's, which have biases, and DeepSeek-V4's.
        kernel = "vllm" if sm == _HOPPER else "flashinfer" if sm in _DATA_CENTER_BLACKWELL else usual.kernel
        return replace(usual, kernel=kernel, why_not_adapted=why)
    if sm in _DATA_CENTER_BLACKWELL and gemm.input is not None:
        return StockChoice("cutlass", why_not_adapted=why)
    if sm == _HOPPER or sm in _DATA_CENTER_BLACKWELL:
        return replace(usual, kernel="flashinfer", why_not_adapted=why, substitute=substitute)
    return usual


def _nvfp4(gemm: GemmSpec, sm: int) -> StockChoice | None:
    if sm >= _FIRST_FP4_SM and gemm.input is not None:
        return StockChoice("flashinfer") if gemm.source else None  # its kernels need a calibrated input scale
    return StockChoice("flashinfer", keeps_16_bit_input=True) if sm in (100, 103) else _weight_only(sm)


def _nvfp4_experts(gemm: GemmSpec, sm: int) -> StockChoice | None:
    if gemm.source is None:
        return None  # our quantizer gives gate and up a global scale each, and the kernels take one for both
    if sm < _FIRST_FP4_SM or gemm.input is None:
        return _weight_only(sm)
    return _MONOLITHIC if sm in _DATA_CENTER_BLACKWELL else StockChoice("flashinfer")


def _other_pairs(gemm: GemmSpec, target: Target) -> StockChoice | None:
    """Return stock's choice for a weight that has a layout, with an input that the layout's kernels do not take."""
    weight_only = gemm.input and stock_choice(gemm._replace(input=None), target)
    if not weight_only or not weight_only.keeps_16_bit_input:
        return None
    # Stock takes a dense WNA8 checkpoint, and runs it as WNA16.
    is_wna8 = gemm.weight.element.is_integer and gemm.input == schema.INT8_TOKEN and not gemm.is_grouped
    return replace(weight_only, substitute=None, loads_export=is_wna8)


_Chooser = Callable[[GemmSpec, int], StockChoice | None]
_TABLE: dict[WeightLayout, tuple[_Chooser, _Chooser]] = {
    WeightLayout.FP8_PER_CHANNEL: (_fp8_per_channel, _fp8_per_channel_experts),
    WeightLayout.FP8_BLOCK: (_fp8_block, _fp8_block_experts),
    WeightLayout.INT8_PER_CHANNEL: (lambda gemm, sm: StockChoice("cutlass"), _int8_per_channel_experts),
    WeightLayout.WNA16: (_wna16, _wna16_experts),
    WeightLayout.W4A8: (_w4a8, _w4a8),
    WeightLayout.MXFP8: (_microscaled, _mxfp8_experts),
    WeightLayout.MXFP4: (_microscaled, _mxfp4_experts),
    WeightLayout.NVFP4: (_nvfp4, _nvfp4_experts),
}
"""For each layout, the function that gives stock's choice for a linear layer, and the one for experts."""
