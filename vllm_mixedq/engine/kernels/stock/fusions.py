"""The compiler pass that vLLM turns on by the quantization method's name."""

import functools

from vllm.config import ModelConfig

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.schemes import schema


def keep_nvfp4_fusion(model_config: ModelConfig, checkpoint: Checkpoint) -> None:
    """Have vLLM fuse SiLU with NVFP4 quantization, as it does for its own methods unless told not to."""
    storages = checkpoint.reader.storages() if checkpoint.reader else ()
    if any(storage.weight == schema.NVFP4 for storage in storages):
        # The config is pickled to the workers, which a lambda would not survive.
        vars(model_config)["is_nvfp4_quantized"] = functools.partial(bool, True)
