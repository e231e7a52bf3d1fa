"""Replays a model's decoding steps from recordings, as vLLM does from CUDA graphs on a GPU.

Streaming the weights evicts the model's Python from the caches, so that it takes a third of a small model's step.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CompilationMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

from vllm_mixedq.host.attention.backend import HostAttention
from vllm_mixedq.host.attention.plan import AttentionPlan
from vllm_mixedq.host.recording import Recording, record
from vllm_mixedq.kernels.cpu.library import built_library

logger = init_logger("vllm.mixedq.host")

# In larger batches the Python is a few percent of a step.
MAX_TOKENS = 16
# Recording and checking cost about as much as this many replays save.
STEPS_BEFORE_RECORDING = 8


def can_replay(config: VllmConfig) -> bool:
    """Return whether the engine's steps can differ only in their tensors' values and in plain attention."""
    layers = config.compilation_config.static_forward_context.values()
    return (
        not config.model_config.enforce_eager
        and config.compilation_config.mode == CompilationMode.NONE
        and config.parallel_config.world_size_across_dp == 1
        and config.lora_config is None
        and config.speculative_config is None
        and all(isinstance(getattr(layer, "impl", None), HostAttention) for layer in layers)
        and built_library() is not None
    )


@dataclass
class _Step:
    """What is known of the steps of one batch size."""

    operands: Hashable
    count: int = 0
    recording: Recording | None = None
    output: Any = None
    is_checked: bool = False


class Replayer:
    """Stands in for a model's `forward`. A recording is used only once it has matched the model, bit for bit."""

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        self.num_replays = 0
        self._model, self._forward = model, partial(type(model).forward, model)
        self._attention_layers = list(config.compilation_config.static_forward_context.values())
        self.reset()

    def reset(self) -> None:
        """Discard the recordings, since the model may be about to change."""
        self._steps: dict[int, _Step] = {}
        self._pool: list[Tensor] = []
        self._memory_in_use: list[torch.UntypedStorage] = []
        self._has_given_up = False

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        operands = None if arguments or self._has_given_up else _operands_of(inputs)
        if operands is None:
            return self._forward(*arguments, **inputs)
        num_tokens = inputs["positions"].shape[-1]
        step = self._steps.get(num_tokens)
        if step is None or step.operands != operands:
            step = self._steps[num_tokens] = _Step(operands)
        if step.recording is None:
            step.count += 1
            return self._record(step, inputs) if step.count > STEPS_BEFORE_RECORDING else self._forward(**inputs)
        if not step.is_checked:
            return self._check(step, step.recording, inputs)
        step.recording.replay()
        self.num_replays += 1
        return step.output.clone()

    def _record(self, step: _Step, inputs: dict[str, Any]) -> Any:
        if any(module._forward_hooks or module._forward_pre_hooks for module in self._model.modules()):
            self._give_up("it has forward hooks")
            return self._forward(**inputs)
        headroom = -(-MAX_TOKENS // inputs["positions"].shape[-1])
        output, recording = record(partial(self._forward, **inputs), self._pool, headroom)
        if recording.native_calls["mixedq_decode"] != len(self._attention_layers):
            self._give_up("its attention runs in PyTorch")
        elif recording.obstacle or type(output) is not Tensor:
            self._give_up(recording.obstacle or "it returns more than its hidden states")
        else:
            # Native calls hold bare addresses.
            caches = (layer.kv_cache for layer in self._attention_layers)
            tensors = itertools.chain(self._model.parameters(), self._model.buffers(), caches)
            self._memory_in_use = list({*self._memory_in_use, *(tensor.untyped_storage() for tensor in tensors)})
            step.recording, step.output = recording, output
            return output.clone()
        return output

    def _check(self, step: _Step, recording: Recording, inputs: dict[str, Any]) -> Tensor:
        """Run a later step than the recorded one both ways. The model goes last, so the KV cache gets its values."""
        recording.poison()
        recording.replay()
        expected = self._forward(**inputs)
        step.is_checked = torch.equal(step.output, expected)
        if not step.is_checked:
            self._give_up("a replay differed from it")
        return expected

    def _give_up(self, reason: str) -> None:
        logger.info("The model's Python runs at every decoding step, which is slower, because %s.", reason)
        self.reset()
        self._has_given_up = True


def _operands_of(inputs: dict[str, Any]) -> Hashable | None:
    """Return all that a recording of this step would take as fixed, or None if it is not a small decoding step."""
    plans = get_forward_context().attn_metadata
    if not isinstance(plans, dict) or not plans:
        return None
    facts: list[Hashable] = [torch.get_num_threads()]
    for plan in {id(plan): plan for plan in plans.values()}.values():
        if not isinstance(plan, AttentionPlan) or plan.num_prefills or plan.num_decodes > MAX_TOKENS:
            return None
        facts += plan.num_decodes, plan.addresses
    for name, value in inputs.items():
        if type(value) is Tensor:
            facts += name, value.data_ptr(), value.shape, value.stride()
        elif value is not None:
            return None
    return tuple(facts)
