"""What a rank needs beside its weights and its cache. All of it is assumed: vLLM measures it only as it starts."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from vllm_mixedq.checkpoints.roles import LayerKind, protection_of
from vllm_mixedq.engine.tools.memory.weights import Weights
from vllm_mixedq.engine.tools.report import MemoryPart
from vllm_mixedq.schemes.deployment import Deployment
from vllm_mixedq.schemes.targets import CPU
from vllm_mixedq.utils.sizes import GIB, MIB

_HALF_BYTES, _FLOAT_BYTES = 2, 4
# A layer's input, its residual, its normalized input and its output are live together.
_HIDDEN_COPIES = 4
# The logits in float32, and the sampler's sorted copies of them.
_LOGIT_COPIES = 4
# MLA expands the cached context for prefill in chunks of eight requests, up to this many tokens.
_MAX_MLA_CHUNK_TOKENS = 64 * 1024
_TOWER_BYTES = GIB
# The CUDA context, loaded kernels, and the workspaces of cuBLAS and of attention.
_RUNTIME_BYTES = 768 * MIB
_NCCL_BYTES = GIB
_GRAPH_POOL_BYTES = 128 * MIB
_GRAPH_BYTES_PER_LAYER = MIB // 4
_MAX_GRAPH_TOKENS = 512


class Overhead:
    """Estimates a rank's activations, CUDA graphs and runtime from a model's sizes."""

    def __init__(self, config: VllmConfig, weights: Weights) -> None:
        model = config.model_config
        self._vocabulary, self._num_layers = model.get_vocab_size(), model.get_total_num_hidden_layers()
        self._has_tower = False
        widest = 0
        for part in weights.parts:
            protection = protection_of(*part.shards[0].shard.names, kind=part.plan.layer.kind)
            self._has_tower |= protection is not None and protection.kind is LayerKind.TOWER
            if isinstance(part.module, RoutedExperts):
                moe = part.module.moe_config
                # Each routed copy of a token has gate, up, their product, and an input or an output.
                inner = moe.intermediate_size // (1 if weights.is_expert_parallel else weights.tp)
                widest = max(widest, moe.experts_per_token * (3 * inner + moe.hidden_dim))
            elif isinstance(part.module, LinearBase) and protection is None:
                widest = max(widest, 3 * sum(shard.local_rows or 0 for shard in part.plan.layer.shards) // 2)
        self._bytes_per_token = _HALF_BYTES * (_HIDDEN_COPIES * model.get_hidden_size() + widest)
        latent = [module for module in weights.model.modules() if isinstance(module, MLAAttention)]
        expanded = [one.num_heads // weights.tp * (one.qk_nope_head_dim + one.v_head_dim) for one in latent]
        # Its keys are copied once more, to join their rotary part.
        self._bytes_per_latent_token = 2 * _HALF_BYTES * max(expanded, default=0)
        # MLA keeps kv_b_proj in 16 bits too, for decoding. The buffers are mostly rotary tables.
        self._resident_bytes = _HALF_BYTES * sum(w * one.kv_lora_rank for w, one in zip(expanded, latent, strict=True))
        self._resident_bytes += sum(buffer.nbytes for buffer in weights.model.buffers() if buffer.ndim == 2)

    def parts(self, deployment: Deployment, batched_tokens: int) -> list[MemoryPart]:
        """Return what the deployment leaves unused, and what it needs beside weights and cache."""
        unused = deployment.memory_bytes - int(deployment.memory_bytes * deployment.utilization)
        is_default = deployment.gpu_memory_utilization is None
        name = f"beyond {100 * deployment.utilization:g}% of the memory"
        parts = [MemoryPart(name, unused, is_default, "--gpu-memory-utilization")] if unused else []
        if deployment.overhead_bytes is not None:
            return [MemoryPart("overhead", deployment.overhead_bytes, False, "--overhead"), *parts]
        sizes = {"activations and buffers": self._activation_bytes(deployment, batched_tokens)}
        if deployment.target != CPU:
            # vLLM captures 1, 2, 4 and each multiple of 8 tokens, up to twice the number of requests.
            num_graphs = 3 + min(2 * deployment.users, _MAX_GRAPH_TOKENS) // 8
            sizes["CUDA graphs"] = _GRAPH_POOL_BYTES + num_graphs * self._num_layers * _GRAPH_BYTES_PER_LAYER
            sizes["runtime"] = _RUNTIME_BYTES + (_NCCL_BYTES if deployment.tp > 1 else 0)
        return [*(MemoryPart(name, size, True, "--overhead") for name, size in sizes.items()), *parts]

    def _activation_bytes(self, deployment: Deployment, batched_tokens: int) -> int:
        size = self._resident_bytes + batched_tokens * self._bytes_per_token
        size += deployment.users * self._vocabulary * _FLOAT_BYTES * _LOGIT_COPIES
        if deployment.target == CPU:
            return size + deployment.context * self._bytes_per_latent_token
        size += min(8 * deployment.context, _MAX_MLA_CHUNK_TOKENS) * self._bytes_per_latent_token
        return size + (_TOWER_BYTES if self._has_tower else 0)
