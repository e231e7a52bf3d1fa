"""Adds speculative decoding to vLLM's Triton-free CPU model runner.

A guess is accepted if the ordinary sampler draws that very token. The sampler's noise depends on the position
alone, so a request gets the tokens that it would get with no draft.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from vllm_mixedq.host import patches
from vllm_mixedq.host.drafting import Drafter


class SpeculatingRunner(StandaloneCPUModelRunner):
    """The model runner with a draft. A request's tokens in a step are its last sampled one, then the draft's."""

    _proposals: DraftTokenIds | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # The scheduler sends a grammar's mask for every token that could be guessed.
        assert self.structured_outputs_worker is not None
        self.structured_outputs_worker.mask_stride = 1 + self.vllm_config.num_speculative_tokens
        layers = self.compilation_config.static_forward_context
        target_layers = set(layers)
        draft = load_eagle_model(self.model, self.vllm_config)
        attention = {name for name, layer in layers.items() if hasattr(layer, "kv_cache")}
        self.drafter = Drafter(self.vllm_config, draft, attention - target_layers)

    def get_draft_model(self) -> torch.nn.Module:
        return self.drafter.model

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        proposals, self._proposals = self._proposals, None
        return proposals

    def prepare_inputs(self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        self._draft_tokens = [
            scheduler_output.scheduled_spec_decode_tokens.get(request, []) for request in batch.req_ids
        ]
        for guesses, last in zip(self._draft_tokens, batch.logits_indices.tolist(), strict=True):
            tokens = [int(batch.input_ids[last]), *guesses]
            # The scheduler pads with -1, which no sample equals.
            batch.input_ids[last - len(guesses) : last + 1] = torch.tensor(tokens).clamp(min=0)
        return batch

    def prepare_attn(self, input_batch: InputBatch) -> tuple[tuple[Tensor, ...], Tensor]:
        self._tables_and_slots = super().prepare_attn(input_batch)
        return self._tables_and_slots

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> ModelRunnerOutput | None:
        state = self.execute_model_state
        if state is None:
            return None
        batch, hidden_states = state.input_batch, state.hidden_states
        counts = torch.tensor([len(guesses) for guesses in self._draft_tokens], dtype=torch.int32)
        certain = replace(batch, logits_indices=batch.logits_indices - counts, seq_lens=batch.seq_lens - counts)
        self.execute_model_state = state._replace(input_batch=certain)
        output = super().sample_tokens(grammar_output)
        assert output is not None and hidden_states is not None
        self._verify(output, certain, hidden_states)
        # Only a request's first token is masked, so those with a grammar get no guesses.
        excluded = set(grammar_output.structured_output_request_ids if grammar_output else ())
        self._propose(output, certain, hidden_states, excluded)
        return output

    def _verify(self, output: ModelRunnerOutput, batch: InputBatch, hidden_states: Tensor) -> None:
        """Extend each request's one sampled token for as long as it equals the guess."""
        firsts = batch.logits_indices.tolist()
        spans = [
            range(first + 1, first + 1 + len(guesses))
            for first, guesses in zip(firsts, self._draft_tokens, strict=True)
        ]
        guessed = [token for span in spans for token in span]
        if not guessed:
            return
        logits = self.model.compute_logits(hidden_states[guessed])  # type: ignore[operator]
        if self.masked_token_ids is not None:
            logits.index_fill_(-1, self.masked_token_ids, -torch.inf)
        logits_at = dict(zip(guessed, logits.split(1), strict=True))

        assert self.sampler is not None
        logprobs: list[list[LogprobsLists]] = [[] for _ in spans]
        for request, sampled in enumerate(output.sampled_token_ids):
            for guess, token in zip(self._draft_tokens[request], spans[request], strict=True):
                if sampled[-1] != guess:
                    break
                alone = _one_token(batch, request, token)
                drawn = self.sampler(logits_at[token], alone)
                self.postprocess_sampled(
                    alone.idx_mapping, drawn.sampled_token_ids, drawn.num_sampled, drawn.num_rejected
                )
                sampled.append(int(drawn.sampled_token_ids))
                if drawn.logprobs_tensors is not None:
                    logprobs[request].append(drawn.logprobs_tensors.tolists())
        if output.logprobs is not None:
            output.logprobs = _join_logprobs(output.logprobs, logprobs)

    def _propose(self, output: ModelRunnerOutput, batch: InputBatch, hidden_states: Tensor, excluded: set[str]) -> None:
        counts = np.array([len(sampled) for sampled in output.sampled_token_ids])
        last_tokens = batch.logits_indices.numpy() + np.maximum(counts - 1, 0)
        following_ids = batch.input_ids.roll(-1)
        for row, last, sampled in zip(batch.idx_mapping_np, last_tokens, output.sampled_token_ids, strict=True):
            # A request that sampled nothing is in the middle of its prompt.
            following_ids[last] = (
                sampled[-1] if sampled else self.req_states.all_token_ids[row, batch.positions[last] + 1]
            )

        requests = np.flatnonzero((counts > 0) & [request not in excluded for request in batch.req_ids])
        whole = replace(batch, seq_lens=batch.seq_lens_cpu_upper_bound)
        plans = self.model_state.prepare_attn(whole, *self._tables_and_slots, self.attn_groups, self.kv_cache_config)
        guesses = self.drafter.propose(
            following_ids, batch.positions, hidden_states, plans, requests, last_tokens[requests]
        )
        self._proposals = DraftTokenIds([batch.req_ids[request] for request in requests], guesses)


patches.after_dummy_run(SpeculatingRunner, lambda runner, hidden_states: runner.drafter.warm_up(hidden_states))


def _one_token(batch: InputBatch, request: int, token: int) -> InputBatch:
    """Return the batch in which `request` is alone, and samples after the step's `token`."""
    one = slice(request, request + 1)
    length = batch.positions[token : token + 1].int() + 1
    return replace(
        batch,
        req_ids=batch.req_ids[one],
        num_reqs=1,
        idx_mapping=batch.idx_mapping[one],
        idx_mapping_np=batch.idx_mapping_np[one],
        expanded_idx_mapping=batch.idx_mapping[one],
        expanded_local_pos=batch.expanded_local_pos[one],
        seq_lens=length,
        seq_lens_cpu_upper_bound=length,
        logits_indices=torch.tensor([token]),
        cu_num_logits=batch.cu_num_logits[:2],
        cu_num_logits_np=batch.cu_num_logits_np[:2],
    )


def _join_logprobs(firsts: LogprobsLists, later: list[list[LogprobsLists]]) -> LogprobsLists:
    """Put each request's later rows after its first. Those may be narrower, having been sampled alone."""
    starts = np.cumsum([0, *(1 + len(rows) for rows in later)])
    arrays = [np.repeat(array, np.diff(starts), axis=0) for array in firsts[:3]]
    for start, rows in zip(starts, later, strict=False):
        for index, (token_ids, logprobs, ranks, _) in enumerate(rows, start + 1):
            width = token_ids.shape[1]
            arrays[0][index, :width], arrays[1][index, :width], arrays[2][index] = token_ids[0], logprobs[0], ranks[0]
    return LogprobsLists(
        logprob_token_ids=arrays[0],
        logprobs=arrays[1],
        sampled_token_ranks=arrays[2],
        cu_num_generated_tokens=starts.tolist(),
    )
