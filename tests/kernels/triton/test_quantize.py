"""Input quantization against its definition in `numerics.inputs`."""

import pytest
import torch

from tests.kernels.triton.cases import DEVICE, gaussian, target_for
from vllm_mixedq.kernels.triton.launch.kernel import plan_input_quantization, run
from vllm_mixedq.numerics.inputs import quantize_input
from vllm_mixedq.schemes.names import parse_input

INPUTS = (
    *("fp8_static", "fp8_token", "fp8_token_ue8m0", "fp8_g128", "fp8_g1024", "mxfp8", "mxfp4", "nvfp4"),
    *("int8_static", "int8_token", "int8_g64", "int4_token"),
)


def _assert_equals_definition(x, name, stored_scale=None):
    scheme = parse_input(name)
    if not scheme.element.is_integer and target_for(90).sm < 89:
        pytest.skip("the card has no FP8 type")
    codes, scales, launch = plan_input_quantization(x, scheme, stored_scale)
    run(launch, DEVICE)
    # The definition is taken on the CPU: on a GPU, PyTorch divides by a constant by multiplying.
    values, expected_scales = quantize_input(x.cpu(), scheme, None if stored_scale is None else stored_scale.cpu())
    assert torch.equal(scales.T.cpu(), expected_scales[..., 0])
    differing = codes.float().cpu() != values.flatten(1)[:, : x.shape[1]]
    # SM89 goes to FP8 by way of float16, which can round a near tie the other way.
    assert differing.float().mean() <= (0.01 if target_for(90).sm == 89 else 0)
    return codes.float()


@pytest.mark.parametrize(("cols", "dtype"), [(1, torch.float32), (333, torch.float16), (9000, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("name", INPUTS)
def test_one_launch_equals_the_definition(name, cols, dtype):
    x = gaussian(3, cols + 8).to(dtype)[:, :cols]
    x[0], x[1, :128] = 0, 0
    _assert_equals_definition(x, name, torch.tensor([0.01], device=DEVICE) if "static" in name else None)


def test_nvfp4_takes_a_stored_global_scale():
    x = gaussian(3, 96).bfloat16()
    x[0, :16] *= 1e-6
    x[1, :16] *= 1e3
    _assert_equals_definition(x, "nvfp4", torch.tensor([0.003], device=DEVICE))


@pytest.mark.parametrize(("name", "bounds"), [("fp8_static", [448, -448]), ("int8_static", [127, -128])])
def test_a_static_scale_saturates(name, bounds):
    x = torch.tensor([[1e4, -1e4]], device=DEVICE).bfloat16()
    assert _assert_equals_definition(x, name, torch.ones(1, device=DEVICE)).tolist() == [bounds]
