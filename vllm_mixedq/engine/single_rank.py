"""vLLM's layers and parameters ask for their tensor-parallel rank, even where there is no engine."""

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
                distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
                distributed.initialize_model_parallel(1, 1)
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
