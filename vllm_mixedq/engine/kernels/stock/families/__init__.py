"""The families of vLLM's kernels, one file each: which of them take a case, and how they want its weights laid out."""

from vllm_mixedq.engine.kernels.stock.families import fp8, int8, mx, nvfp4, wna16
from vllm_mixedq.engine.kernels.stock.families.base import LinearFamily, MoEFamily
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase
from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.vllm_kernels import WeightLayout, layout_of

_LINEAR_FAMILIES: dict[WeightLayout | None, type[LinearFamily]] = {
    WeightLayout.FP8_PER_CHANNEL: fp8.Fp8PerChannelLinear,
    WeightLayout.FP8_BLOCK: fp8.Fp8BlockLinear,
    WeightLayout.INT8_PER_CHANNEL: int8.Int8PerChannelLinear,
    WeightLayout.WNA16: wna16.WNA16Linear,
    WeightLayout.MXFP8: mx.Mxfp8Linear,
    WeightLayout.MXFP4: mx.Mxfp4Linear,
    WeightLayout.NVFP4: nvfp4.Nvfp4Linear,
}
_MOE_FAMILIES: dict[WeightLayout | None, type[MoEFamily]] = {
    WeightLayout.FP8_PER_CHANNEL: fp8.Fp8PerChannelMoE,
    WeightLayout.FP8_BLOCK: fp8.Fp8BlockMoE,
    WeightLayout.INT8_PER_CHANNEL: int8.Int8PerChannelMoE,
    WeightLayout.WNA16: wna16.WNA16MoE,
    WeightLayout.W4A8: wna16.W4A8MoE,
    WeightLayout.MXFP8: mx.Mxfp8MoE,
    WeightLayout.MXFP4: mx.Mxfp4MoE,
    WeightLayout.NVFP4: nvfp4.Nvfp4MoE,
}


def linear_family_of(case: GemmCase) -> LinearFamily | None:
    """Return the family whose layout holds this weight exactly and whose kernels take its activations, if any does."""
    family_class = _LINEAR_FAMILIES.get(layout_of(case.weight, case.input, is_grouped=False))
    family = family_class(case) if family_class else None
    return family if family and family.fits() else None


def moe_family_of(case: ExpertsCase) -> MoEFamily | None:
    """Return the family whose layout holds gate/up and down exactly and whose kernels take their activations."""
    gate_up, down = case.gate_up.case, case.down.case
    if (gate_up.weight, gate_up.input) != (down.weight, down.input) or gate_up.cols != down.rows:
        return None
    family_class = _MOE_FAMILIES.get(layout_of(down.weight, down.input, is_grouped=True))
    if family_class is fp8.Fp8PerChannelMoE and down.input == schema.FP8_STATIC:
        family_class = fp8.Fp8PerTensorMoE
    family = family_class(case) if family_class else None
    return family if family and family.fits() else None
