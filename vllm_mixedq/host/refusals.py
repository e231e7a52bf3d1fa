"""What the host platform does not implement, refused by name before it can reach a worker."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError

from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.schemes.kv_cache import CACHE_TYPES, known_type

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams

USE_A_GPU = "Run this model on a GPU"

DELTA_NET_MODELS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")

# The sampler's tables have these widths, and a longer list raises inside the worker, which ends the engine.
MAX_LISTED_TOKENS = 1024
# The table holds 128; the model's own end tokens join the list after the check.
MAX_STOP_TOKENS = 112
# The runner adds the prompt's length to these, and keeps the sum as an int32.
MAX_COUNT = 2**30
# The sampler keeps it as a float32, and multiplies or divides logits by it.
MAX_PENALTY = 1e30


class UnsupportedRequestError(VLLMValidationError, UnsupportedError):
    """Fails one request. vLLM's server answers its own validation errors with status 400."""


def unsupported(feature: str, fix: str = USE_A_GPU) -> UnsupportedError:
    return UnsupportedError(_message(feature, fix))


def check_config(config: VllmConfig) -> None:
    messages = [_message(feature, fix) for asked, feature, fix in _features(config) if asked]
    if messages:
        raise UnsupportedError(" ".join(messages))


def check_request(inputs: dict[str, Any], params: SamplingParams | PoolingParams) -> None:
    from vllm.sampling_params import SamplingParams

    if inputs["type"] == "multimodal" and any(inputs["mm_placeholders"].values()):
        raise UnsupportedRequestError(_message("image, audio or video input", "Send text only"))
    if not isinstance(params, SamplingParams):
        return
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise UnsupportedRequestError(_message("a seed wider than 64 signed bits", "Pass a smaller one"))
    if not 1 / MAX_PENALTY <= params.repetition_penalty <= MAX_PENALTY:
        bounds = f"{1 / MAX_PENALTY:g} to {MAX_PENALTY:g}"
        raise UnsupportedRequestError(_message(f"a repetition_penalty outside {bounds}", "Pass one nearer to 1"))
    if any(isinstance(count, float) for count in (params.logprobs, params.prompt_logprobs)):
        raise UnsupportedRequestError(_message("a fractional number of logprobs", "Pass an integer"))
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
    """Yield each missing feature as (whether the config asks for it, its name, the fix)."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    offload, lora = config.offload_config, config.lora_config
    dtype = str(model.dtype).removeprefix("torch.")

    yield model.is_encoder_decoder, "encoder-decoder models", USE_A_GPU
    is_recurrent = model.is_hybrid or model.is_attention_free
    yield (
        is_recurrent and model.hf_text_config.model_type not in DELTA_NET_MODELS,
        "Mamba layers, or linear attention other than Qwen's",
        USE_A_GPU,
    )
    yield model.rswa_window is not None, "sliding windows that keep the prompt in view", USE_A_GPU

    yield (
        known_type(cache.cache_dtype) not in CACHE_TYPES or cache.cache_dtype in {"float16", "bfloat16"} - {dtype},
        f"a KV cache in {cache.cache_dtype}",
        f"Pass --kv-cache-dtype {dtype}, or one of {', '.join(CACHE_TYPES[1:])}",
    )
    options: tuple[tuple[object, str, str], ...] = (
        (lora and config.compilation_config.mode, "LoRA in a compiled model", "--compilation-config"),
        (lora and lora.fully_sharded_loras and model.is_moe, "fully sharded LoRA on experts", "--fully-sharded-loras"),
        (config.watermark_config, "watermarking", "--watermark-config"),
        (config.attention_config.backend, "a choice of attention backend", "--attention-backend"),
        (cache.kv_sharing_fast_prefill, "fast prefill over shared KV", "--kv-sharing-fast-prefill"),
        (config.kv_transfer_config, "KV-cache transfer", "--kv-transfer-config and --kv-offloading-size"),
        (config.ec_transfer_config, "encoder-cache transfer", "--ec-transfer-config"),
        (offload.uva.cpu_offload_gb, "weight offloading", "--cpu-offload-gb"),
        (offload.prefetch.offload_group_size, "weight prefetching", "--offload-group-size"),
        (parallel.data_parallel_backend == "ray", "data parallelism placed by Ray", "--data-parallel-backend"),
        (parallel.enable_elastic_ep, "elastic expert parallelism", "--enable-elastic-ep"),
        (
            parallel.all2all_backend != "allgather_reducescatter",
            f"the {parallel.all2all_backend} exchange between experts",
            "--all2all-backend",
        ),
    )
    for asked, feature, flag in options:
        yield asked, feature, f"Drop {flag}"
    if config.speculative_config is not None:
        for asked, variant in _speculation_variants(config):
            yield asked, f"speculative decoding {variant}", "Drop that, or --speculative-config"


def _speculation_variants(config: VllmConfig) -> Iterator[tuple[object, str]]:
    model, parallel, draft = config.model_config, config.parallel_config, config.speculative_config
    assert draft is not None
    yield draft.method not in ("eagle", "mtp"), f"by {draft.method}, only by eagle or mtp"
    yield draft.method == "mtp" and draft.use_multi_module_mtp(), "with several MTP modules"
    yield draft.rejection_sample_method != "standard", f"with {draft.rejection_sample_method} rejection"
    yield draft.draft_sample_method != "greedy", f"with {draft.draft_sample_method} drafts"
    for option in ("parallel_drafting", "enable_adaptive_verification", "num_speculative_tokens_per_batch_size"):
        yield getattr(draft, option), f"with {option}"
    yield draft.draft_tensor_parallel_size not in (None, parallel.tensor_parallel_size), "with a TP size of its own"
    yield parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1, "under pipeline or data parallelism"
    yield model.is_hybrid or model.is_multimodal_model, "of a hybrid or multimodal model"
    yield config.compilation_config.mode, "of a compiled model"
    yield config.lora_config, "with LoRA"
    yield model.return_sampling_mask, "with --return-sampling-mask"
