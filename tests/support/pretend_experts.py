"""Tiny models with experts, loaded and run under `pretend_gpu`. Import it only after `pretend`."""

import contextlib
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from tests.support.pretend_engine import CUDA, DTYPE
from tests.support.pretend_gpu import (
    OpRecorder,
    eager_with_no_sync,
    fake_cuda_tensors,
    triton_launches,
)
from vllm_mixedq.engine.kernels import selector
from vllm_mixedq.engine.methods.moe import MixedqMoEMethod
from vllm_mixedq.kernels.activations import Activation
from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase, GroupedCase
from vllm_mixedq.kernels.autotune.selection import Selection
from vllm_mixedq.schemes.targets import gpu

HIDDEN, TOKENS = 512, 5
COMMON = {"hidden_size": HIDDEN, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 256}
COMMON |= {"num_attention_heads": 4, "max_position_embeddings": 256, "moe_intermediate_size": 256}
COMMON |= {"num_experts_per_tok": 2}
QWEN = {"num_key_value_heads": 2, "head_dim": 128, "num_experts": 4, "norm_topk_prob": True}
MODELS = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN),
    # At this width, vLLM gives the first projection a kernel of its own if it takes the weight for a 16-bit one.
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {"hidden_size": 7168, "num_key_value_heads": 4, "n_routed_experts": 8, "first_k_dense_replace": 0}
        | {"n_group": 2, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        QWEN
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 256},
    ),
}


def write_configs(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in MODELS}
    for kind, (architecture, shape) in MODELS.items():
        AutoConfig.for_model(kind, architectures=[architecture], **COMMON | shape).save_pretrained(folders[kind])
    return folders


@contextlib.contextmanager
def loaded(config, winner=None):
    """Yield the model with dummy weights, and each case's candidates. Triton runs all but what `winner` takes."""
    listed = {}

    def choose(candidates, *_):
        listed.update(candidates)
        takers = {case: winner if winner in its else OwnKernel("triton") for case, its in candidates.items()}
        return Selection({case: DispatchTable.only(taker) for case, taker in takers.items()})

    config.quant_config.build = None
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(CUDA)
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), fake_cuda_tensors():
        model = initialize_model(config)
        config.quant_config.build.is_dummy = True
        with mock.patch.object(selector, "select", choose):
            process_weights_after_loading(model, config.model_config, CUDA)
        yield model.model, listed


def run_experts(config, block, tokens=TOKENS):
    """Run a MoE block, and return the custom ops and the Triton kernels that it launches.

    On fake tensors vLLM's op for a MoE layer only gives a shape, so its body is called directly.
    """
    runner, x = block.experts, torch.empty(tokens, config.model_config.get_hidden_size())
    body = moe_runner._moe_forward if runner.shared_experts is None else moe_runner._moe_forward_shared
    with (
        mock.patch.object(runner, "_forward_entry", body),
        set_forward_context(None, config),
        triton_launches() as kernels,
        eager_with_no_sync(),
        OpRecorder() as recorder,
    ):
        out = block(x)
    assert (out.shape, out.dtype, out.device) == (x.shape, DTYPE, CUDA)
    return recorder.ops, kernels


def layer_candidates(config):
    with loaded(config) as (_, listed):
        ((case, candidates),) = ((case, its) for case, its in listed.items() if isinstance(case, ExpertsCase))
    return case, candidates


def made_up_experts(weight, input=None, **facts):
    """Return the case of four experts, with `facts` as the other fields of each half's `GemmCase`."""
    target = gpu(int(os.environ["PRETEND_SM"]))

    def half(rows, cols, is_down):
        # Gate and up have their own scales.
        block = weight.block_shape(rows if is_down or facts.get("source") is None else rows // 2, cols)
        return GroupedCase(
            GemmCase(
                weight=weight, input=input, target=target, dtype=DTYPE, rows=rows, cols=cols, block=block, **facts
            ),
            4,
            2,
            is_down,
        )

    return ExpertsCase(half(512, HIDDEN, False), half(HIDDEN, 256, True), Activation())


def check_reload(layer, run):
    """Every tensor of the layer's that its kernel reads must get new values in its old storage."""
    method = layer.quant_method
    before = {id(tensor.untyped_storage()): name for name, tensor in layer.named_parameters() if tensor.numel()}
    method.expect_tensors()
    with mock.patch.object(method, "is_installed", False):
        assert method.assemble()
    with Overwritten() as overwritten:
        method._overwrite()
    assert before and [name for storage, name in before.items() if storage not in overwritten.storages] == []
    if isinstance(method, MixedqMoEMethod):
        described = (getattr(method.moe_quant_config, half) for half in ("_w1", "_w2", "_a1", "_a2"))
        read = [value for one in described for value in vars(one).values() if isinstance(value, torch.Tensor)]
        assert all(id(tensor.untyped_storage()) in overwritten.storages for tensor in read)
    run()


class Overwritten(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op == torch.ops.aten.copy_.default:
            storage = arguments[0].untyped_storage()
            self.storages[id(storage)] = storage
        return op(*arguments, **keywords or {})
