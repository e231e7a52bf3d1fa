"""Load checkpoints' real tensors with vLLM's own loader, on a pretend H100 in a process of its own."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from tests.support.pretend_gpu import environment_with_stub_driver, pretend

_CODE_TYPES = (torch.int32, torch.int8, torch.uint8, torch.float8_e4m3fn)
_for_the_life_of_the_process = contextlib.ExitStack()


@contextlib.contextmanager
def pretend_h100():
    """Yield a function with the arguments and the result of `why_not_loaded`. Its calls share one import of vLLM."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        with mock.patch.dict(os.environ, environment_with_stub_driver(Path(folder)), PRETEND_SM="90"):
            pool.submit(_start).result()
        yield lambda *arguments, **options: pool.submit(why_not_loaded, *arguments, **options).result()


def _start():
    pretend(90)
    from tests.support.pretend_engine import pretend_autotune

    _for_the_life_of_the_process.enter_context(pretend_autotune())


def why_not_loaded(folder, *, with_plugin, tp=1, draft=False, **arguments):
    """Return what went wrong as rank 0 of `tp` loaded the checkpoint, or None. With `draft`, it loads the MTP layer.

    A parameter that nothing fills is an error, and so is a quantized weight that is taken for a 16-bit one.
    """
    from tests.support.pretend_models import STOCK, engine_config, loaded

    arguments |= {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}} if draft else {}
    tracking = {} if with_plugin else {"model_loader_extra_config": {"enable_weights_track": True}}
    try:
        config = engine_config(folder, None if with_plugin else STOCK, load_format="auto", **arguments | tracking)
        config.parallel_config.tensor_parallel_size = tp
        model_config = config.speculative_config.draft_model_config if draft else config.model_config
        with (
            _as_first_of(tp, config),
            _reading_real_tensors(),
            contextlib.nullcontext() if with_plugin else _watching_copies(),
            loaded(config, model_config=model_config),
        ):
            return None
    except Exception:  # each of vLLM's models and methods refuses in its own way
        return traceback.format_exc()


@contextlib.contextmanager
def _as_first_of(tp, config):
    from vllm.distributed import parallel_state

    ranks = functools.partial(mock.patch.multiple, world_size=tp)
    experts = parallel_state._EP if config.model_config.is_moe else None
    with ranks(parallel_state._TP), ranks(experts) if experts else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _reading_real_tensors():
    """Give the default loader each tensor's name, shape and type."""
    from safetensors.torch import load_file
    from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
    from vllm.model_executor.layers import linear
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    def tensors(_, source):
        for path in sorted(Path(source.model_or_path).glob("*.safetensors")):
            with unset_fake_temporarily(), torch.device("cpu"):
                real = dict(sorted(load_file(path).items()))  # the order in which vLLM reads them
            yield from ((source.prefix + name, torch.empty(t.shape, dtype=t.dtype)) for name, t in real.items())

    def real_type(value):
        return type(value).__bases__[0] if isinstance(value, FakeTensor) else type(value)

    with (
        mock.patch.object(DefaultModelLoader, "_get_weights_iterator", tensors),
        # The loaders of fused layers test a parameter's exact class.
        mock.patch.object(linear, "type", real_type, create=True),
    ):
        yield


@contextlib.contextmanager
def _watching_copies():
    """Have stock's check for missing tensors count what is written, since some models do not report all they load."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    written, copy, track = set(), torch.Tensor.copy_, DefaultModelLoader.track_weights_loading
    assign = torch.Tensor.__setitem__

    def noting_copy(target, source, *arguments, **options):
        is_codes = isinstance(source, torch.Tensor) and source.ndim > 1 and source.dtype in _CODE_TYPES
        assert not (is_codes and target.dtype == torch.bfloat16), "codes are copied into a 16-bit weight"
        written.add(target.untyped_storage())
        return copy(target, source, *arguments, **options)

    def noting_assignment(target, place, source):
        written.add(target.untyped_storage())
        assign(target, place, source)

    def track_written(loader, model, loaded, **options):
        filled = {name for name, parameter in model.named_parameters() if parameter.untyped_storage() in written}
        track(loader, model, filled | (loaded or set()), **options)

    with (
        mock.patch.multiple(torch.Tensor, copy_=noting_copy, __setitem__=noting_assignment),
        mock.patch.object(DefaultModelLoader, "track_weights_loading", track_written),
    ):
        yield
