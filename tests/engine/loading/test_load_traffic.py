"""What loading copies to a rank's GPU, counted with the meta device in its place."""

import pytest

from benchmarks.load_traffic import CLIP, measure

AS_STORED = [(stored, {}) for stored in ("fp8_block", "gptq", "awq", "nvfp4")]
QUANTIZED = [("bf16", {"weight": weight}) for weight in ("fp8_block", "fp8_channel", "fp8_tensor", "nvfp4")]
AGAIN = [("fp8_block", {"weight": weight}) for weight in ("none", "fp8_channel", "nvfp4")]


@pytest.mark.parametrize(("stored", "recipe"), AS_STORED + QUANTIZED + AGAIN, ids=str)
@pytest.mark.parametrize("experts", [0, 1], ids=["dense", "experts"])
def test_a_rank_gets_only_its_share_even_where_it_cuts_a_block(stored, recipe, experts):
    for ranks in (1, 2, 4, 8):
        assert 0.99 < measure(stored, recipe, 256, 768, experts, ranks).over_share <= 1.1, ranks


@pytest.mark.parametrize("weight", ["int4_g32", "mxfp4"])
def test_a_search_for_the_best_clipping_copies_the_weight_once(weight):
    assert 0.99 < measure("bf16", {"weight": weight} | CLIP, 128, 256, 0, 8).over_share <= 1.01


@pytest.mark.parametrize(("stored", "recipe"), [("fp8_block", {}), ("bf16", {"weight": "fp8_block"})], ids=str)
def test_the_host_waits_once_for_each_layer_of_experts(stored, recipe):
    assert measure(stored, recipe, 128, 256, 4, 2).waits == 2
