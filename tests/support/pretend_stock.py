"""Stock vLLM's own choice of kernels, read off a small model under `pretend_gpu`. Import it only after `pretend`."""

import contextlib

from transformers import AutoConfig
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.support.pretend_engine import DTYPE
from tests.support.pretend_experts import COMMON, QWEN
from tests.support.pretend_gpu import fake_cuda_tensors
from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import ExportedModule, quantization_config
from vllm_mixedq.schemes.names import parse_input, parse_weight

_MODELS = {
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN),
    "qwen3": ("Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 128}),
    "gpt_oss": ("GptOssForCausalLM", {"num_key_value_heads": 2, "head_dim": 64, "num_local_experts": 4}),
}


def compressed_tensors(weight, input="none"):
    """Return the `quantization_config` that an export of these schemes has."""
    entries = [
        ExportedModule("Linear", parse_weight(weight), parse_input(input), 512),
        ExportedModule("lm_head", None, None, 512),
    ]
    config = quantization_config(entries, None)
    return config | {"ignore": [*config["ignore"], r"re:.*\.gate$"]}


def write_config(folder, quantization, kind="qwen3_moe", **shape):
    architecture, its_shape = _MODELS[kind]
    config = AutoConfig.for_model(kind, architectures=[architecture], **COMMON | its_shape | shape)
    if quantization is not None:
        config.quantization_config = quantization
    config.save_pretrained(folder)
    return folder


def stock_config(folder, **arguments):
    return EngineArgs(model=str(folder), skip_tokenizer_init=True, dtype=DTYPE, **arguments).create_engine_config()


@contextlib.contextmanager
def built(config):
    """Yield the model before any weight loads. Stock vLLM has chosen its kernels by then."""
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(DTYPE), fake_cuda_tensors():
        yield initialize_model(config)


def linear_kernel_of(layer):
    """Return the kernel object of a linear layer that one of stock vLLM's methods runs."""
    holders = (layer.quant_method, getattr(layer, "scheme", layer.quant_method))
    found = (value for holder in holders for value in vars(holder).values() if isinstance(value, LinearKernel))
    return next(found, None)


def kernel_class_of(layer):
    """Return the class of the kernel that one of stock vLLM's methods has picked for a layer, of experts or linear."""
    return getattr(layer.quant_method, "experts_cls", None) or type(linear_kernel_of(layer))
