"""Runs an EAGLE or MTP draft, which guesses a token from the one before it and the hidden state that gave that one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context

from vllm_mixedq.host.attention.plan import AttentionPlan


class Drafter:
    def __init__(self, config: VllmConfig, model: Any, layer_names: set[str]) -> None:
        self.model = model
        self._config = config
        self._layer_names = layer_names

    def propose(
        self,
        following_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        plans: dict[str, AttentionPlan],
        requests: np.ndarray,
        last_tokens: np.ndarray,
    ) -> list[list[int]]:
        """Follow the target over a step's tokens, then guess on greedily from `last_tokens`, one for each request."""
        plans = {name: plans[name] for name in self._layer_names}
        outputs, states = self._forward(following_ids, positions, hidden_states, plans)
        if not len(requests):
            return []
        outputs, states, positions = outputs[last_tokens], states[last_tokens], positions[last_tokens]
        room = self._config.model_config.max_model_len - 1 - int(positions.max())
        guesses = [self.model.compute_logits(outputs).argmax(1)]
        for _ in range(min(self._config.num_speculative_tokens - 1, room)):
            positions = positions + 1
            step = {name: plan.decoding(requests, positions.numpy()) for name, plan in plans.items()}
            outputs, states = self._forward(guesses[-1], positions, states, step)
            guesses.append(self.model.compute_logits(outputs).argmax(1))
        return torch.stack(guesses, dim=1).tolist()

    def warm_up(self, hidden_states: Tensor) -> None:
        zeros = torch.zeros(len(hidden_states), dtype=torch.int64)
        self.model.compute_logits(self._forward(zeros, zeros, hidden_states, None)[0])

    def _forward(
        self, token_ids: Tensor, positions: Tensor, hidden_states: Tensor, plans: dict[str, AttentionPlan] | None
    ) -> tuple[Tensor, Tensor]:
        """Return the states that give logits, and those that the next guess starts from."""
        slots = {name: plan.slot_mapping for name, plan in (plans or {}).items()}
        with set_forward_context(plans, self._config, num_tokens=len(token_ids), slot_mapping=slots):
            result = self.model(input_ids=token_ids, positions=positions, hidden_states=hidden_states)
        return result if isinstance(result, tuple) else (result, result)
