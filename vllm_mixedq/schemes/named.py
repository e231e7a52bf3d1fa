"""The schemes that have a name of their own, and llm-compressor's presets.

Every other scheme is spelled by its parts, as in `int4_g128_zp`. `docs/dev/add-a-scheme.md` shows how to add one.
"""

from dataclasses import dataclass

from vllm_mixedq.schemes import schema
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme


@dataclass(frozen=True, kw_only=True)
class NamedScheme:
    """A weight scheme and its own activation scheme, which recipes spell with one name."""

    name: str
    weight: WeightScheme
    activations: ActivationScheme
    are_activations_automatic: bool = False
    """Whether `activations: auto` means them. Otherwise it means what it does for any weight of that type."""
    compressed_tensors_format: str | None = None
    """The `format` that compressed-tensors stores such a weight under, if it has one for it."""


NAMED_SCHEMES = (
    NamedScheme(
        name="mxfp8",
        weight=schema.MXFP8,
        activations=schema.MXFP8_INPUT,
        are_activations_automatic=True,
        compressed_tensors_format="mxfp8-quantized",
    ),
    NamedScheme(
        name="mxfp4",
        weight=schema.MXFP4,
        activations=schema.MXFP4_INPUT,
        compressed_tensors_format="mxfp4-pack-quantized",
    ),
    NamedScheme(
        name="nvfp4",
        weight=schema.NVFP4,
        activations=schema.NVFP4_INPUT,
        compressed_tensors_format="nvfp4-pack-quantized",
    ),
)

NAMED_WEIGHTS = {named.name: named.weight for named in NAMED_SCHEMES}
NAMED_ACTIVATIONS = {named.name: named.activations for named in NAMED_SCHEMES}

PRESETS: dict[str, tuple[str, str]] = {
    "UNQUANTIZED": ("none", "none"),
    "FP8": ("fp8_tensor", "fp8_static"),
    "FP8_DYNAMIC": ("fp8_channel", "fp8_token"),
    "W8A8": ("int8_channel", "int8_token"),
    "INT8": ("int8_channel", "int8_token"),
    **{f"W{bits}A16": (f"int{bits}_g128", "none") for bits in range(2, 9)},
    **{f"W{bits}A8": (f"int{bits}_g128", "int8_token") for bits in range(2, 8)},
    **{f"W{bits}A4": (f"int{bits}_g128", "int4_token") for bits in range(2, 5)},
    "W4A16_ASYM": ("int4_g128_zp", "none"),
    "W4AFP8": ("int4_g128", "fp8_token"),
    "NVFP4A16": ("nvfp4", "none"),
    "MXFP4A16": ("mxfp4", "none"),
    "MXFP4XFP8": ("mxfp4", "fp8_g128"),
    "MXFP6A16": ("fp6_e2m3_g32_ue8m0", "none"),
    "MXFP6A8": ("fp6_e2m3_g32_ue8m0", "mxfp8"),
    "MXFP8A16": ("mxfp8", "none"),
}
"""The weight and the activations of each of compressed-tensors' `PRESET_SCHEMES`, which llm-compressor takes.

FP8_BLOCK, MXFP8, MXFP4 and NVFP4 are absent, since those are our names for the same weights with `activations: auto`.
"""
