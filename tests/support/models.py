"""Tiny random checkpoints, and what Transformers computes for them."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
# Ids 0 to 255 are the bytes, in the tokenizer's own order.
EOS_TOKEN_ID = 256

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": EOS_TOKEN_ID,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": None,
}
_GATED = {
    "intermediate_size": 256,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
# What each model type needs besides _COMMON. Any other type is taken to be shaped like Llama.
_SHAPES = {
    "gpt2": {"max_position_embeddings": 512},
    "bloom": {},
    "gemma2": {**_GATED, "tie_word_embeddings": True, "query_pre_attn_scalar": 32},
    "qwen3_moe": {**_GATED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": {**_GATED, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def write_model(folder, model_type="qwen3", *, seed=0, dtype=torch.bfloat16, **config_overrides):
    """Write a seeded random checkpoint and a byte-level tokenizer to `folder`, and return it as a string.

    vLLM has classes of its own for "qwen3" and "gpt2", and serves "llama" through Transformers.
    """
    settings = _COMMON | _SHAPES.get(model_type, _GATED) | config_overrides
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=torch.float32)
    randomize(model, seed)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return str(Path(folder))


@torch.no_grad()
def randomize(model, seed=0):
    """Give every layer a gain near one. As Transformers initialises them, they hardly affect logprobs."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "bias" in name:
            parameter.copy_(0.1 * noise)
        elif name.endswith("sinks"):
            parameter.copy_(2 + noise)
        elif parameter.ndim == 1:
            # A norm starts at one, or at zero in models that add the one themselves.
            parameter.add_(0.1 * noise)
        else:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)


def write_tokenizer(folder, last_tokens=()):
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocabulary["<eos>"] = EOS_TOKEN_ID
    vocabulary |= {f"<{index}>": index for index in range(len(vocabulary), VOCAB_SIZE - len(last_tokens))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=template)
    wrapped.add_tokens(list(last_tokens), special_tokens=True)
    wrapped.save_pretrained(folder)


def random_token_ids(length, seed=0):
    return torch.randint(EOS_TOKEN_ID, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def load_reference(folder, **config_overrides):
    """The checkpoint as a float32 Transformers model. Only eager attention has every variant."""
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **config_overrides
    )


@torch.no_grad()
def reference_distributions(model, token_ids):
    """`[tokens, vocabulary]` logprobs of the token after each. `model` is a folder or a loaded model."""
    if not isinstance(model, torch.nn.Module):
        model = load_reference(model)
    return model(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)


def reference_logprobs(model, token_ids):
    """The logprob of each token but the first: Transformers' answer to `engines.prompt_logprobs`."""
    distributions = reference_distributions(model, token_ids)[:-1]
    return distributions.gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0]
