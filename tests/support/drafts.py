"""Tiny targets with EAGLE or MTP drafts. The targets use few tokens, so that a random draft is often right."""

import torch

from tests.support.architectures import write_architecture
from tests.support.mixedq import edited_copy

HIDDEN = 128


def _noise(*shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(1)) * shape[-1] ** -0.5).bfloat16()


def _favour_four_tokens(tensors):
    head = tensors["lm_head.weight"]
    head[2:] *= 0.05
    head[2:4] = -head[:2]


def write_eagle(folder):
    """Return the target's folder, the draft's, and the Llama that the draft's layer was taken from."""

    def as_draft(tensors):
        layer = {name.removeprefix("model."): value for name, value in tensors.items() if ".layers." in name}
        del layer["layers.0.input_layernorm.weight"]
        tensors.clear()
        tensors |= layer | {"fc.weight": _noise(HIDDEN, 2 * HIDDEN)}

    target = edited_copy(write_architecture(folder / "plain", "qwen3"), folder / "target", _favour_four_tokens)
    llama = write_architecture(folder / "llama", "llama", num_hidden_layers=1, seed=1)
    return str(target), str(edited_copy(llama, folder / "draft", as_draft)), llama


def write_mtp(folder):
    """A DeepSeek-V3 whose third layer is its draft."""

    def add_draft(tensors):
        _favour_four_tokens(tensors)
        norm = tensors["model.norm.weight"]
        parts = {"enorm": norm, "hnorm": norm, "shared_head.norm": norm, "eh_proj": _noise(HIDDEN, 2 * HIDDEN)}
        parts |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
        tensors |= {f"model.layers.2.{name}.weight": value.clone() for name, value in parts.items()}

    plain = write_architecture(folder / "plain", "deepseek_v3", num_hidden_layers=3)
    settings = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    return str(edited_copy(plain, folder / "target", add_draft, lambda config: config.update(settings)))


def accepted_share(llm):
    """Needs `disable_log_stats=False`."""
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]
