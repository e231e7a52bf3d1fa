"""An export's integers are packed as compressed-tensors packs them."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from vllm_mixedq.numerics.quantizer import quantize
from vllm_mixedq.planner.export.ct_tensors import module_tensors
from vllm_mixedq.schemes.names import parse_weight


@pytest.mark.parametrize("shape", [(64, 128), (37, 75)], ids=str)
@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_and_zero_points_are_the_librarys_words(bits, shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight = quantize(values, parse_weight(f"int{bits}_g32_zp"))
    tensors = module_tensors(weight, None, None)
    for name, codes, axis in [("packed", weight.unpacked_codes(), 1), ("zero_point", weight.unpacked_zeros(), 0)]:
        signed = (codes.int() - (1 << (bits - 1))).to(torch.int8)
        assert torch.equal(tensors[f"weight_{name}"], pack_to_int32(signed, bits, packed_dim=axis))
