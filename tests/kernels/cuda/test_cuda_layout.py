"""Lane order keeps every value, and the lookup reads rows out of it."""

import pytest
import torch

from tests.kernels.cuda.emulation import cards
from tests.kernels.cuda.packed import SCHEMES, random_weight
from vllm_mixedq.kernels.cuda import layout
from vllm_mixedq.numerics import weights
from vllm_mixedq.numerics.stacks import map_tensors, stack, tensors_of
from vllm_mixedq.numerics.weights import decoded_rows


def assert_same(actual, expected):
    torch.testing.assert_close(tensors_of(actual), tensors_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize("name", SCHEMES)
def test_repacking_keeps_every_value(name, monkeypatch):
    monkeypatch.setattr(weights, "_SLAB_VALUES", 1)
    for n, k in [(1, 1), (70, 300), (64, 256)]:
        weight = random_weight(name, n, k)
        repacked = layout.to_lane_order(weight)
        assert_same(layout.from_lane_order(repacked), weight)
        shapes = [None if each is None else each.shape for each in (repacked.codes, repacked.scales, repacked.zeros)]
        assert tuple(shapes) == layout.shapes_of(weight)
        on_meta = layout.to_lane_order(map_tensors(weight, lambda tensor: tensor.to("meta")))
        assert [each.shape for each in tensors_of(on_meta).values()] == [
            each.shape for each in tensors_of(repacked).values()
        ]


@pytest.mark.parametrize("name", SCHEMES)
def test_whole_tiles_are_repacked_in_place_and_take_no_more_bytes(name, monkeypatch):
    monkeypatch.setattr(weights, "_SLAB_VALUES", 1)
    weight = random_weight(name, 96, 512)
    copied, in_place = layout.to_lane_order(weight), layout.to_lane_order(weight, in_place=True)
    assert_same(in_place, copied)
    assert in_place.codes.data_ptr() == weight.codes.data_ptr()
    assert all(tensor.nbytes == getattr(weight, field).nbytes for field, tensor in tensors_of(in_place).items())


@pytest.mark.parametrize("name", ["int3_g64_zp", "int5_channel_zp", "int4_tensor", "nvfp4"])
@pytest.mark.parametrize("rows", [64, 37])
def test_a_stack_is_repacked_as_each_of_its_experts(name, rows):
    experts = [random_weight(name, rows, 200, seed=seed) for seed in range(3)]
    assert_same(layout.to_lane_order(stack(experts)), stack([layout.to_lane_order(each) for each in experts]))


@cards(75, 90)
def test_a_lookup_is_exact(card):
    for name in (*SCHEMES, "fp8_block", "fp8_channel"):
        weight = random_weight(name, 135, 720 if name.startswith("fp8") else 715)
        ids = torch.tensor([134, 0, 7, 7, 33, 128, 64, 31, 32, 95, 1], dtype=torch.int32)
        held = card.kernel.prepare(map_tensors(weight, lambda tensor: tensor.to(card.device)))
        assert torch.equal(card.kernel.look_up(held, ids.to(card.device)).cpu(), decoded_rows(weight, ids.long())), name


@cards(90)
def test_a_lookup_of_nothing_or_of_a_missing_row(card):
    weight = random_weight("int5_g64_zp", 20, 128)
    held = card.kernel.prepare(map_tensors(weight, lambda tensor: tensor.to(card.device)))
    ids = torch.tensor([-1, 3, 20, 1 << 40], device=card.device)
    assert card.kernel.look_up(held, ids[:0]).shape == (0, 128)
    assert card.kernel.look_up(held, ids).isnan().all(1).tolist() == [True, False, True, True]
    with pytest.raises(ValueError, match="the codes must be"):
        card.kernel.look_up(map_tensors(weight, lambda tensor: tensor.to(card.device)), ids)
