"""What the tests under `pretend_gpu` share. Import it only after `pretend`."""

import contextlib
import os
from unittest import mock

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry

from tests.support.pretend_gpu import triton_launches
from vllm_mixedq.engine.compat.single_rank import single_rank
from vllm_mixedq.kernels.autotune import case
from vllm_mixedq.kernels.autotune.timing import Stopwatch, Timing

DTYPE = torch.bfloat16 if int(os.environ["PRETEND_SM"]) >= 80 else torch.float16
CUDA = torch.device("cuda", 0)


@contextlib.contextmanager
def pretend_autotune():
    with (
        single_rank(),
        triton_launches(),
        # vLLM would start a process to look at each model class.
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        # Every candidate is tried, however busy the machine.
        mock.patch("vllm_mixedq.engine.kernels.selector.AUTOTUNE_SECONDS", 600),
        mock.patch("vllm_mixedq.kernels.autotune.schedule.is_slow_to_compile", return_value=False),
        mock.patch.object(Stopwatch, "time", return_value=Timing(1.0, 0.0)),
        mock.patch.object(case, "_GPU_BATCH_SIZES", (1, 64)),
        # The emulator runs our CUDA kernel's Python; a fake tensor has no address to give it.
        mock.patch.dict(os.environ, VLLM_DISABLED_KERNELS="cuda", VLLM_DISABLE_SHARED_EXPERTS_STREAM="1"),
    ):
        yield


def config_for(model, recipe, **arguments):
    arguments |= {"hf_overrides": {"mixedq": recipe}, "skip_tokenizer_init": True, "dtype": DTYPE}
    return EngineArgs(model=str(model), quantization="mixedq", **arguments).create_engine_config()
