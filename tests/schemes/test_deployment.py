import pytest

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.cards import NAMED_CARDS, find_card
from vllm_mixedq.schemes.deployment import read_deployment, read_target
from vllm_mixedq.schemes.targets import CPU, gpu, parse_target

GIB = 1 << 30


@pytest.mark.parametrize(
    ("card", "spellings"),
    [
        ("RTX 4090", ["rtx4090", "RTX 4090", "4090", " rtx-4090 ", "NVIDIA GeForce RTX 4090", "rtx_4090_24gb"]),
        ("H100 80GB", ["h100", "H100-SXM", "NVIDIA H100 80GB HBM3", "h100 pcie"]),
        ("A100 40GB", ["a100", "a100-40gb", "NVIDIA A100-SXM4-40GB", "A100 40 GB"]),
        ("A100 80GB", ["a100-80gb", "a100-80g", "NVIDIA A100 80GB PCIe"]),
        ("RTX 4060 Ti 16GB", ["4060ti-16gb"]),
        ("A10G", ["a10g"]),
        ("A10", ["a10", "a10-24gb"]),
        ("T4", ["Tesla T4", "t4-16gb"]),
        ("RTX A6000", ["a6000"]),
    ],
)
def test_cards_as_people_type_them(card, spellings):
    assert {read_deployment(gpu=name, context=8).card for name in spellings} == {card}


def test_every_card_is_found_by_its_name_and_by_its_flag():
    for card in NAMED_CARDS:
        assert find_card(card.name) == find_card(card.flag_value) == card
        assert parse_target(card.flag_value) == gpu(card.sm)
    assert load_recipe({"target": "RTX 4090"}).target == parse_target("sm89:24GiB") == gpu(89)


def test_a_target_with_its_memory_and_every_flag():
    flags = {"users": 4, "tp": 2, "expert_parallel": True, "gpu_memory_utilization": 0.8, "overhead": "1.5GiB"}
    deployment = read_deployment(gpu="SM89:24 GiB", max_model_len=4096, **flags)
    assert (deployment.target, deployment.memory_bytes, deployment.overhead_bytes) == (gpu(89), 24 * GIB, 1.5 * GIB)
    assert deployment.flags() == (
        "--gpu sm89:24GiB --context 4096 --users 4 --tp 2 --expert-parallel --gpu-memory-utilization 0.8 "
        "--overhead 1.5GiB"
    )
    on_cpu = read_deployment(gpu="cpu:8GiB", context=16, overhead="0")
    assert (on_cpu.target, on_cpu.users, on_cpu.utilization, on_cpu.overhead_bytes) == (CPU, 1, 1, 0)


def test_a_card_alone_is_only_a_target():
    assert read_deployment(gpu="h100", tp=2) is read_deployment() is read_target(gpu=None, target=None) is None
    assert read_target(gpu="h100", target=None) == read_target(gpu="h200", target="9.0") == gpu(90)
    with pytest.raises(MixedqError, match="--gpu 'h100' is sm90, but --target is 'sm80'"):
        read_target(gpu="h100", target="sm80")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu": "rtx4009"}, r"unknown card 'rtx4009'\. Did you mean .*rtx4090.*\? .*sm89:24GiB"),
        ({"gpu": "a100-60gb"}, "Did you mean a100-40gb or a100-80gb"),
        ({"gpu": "\x1b[2J" + "x" * 10**5}, r"unknown card '\\x1b\[2Jx+\.\.\.'\. Give"),
        ({"gpu": "sm89"}, "memory.*sm89:24GiB"),
        ({"gpu": "sm89:24"}, "Add a unit"),
        ({"gpu": "sm89:lots"}, "cannot read the size 'lots'"),
        ({"gpu": None}, "--context needs --gpu"),
        ({"context": None, "users": 4}, "--users needs --context"),
        ({"context": 0}, "--context is '0'"),
        ({"max_model_len": 9}, "they disagree"),
        ({"users": 0}, "--users is '0'"),
        ({"users": 2.5}, "whole number"),
        ({"gpu_memory_utilization": 92}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "at most 1"),
        ({"overhead": -1}, "--overhead is '-1'"),
    ],
)
def test_a_mistake_names_its_fix(flags, message):
    with pytest.raises(MixedqError, match=message):
        read_deployment(**{"gpu": "h100", "context": 8} | flags)
