"""A checkpoint's config and headers, from wherever vLLM's own settings say that its files are."""

import os
from typing import Any

from huggingface_hub import constants
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.headers import TensorIndex, TensorInfo
from vllm_mixedq.checkpoints.model_files import Location, reader_for, tensors_at_hand


def read_checkpoint(model: str, config: dict[str, Any], revision: str | None, download_dir: str | None) -> Checkpoint:
    """Return a model's checkpoint, with no weights read. `config` is the model's config, as vLLM has it."""
    mirrored = maybe_download_from_modelscope(model, revision, download_dir, allow_patterns=["*.json"])
    if mirrored is not None and not os.path.isdir(model):
        # ModelScope's folder may hold only some of the weights so far.
        return Checkpoint(reader_for(Location(mirrored), config, TensorIndex(), may_fetch=False))
    location = Location(model, revision, download_dir)
    tensors = tensors_at_hand(location)
    # Where the config has no quantization block, vLLM has just downloaded every JSON file.
    reader = reader_for(location, config, tensors, may_fetch=False)
    if reader is not None and not tensors and not os.path.isdir(model) and not constants.HF_HUB_OFFLINE:
        headers = get_safetensors_params_metadata(model, revision=revision)
        tensors = TensorIndex({name: TensorInfo(one["dtype"], tuple(one["shape"])) for name, one in headers.items()})
    return Checkpoint(reader, tensors)
