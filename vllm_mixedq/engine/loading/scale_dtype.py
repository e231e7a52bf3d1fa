"""The dtype that a shard's scales will have, known before they are read."""

import torch

from vllm_mixedq.checkpoints.storage import Packing
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.elements import Scale


def stored_scale_dtype(plan: ShardPlan) -> torch.dtype | None:
    """Return the dtype of a shard's stored scales, or None if it is the one that our quantizer gives."""
    if plan.storage is None or not plan.is_as_stored or plan.storage.weight.scale is not Scale.HALF:
        return None
    # With no headers at hand, go by what the formats' own tools write.
    usual = "F16" if plan.storage.packing in (Packing.GPTQ, Packing.AWQ) else "BF16"
    return {"BF16": None, "F16": torch.float16}.get(plan.storage.scale_dtype or usual, torch.float32)
