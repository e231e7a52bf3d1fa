import itertools
import random
from pathlib import Path

import pytest

from vllm_mixedq import RecipeError
from vllm_mixedq.schemes import fallback, kernel_support
from vllm_mixedq.schemes.names import COMMON_INPUTS, COMMON_WEIGHTS, name_of, parse_input, parse_weight
from vllm_mixedq.schemes.targets import CPU, OTHER, gpu, parse_target

EVERY_TARGET = [CPU, OTHER, *map(gpu, range(75, 122))]
PAIRS = [(parse_weight(w), parse_input(i)) for w, i in itertools.product(COMMON_WEIGHTS[1:], COMMON_INPUTS)]


def resolved(weight, input, target):
    weight, target = parse_weight(weight), parse_target(target)
    chosen, reasons = fallback.choose_input(weight, fallback.built_in_chain(weight, parse_input(input), target), target)
    return name_of(chosen), list(map(str, reasons))


@pytest.mark.parametrize(
    ("weight", "input", "expected"),
    [
        ("fp8_block", "fp8_g128", {"sm75 sm80 sm86 cpu": "none", "sm89 sm90 sm100 sm120 sm121": "fp8_g128"}),
        ("int4_g128", "fp8_token", {"sm75 sm80": "int8_token", "sm89 sm103": "fp8_token", "cpu": "none"}),
        ("int4_g128", "int8_token", {"sm75 sm100 sm110 sm120 cpu": "int8_token", "sm103 sm109": "fp8_token"}),
        ("int8_channel", "int8_token", {"sm90": "int8_token", "sm103": "none"}),
        ("int4_g128", "int4_token", {"sm75 sm89": "int4_token", "sm90 sm120": "int8_token", "sm103": "fp8_token"}),
        ("mxfp8", "mxfp8", {"sm100 sm120": "mxfp8", "sm89 sm90": "fp8_token", "sm80": "none"}),
        ("fp8_channel", "fp8_e5m2_token", {"sm90 sm100": "fp8_token", "sm80": "none"}),
        ("mxfp8", "fp6_e2m3_g32_ue8m0", {"sm100": "fp8_token"}),
        ("nvfp4", "nvfp4", {"sm100 sm121": "nvfp4", "sm90": "fp8_token", "sm80": "int8_token"}),
        ("fp8_channel", "int8_token", {"sm90": "fp8_token", "sm80": "none"}),
    ],
)
def test_the_built_in_chains(weight, input, expected):
    for targets, chosen in expected.items():
        assert {resolved(weight, input, target)[0] for target in targets.split()} == {chosen}


def test_each_step_has_its_reason():
    assert resolved("fp8_block", "fp8_g128", "sm80")[1] == ["fp8_g128: SM80 has no FP8 tensor cores"]
    assert resolved("int8_channel", "int8_token", "sm103")[1] == [
        "int8_token: SM103 runs INT8 slowly",
        "fp8_token: no kernel pairs it with int8_channel weights",
    ]


def test_a_written_chain_can_run_out():
    with pytest.raises(RecipeError, match="End the chain with `none`"):
        fallback.choose_input(parse_weight("fp8_block"), [parse_input("fp8_token")], gpu(80))


def test_weights_follow_only_a_written_chain():
    chain = [parse_weight("nvfp4"), parse_weight("int4_g128")]
    assert fallback.choose_weight(chain, gpu(100)) == (chain[0], [])
    step = fallback.Fallback(fallback.FallbackKind.WEIGHT, "nvfp4", "SM90 has no FP4 tensor cores")
    assert fallback.choose_weight(chain, gpu(90)) == (chain[1], [step])
    assert fallback.choose_weight(chain[:1], gpu(75)) == (chain[0], [])


def test_no_order_of_candidates_picks_a_kernel_that_cannot_run():
    shuffle = random.Random(0).shuffle
    for target, (weight, asked) in itertools.product(EVERY_TARGET, PAIRS):
        input, _ = fallback.choose_input(weight, fallback.built_in_chain(weight, asked, target), target)
        candidates, machine = list(kernel_support.KERNELS), kernel_support.Machine(target, target)
        shuffle(candidates)
        kernel, _ = kernel_support.choose_kernel(kernel_support.GemmSpec(weight, input), machine, candidates=candidates)
        assert kernel_support.why_not(kernel, kernel_support.GemmSpec(weight, input), machine) is None
        assert kernel != "cpu" or target == CPU
        assert kernel == "reference" or target != OTHER
        assert target.sm >= 89 or input is None or input.element.is_integer


def test_the_table_in_the_docs_is_what_the_resolver_does():
    text = (Path(__file__).parents[2] / "docs/schemes.md").read_text()
    lines = text[text.index("| Weight | Activations asked for |") :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    assert {row[0] for row in rows} >= set(COMMON_WEIGHTS[1:])
    for weight, input, *cells in rows:
        for targets, cell in zip(header[2:], cells, strict=True):
            for target in targets.split(", "):
                assert resolved(weight, input, target)[0] == (input if cell == "yes" else cell), (weight, input, target)
