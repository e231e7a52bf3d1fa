"""The ops for experts and embeddings, the activations between them, and experts in autotuning."""

from dataclasses import dataclass

import pytest
import torch

from vllm_mixedq import quantize_linear
from vllm_mixedq.kernels import ops
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.kernels.layers import embedding, experts
from vllm_mixedq.numerics.stacks import map_tensors
from vllm_mixedq.schemes.schema import FP8_BLOCK, FP8_G128
from vllm_mixedq.schemes.targets import gpu

CPU = torch.device("cpu")


def grouped_case(rows, cols, is_down):
    return GroupedCase(
        GemmCase(
            weight=FP8_BLOCK,
            input=FP8_G128,
            target=gpu(90),
            dtype=torch.bfloat16,
            rows=rows,
            cols=cols,
            block=(128, 128),
        ),
        4,
        2,
        is_down,
    )


GATE_UP, DOWN = grouped_case(256, 256, False), grouped_case(256, 128, True)


def op_arguments():
    case = GATE_UP.case
    weight = experts.prepare_stack(ops.kernel_named("cpu"), GATE_UP.sample_weight(CPU))
    spec = ops.OpSpec.for_weight(weight, [ops.KernelRange("cpu")], input=None, target=case.target)
    x, ids = GATE_UP.sample_input(3, CPU), torch.tensor([0, 3, -1, 1, 3, 2], dtype=torch.int32)
    return [
        x.new_zeros(6, 256),
        x,
        ids,
        torch.rand(6),
        weight.codes,
        weight.scales,
        None,
        None,
        None,
        None,
        2,
        str(spec),
    ]


def test_the_ops_pass_opcheck():
    layer = quantize_linear(torch.nn.Linear(64, 40, dtype=torch.bfloat16))
    rows = torch.tensor([39, 0]), layer.weight, layer.weight_scale, None, None, str(layer.spec)
    for op, arguments in ((experts.grouped, op_arguments()), (embedding.look_up, rows)):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda out: out[:, :128], "the output must be"),
        (1, lambda x: x.repeat(2, 1)[:4], "6 pairs cannot share 4 rows"),
        (1, lambda x: x[:, :128], "the input must be"),
        (2, torch.Tensor.long, "the expert ids must be"),
        (3, lambda scales: scales[:5], "the pair scales must be"),
        (5, lambda scales: scales[:3], "the scales must be"),
    ],
)
def test_what_does_not_fit_never_reaches_the_kernel(position, spoil, message):
    arguments = op_arguments()
    arguments[position] = spoil(arguments[position])
    with pytest.raises(ValueError, match=message):
        experts.grouped(*arguments)


@dataclass(frozen=True)
class NeighboursScales(OwnKernel):
    def prepare(self, case, weight):
        def spoil(stack):
            return map_tensors(stack, lambda tensor: tensor.roll(1, 0) if tensor is stack.scales else tensor)

        is_whole = isinstance(case, ExpertsCase)
        return super().prepare(case, weight._replace(down=spoil(weight.down)) if is_whole else spoil(weight))


@pytest.mark.parametrize("case", [GATE_UP, DOWN, ExpertsCase(GATE_UP, DOWN, Activation())], ids=["up", "down", "layer"])
def test_autotuning_catches_a_kernel_that_reads_another_experts_scales(case):
    sound, wrong = (
        Bench(CPU).run(TrialJob(case, kind("cpu"), (1, 9), False)) for kind in (OwnKernel, NeighboursScales)
    )
    assert (sound.verdict, wrong.verdict) == ("passed", "wrong")


def test_activations_are_vllms():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation as theirs

    x = 6 * torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    with set_current_vllm_config(VllmConfig()):
        pairs = [
            (Activation(), theirs.SiluAndMul()),
            (Activation("gelu_tanh"), theirs.GeluAndMul("tanh")),
            (Activation("swigluoai"), theirs.SwigluOAIAndMul()),
            (Activation("swiglustep", 5.0), theirs.SwigluStepAndMul(5.0)),
            (Activation("silu", 5.0), theirs.SiluAndMulWithClamp(5.0)),
            (Activation("situ", gate_cap=4.0, up_cap=9.0), theirs.SituAndMul(4.0, 9.0)),
            (Activation("relu2_no_mul"), theirs.ReLUSquaredActivation()),
        ]
    for ours, layer in pairs:
        torch.testing.assert_close(ours(x.clone()), layer.forward_native(x), msg=ours.name)
