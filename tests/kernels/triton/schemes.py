"""The schemes that the dense and the grouped GEMM are both tried with."""

import itertools

import torch

from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import gpu

WEIGHTS = (
    *("fp8_tensor", "fp8_channel", "fp8_block", "fp8_block_ue8m0", "fp8_64x64", "fp8_48x96", "fp8_allx256"),
    *("fp8_e5m2_channel", "fp8_e5m2_block", "fp6_e2m3_g32_ue8m0", "fp6_e3m2_g64", "mxfp8", "mxfp4", "nvfp4"),
    *("int2_g16", "int3_g64", "int4_g32", "int4_g128", "int5_g32", "int6_g128", "int7_g16", "int8_g128"),
    *("int2_g64_zp", "int3_g32_zp", "int4_g128_zp", "int5_g16_zp", "int6_g64_zp", "int7_g128_zp", "int8_g32_zp"),
    *("int8_channel", "int8_channel_zp", "int4_channel"),
)
ODD_WIDTHS = ("int2_g32", "int3_g64_zp", "int5_g64", "int5_g32_zp", "int6_g64_zp", "int7_g128_zp", "fp6_e3m2_g64")
INPUTS = (
    *("fp8_static", "fp8_token", "fp8_g128", "fp8_g64_ue8m0", "mxfp8", "mxfp4", "nvfp4"),
    *("int8_token", "int8_g256", "int4_token"),
)
SMS = (75, 80, 86, 89, 90, 100, 120)
HALVES = (torch.bfloat16, torch.float16)
MAIN_PAIRS = [
    ("fp8_block", "fp8_g128", 90),
    ("fp8_block", "none", 80),
    ("fp8_channel", "fp8_token", 89),
    ("int4_g32_zp", "none", 90),
    ("int8_channel", "int8_token", 86),
    ("mxfp8", "mxfp8", 100),
    ("nvfp4", "nvfp4", 120),
]


def native_pairs():
    """Yield every pair that some SM runs, taking those SMs in turn."""
    for turn, (weight, input) in enumerate(itertools.product(WEIGHTS, INPUTS)):
        sms = [sm for sm in SMS if not why_not_native(parse_weight(weight), parse_input(input), gpu(sm))]
        if sms:
            yield weight, input, sms[(turn + turn // len(INPUTS)) % len(sms)]
