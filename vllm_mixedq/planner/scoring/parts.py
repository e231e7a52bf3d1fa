"""The parts of a unit that can each have their own scheme: Q, K and V, or the experts. It needs no torch."""

from collections.abc import Sequence

from vllm_mixedq.checkpoints.layers import Shard
from vllm_mixedq.planner.model.outline import UnitOutline

# An expert's score is noisy, and says much about which tokens this text happens to have. This share of it is always
# the layer's mean, and half of the rest is too for an expert with this few tokens.
_MEAN_SHARE = 0.3
_FEW_TOKENS = 8


def num_parts(unit: UnitOutline) -> int:
    """Return how many parts a unit is scored in. Each is an equal run of its shards.

    Q, K and V that are one tensor on disk are one part, since an export gives a tensor one scheme.
    """
    if unit.is_draft or unit.is_protected:
        return 1
    layer = unit.layer
    is_qkv = unit.name.endswith(".qkv_proj") and len({layer.names_on_disk(shard) for shard in layer.shards}) == 3
    return unit.num_experts or (3 if is_qkv else 1)


def parts_of(unit: UnitOutline) -> list[Sequence[Shard]]:
    """Return the shards of each part."""
    shards = unit.layer.shards
    each = len(shards) // num_parts(unit)
    return [shards[first : first + each] for first in range(0, len(shards), each)]


def part_rows(unit: UnitOutline) -> list[int]:
    return [sum(shard.rows or 0 for shard in part) for part in parts_of(unit)]


def shrunk(scores: Sequence[float], num_tokens: Sequence[int]) -> list[float]:
    """Return experts' scores moved toward their mean, with the same sum. One that had no token gets the mean."""
    mean = sum(scores) / len(scores)
    trusts = [(1 - _MEAN_SHARE) * count / (count + _FEW_TOKENS) for count in num_tokens]
    trusted = [trust * score for trust, score in zip(trusts, scores, strict=True)]
    if not any(trusted):
        return [mean] * len(scores)
    scale = mean * sum(trusts) / sum(trusted)
    return [(1 - trust) * mean + scale * own for trust, own in zip(trusts, trusted, strict=True)]
