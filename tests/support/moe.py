"""Tiny mixture-of-experts checkpoints, and a look at the experts that an engine holds."""

import torch

from tests.support.models import load_reference


def _held_experts(model):
    held = {}
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        method = getattr(method, "old_quant_method", method)
        if getattr(method, "projections", None) and hasattr(module, "local_num_experts") and module is method.layer:
            for half, leaf in enumerate(("gate_up_proj", "down_proj")):
                experts = [method.dequantize_expert(half, number) for number in range(module.local_num_experts)]
                held[f"{module.layer_name}.{leaf}"] = torch.stack(experts)
    return held


def held_experts(llm):
    """For each rank, the float32 `[E, N, K]` weights of its quantized layers of experts, by vLLM's names."""
    return llm.apply_model(_held_experts)


def reference_with_experts(folder, experts, dense=()):
    """The 16-bit checkpoint in Transformers, with the weights that an engine holds."""
    model = load_reference(folder)
    stacks = {_place(name): parameter for name, parameter in model.named_parameters() if parameter.ndim == 3}
    for name, values in experts.items():
        stack = stacks[_place(name)]
        is_transposed = model.config.model_type == "gpt_oss"
        stack.data = values.transpose(1, 2).contiguous() if is_transposed else values
    for name, values in dict(dense).items():
        model.get_submodule(name).weight.data = values
    return model


def _place(name):
    words = name.split(".")
    return next(word for word in words if word.isdigit()), words[-1]


def experts_of(folder):
    """A 16-bit checkpoint's float32 stacks, by layer number and projection."""
    return {_place(name): stack.data for name, stack in load_reference(folder).named_parameters() if stack.ndim == 3}
