"""When a bound multiplication is used again."""

import pytest
import torch

from vllm_mixedq.kernels import bound_calls
from vllm_mixedq.kernels.bound_calls import BoundCalls

X = torch.zeros(4, 16)


def test_tensors_of_one_layout_share_a_call_and_bring_their_own_addresses():
    calls, other = BoundCalls(), X.clone()
    first, _ = calls.find("layer", (X, None), object)
    assert calls.find("layer", (other, None), object) == (first, [other.data_ptr(), 0])
    assert calls.find("another layer", (other, None), object)[0] is not first


@pytest.mark.parametrize(
    "tensors",
    [
        (X[:3], None),
        (torch.zeros(4, 32)[:, :16], None),
        (X.int(), None),
        (X.to("meta"), None),
        (torch.zeros(65)[1:].view(4, 16), None),
        (X, X),
    ],
    ids=["shape", "stride", "dtype", "device", "alignment", "presence"],
)
def test_any_other_layout_is_bound_anew(tensors):
    calls = BoundCalls()
    assert calls.find("layer", (X, None), object)[0] is not calls.find("layer", tensors, object)[0]


def test_the_oldest_call_makes_room(monkeypatch):
    monkeypatch.setattr(bound_calls, "_MAX_CALLS", 2)
    calls = BoundCalls()
    oldest, _, newest = (calls.find(number, (X,), object)[0] for number in range(3))
    assert calls.find(2, (X,), object)[0] is newest
    assert calls.find(0, (X,), object)[0] is not oldest
