"""Whole models, loaded by vLLM's own loader and run under `pretend_gpu`. Import it only after `pretend`."""

import contextlib
import functools
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding, sparse_attn_indexer
from vllm.model_executor.layers.quantization import dequant_linear
from vllm.model_executor.model_loader import dummy_loader, get_model, get_model_cls
from vllm.model_executor.parameter import BasevLLMParameter
from vllm.model_executor.warmup.jit_warmup_tilelang_helper import VllmTileLangJitKernel
from vllm.v1.worker import workspace

from tests.support.pretend_engine import CUDA, DTYPE
from tests.support.pretend_gpu import fake_cuda_tensors
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.selection import Selection

STOCK = "stock vLLM"
TOKENS = 200
"""Smaller batches go to kernels that vLLM compiles on first use."""


def engine_config(folder, recipe=None, **arguments):
    """With `STOCK` for a recipe, mixedq is not asked for."""
    if recipe is not STOCK:
        arguments |= {"quantization": "mixedq", "hf_overrides": {"mixedq": recipe} if recipe else {}}
    settings = {"skip_tokenizer_init": True, "dtype": DTYPE, "load_format": "dummy", "enforce_eager": True}
    settings |= {"language_model_only": True, "max_model_len": 256, "max_num_batched_tokens": 256}
    return EngineArgs(model=str(folder), **settings | arguments).create_engine_config()


_plain_new_parameter, _make_subclass = torch.nn.Parameter.__new__, torch.Tensor._make_subclass


def _new_parameter(cls, data=None, requires_grad=True):
    """Keep the class of a fake parameter, which torch drops. vLLM's kernels and loaders insist on theirs."""
    parameter = _plain_new_parameter(cls, data, requires_grad)
    if isinstance(parameter, FakeTensor) and cls is not torch.nn.Parameter:
        parameter.__class__ = cls if issubclass(cls, FakeTensor) else _fake_class(cls)
    return parameter


@functools.cache
def _fake_class(cls):
    members = (
        {"__torch_function__": torch._C._disabled_torch_function_impl} if issubclass(cls, BasevLLMParameter) else {}
    )
    members["__init__"] = cls.__init__ if issubclass(cls, BasevLLMParameter) else lambda *_, **__: None
    return type(cls.__name__, (cls, FakeTensor), members)


def _subclass_of_fake(cls, data, *arguments, **options):
    if issubclass(cls, BasevLLMParameter) and isinstance(data, FakeTensor):
        return _new_parameter(cls, data, False)
    return _make_subclass(cls, data, *arguments, **options)


def _view_of_storage(storage, offset, shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


@contextlib.contextmanager
def _stand_ins():
    """For what stock's own code does that fake tensors cannot: read values and storages, and compile kernels."""
    import flashinfer.norm

    with (
        mock.patch.object(torch.nn.Parameter, "__new__", _new_parameter),
        mock.patch.object(torch.Tensor, "_make_subclass", staticmethod(_subclass_of_fake)),
        mock.patch.object(VllmTileLangJitKernel, "launch"),
        mock.patch.multiple(torch, unique=lambda values: values.flatten()[:1], allclose=lambda *_, **__: True),
        mock.patch.object(dequant_linear, "storage_view", _view_of_storage),
        mock.patch.object(dequant_linear, "_in_own_storage", lambda old, new, **_: new),
        mock.patch.object(sparse_attn_indexer, "storage_view", _view_of_storage),
        mock.patch.object(flashinfer.norm, "gemma_rmsnorm", lambda x, *_, **__: torch.empty_like(x)),
        mock.patch.object(flashinfer.norm, "gemma_fused_add_rmsnorm", lambda *_, **__: None),
    ):
        yield


def _defaults(candidates, *_, **__):
    return Selection({case: DispatchTable.only(listed[0]) for case, listed in candidates.items()})


@contextlib.contextmanager
def loaded(config, load_weights=lambda model: None, model_config=None):
    """Yield the model, with each layer on its default kernel. Fake tensors hold nothing, so none needs loading."""
    get_model_cls(model_config or config.model_config)  # some models compute constants as they are imported
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(CUDA)
    with (
        set_current_vllm_config(config),
        fake_cuda_tensors(),
        mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True),
        mock.patch.object(selector, "select", _defaults),
        mock.patch.object(dummy_loader.DummyModelLoader, "load_weights", lambda _, model, *__: load_weights(model)),
        mock.patch.multiple(torch.accelerator, empty_cache=mock.DEFAULT, max_memory_allocated=lambda *_: 0),
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock, is_current_stream_capturing=lambda: False),
        mock.patch.multiple(torch, Stream=mock.Mock, Event=mock.Mock),
        mock.patch("gc.collect"),
        _stand_ins(),
    ):
        yield get_model(vllm_config=config, model_config=model_config)


def logits_of(config, model):
    """Run the model as vLLM does to measure its memory: with no KV cache."""
    tokens = torch.empty(TOKENS, dtype=torch.long)
    positions = torch.empty((3, TOKENS) if config.model_config.uses_mrope else TOKENS, dtype=torch.long)
    with set_forward_context(None, config, num_tokens=TOKENS):
        hidden = model(input_ids=tokens, positions=positions, intermediate_tensors=None, inputs_embeds=None)
        return model.compute_logits(hidden)
