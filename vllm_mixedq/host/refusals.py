"""What the host platform does not implement, refused by name before it can reach a worker."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError

from vllm_mixedq.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams

USE_A_GPU = "Run this model on a GPU"

# The sampler's tables have these widths, and a longer list raises inside the worker, which ends the engine.
MAX_LISTED_TOKENS = 1024
# The table holds 128; the model's own end tokens join the list after the check.
MAX_STOP_TOKENS = 112
# The runner adds the prompt's length to these, and keeps the sum as an int32.
MAX_COUNT = 2**30


class UnsupportedRequestError(VLLMValidationError, UnsupportedError):
    """Fails one request. vLLM's server answers its own validation errors with status 400."""


def unsupported(feature: str, fix: str = USE_A_GPU) -> UnsupportedError:
    return UnsupportedError(_message(feature, fix))


def check_config(config: VllmConfig) -> None:
    messages = [_message(feature, fix) for asked, feature, fix in _features(config) if asked]
    if messages:
        raise UnsupportedError(" ".join(messages))


def check_request(inputs: dict[str, Any], params: SamplingParams) -> None:
    if inputs["type"] == "multimodal" and any(inputs["mm_placeholders"].values()):
        raise UnsupportedRequestError(_message("image, audio or video input", "Send text only"))
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise UnsupportedRequestError(_message("a seed wider than 64 signed bits", "Pass a smaller one"))
    for name, count in (("max_tokens", params.max_tokens or 0), ("min_tokens", params.min_tokens)):
        if count > MAX_COUNT:
            raise UnsupportedRequestError(_message(f"{name} above {MAX_COUNT}", "Pass a smaller value"))
    lists = (
        ("allowed_token_ids", params.allowed_token_ids, MAX_LISTED_TOKENS),
        ("logit_bias", params.logit_bias, MAX_LISTED_TOKENS),
        ("stop_token_ids", params.stop_token_ids if params.min_tokens else None, MAX_STOP_TOKENS),
    )
    for name, tokens, limit in lists:
        if tokens is not None and len(tokens) > limit:
            raise UnsupportedRequestError(_message(f"{name} of {len(tokens)} tokens", f"Pass at most {limit}"))


def _message(feature: str, fix: str) -> str:
    return f"vllm_mixedq's CPU host does not implement {feature}. {fix}."


def _features(config: VllmConfig) -> Iterator[tuple[object, str, str]]:
    """Each missing feature as (whether the config asks for it, its name, the fix)."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    offload = config.offload_config

    yield model.runner_type != "generate", f"{model.runner_type} models", USE_A_GPU
    yield model.is_encoder_decoder, "encoder-decoder models", USE_A_GPU
    yield model.is_hybrid or model.is_attention_free, "Mamba or linear-attention layers", USE_A_GPU
    yield model.use_mla, "multi-head latent attention (MLA)", USE_A_GPU
    yield model.rswa_window is not None, "sliding windows that keep the prompt in view", USE_A_GPU

    yield (
        cache.cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")),
        f"a KV cache in {cache.cache_dtype}",
        f"Pass --kv-cache-dtype {str(model.dtype).removeprefix('torch.')}",
    )
    options = (
        (config.speculative_config, "speculative decoding", "--speculative-config"),
        (config.lora_config, "LoRA", "--enable-lora"),
        (config.watermark_config, "watermarking", "--watermark-config"),
        (config.attention_config.backend, "a choice of attention backend", "--attention-backend"),
        (cache.kv_sharing_fast_prefill, "fast prefill over shared KV", "--kv-sharing-fast-prefill"),
        (config.kv_transfer_config, "KV-cache transfer", "--kv-transfer-config and --kv-offloading-size"),
        (config.ec_transfer_config, "encoder-cache transfer", "--ec-transfer-config"),
        (offload.uva.cpu_offload_gb, "weight offloading", "--cpu-offload-gb"),
        (offload.prefetch.offload_group_size, "weight prefetching", "--offload-group-size"),
        (parallel.data_parallel_size > 1, "data parallelism", "--data-parallel-size"),
        (parallel.enable_expert_parallel, "expert parallelism", "--enable-expert-parallel"),
        (parallel.use_ray, "Ray workers", "--distributed-executor-backend"),
    )
    for asked, feature, flag in options:
        yield asked, feature, f"Drop {flag}"
