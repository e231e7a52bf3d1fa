"""The check on a layer of experts tells a wrong scale from another way of rounding the second input."""

from dataclasses import dataclass, replace

import pytest
import torch

from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import Candidate
from vllm_mixedq.kernels.autotune.case import GemmCase, Prepared
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.trial import Bench, TrialJob
from vllm_mixedq.kernels.reference import ReferenceKernel
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import gpu

SCHEMES = [("fp8_block", "fp8_g128"), ("fp8_channel", "fp8_token"), ("int8_channel", "int8_token")]


def layer(weight, input):
    weight, input = parse_weight(weight), parse_input(input)

    def half(rows, cols, is_down):
        case = GemmCase(
            weight=weight,
            input=input,
            target=gpu(100),
            dtype=torch.bfloat16,
            rows=rows,
            cols=cols,
            block=weight.block_shape(rows, cols),
        )
        return GroupedCase(case, 4, 2, is_down)

    return ExpertsCase(half(256, 256, False), half(256, 128, True), Activation())


@dataclass(frozen=True)
class Variant(Candidate):
    """The reference, rounding the second input as `kernel` says, with the scales of `half` multiplied by `gain`."""

    gain: float = 1.0
    half: str = "down"

    def prepare(self, case, weight):
        if self.gain != 1:
            getattr(weight, self.half).scales.mul_(self.gain)
        down, input = case.down, case.down.case.input
        if self.kernel == "powers of two":
            down = replace(down, case=replace(down.case, input=replace(input, scale=Scale.UE8M0)))
        if self.kernel == "not at all":
            down = down.with_16_bit_input()
        return Prepared(replace(case, down=down).prepared(ReferenceKernel(), "", weight, None).multiply, "")


def trial(case, candidate, sizes=(1, 4, 16, 64)):
    return Bench(torch.device("cpu")).run(TrialJob(case, candidate, sizes, is_timed=False))


@pytest.mark.parametrize("schemes", SCHEMES, ids=str)
@pytest.mark.parametrize("rounding", ["alike", "powers of two", "not at all"])
def test_a_sound_kernel_passes_and_fails_with_its_scales_3_percent_off(schemes, rounding):
    case = layer(*schemes)
    assert trial(case, Variant(rounding)).verdict == "passed"
    for half, gain in ("down", 1.03), ("down", 0.97), ("gate_up", 1.03):
        off = trial(case, Variant(rounding, gain=gain, half=half))
        assert off.verdict == "wrong" and (half == "gate_up" or "times what they should be" in off.detail)


def test_a_kernel_that_keeps_16_bits_is_held_to_the_unquantized_reference():
    case = layer("mxfp4", "mxfp4")
    assert trial(case, Variant("not at all")).verdict == "wrong"
    assert trial(case, Variant("not at all", keeps_16_bit_input=True)).verdict == "passed"
    assert trial(case, Variant("alike", keeps_16_bit_input=True)).verdict == "wrong"
