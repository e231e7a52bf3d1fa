"""A process group of one, since vLLM's layers and parameters ask for their rank even where there is no engine."""

import contextlib
import tempfile
from collections.abc import Iterator

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config


@contextlib.contextmanager
def single_rank(config: VllmConfig | None = None) -> Iterator[None]:
    """Set up a world of one, unless there is a world already."""
    if distributed.model_parallel_is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with set_current_vllm_config(config or VllmConfig()):
                distributed.init_distributed_environment(
                    world_size=1, rank=0, distributed_init_method=f"file://{folder}/store", local_rank=0, backend="gloo"
                )
                distributed.initialize_model_parallel(tensor_model_parallel_size=1, pipeline_model_parallel_size=1)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
