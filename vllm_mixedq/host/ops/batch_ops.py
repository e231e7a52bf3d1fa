"""The model runner's bookkeeping ops, which vLLM's CPU build has in C++.

The runner keeps each request's state in a fixed row of its tables. `rows` maps the batch to those rows,
and request `i` of the batch owns the step's tokens `query_starts[i]` to `query_starts[i + 1]`.

The arrays are tiny, so the ops work on NumPy views of the tensors, which cost less per call. They handle one
sampled token per request and call, and `speculation.py` repeats the call for more.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def gather_block_table(table: Tensor, out: Tensor, rows: Tensor, num_blocks: Tensor, num_rows: int) -> None:
    """Copy the batch's rows of the block table to `out`, which the caller has zeroed."""
    source, target, counts = table.numpy(), out.numpy(), num_blocks.numpy()
    for index, row in enumerate(rows.tolist()):
        target[index, : counts[row]] = source[row, : counts[row]]


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot: int,
) -> None:
    """Find the KV-cache slot of each token."""
    out = slots.numpy()
    out.fill(pad_slot)
    if enabled:
        token_rows = _token_rows(rows, query_starts)
        blocks, offsets = np.divmod(positions.numpy()[: len(token_rows)], block_size)
        out[: len(token_rows)] = table.numpy()[token_rows, blocks].astype(np.int64) * block_size + offsets


def prepare_prefill_inputs(
    input_ids: Tensor,
    draft_lookahead: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    all_token_ids: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """Copy each prefilling request's next chunk of tokens to `input_ids`."""
    out, tokens = input_ids.numpy(), all_token_ids.numpy()
    computed, lengths = num_computed.numpy(), prefill_lens.numpy()
    for row, start, end in _spans(rows, query_starts):
        if computed[row] < lengths[row]:
            out[start:end] = tokens[row, computed[row] : computed[row] + end - start]


def prepare_pos_seq_lens(
    rows: Tensor, query_starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    """Find each token's position, and each request's length after this step."""
    token_positions = _token_positions(rows, query_starts, num_computed)
    positions.numpy()[: len(token_positions)] = token_positions
    lengths = seq_lens.numpy()
    lengths.fill(0)
    lengths[: len(rows)] = num_computed.numpy()[rows.numpy()] + _query_lens(rows, query_starts)


def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    decode_offsets: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """Find each token's position along every axis of a multimodal model's rotary embedding."""
    num_axes = len(positions)
    for row, start, end in _spans(rows, query_starts):
        plain = torch.arange(end - start) + num_computed[row]
        if num_computed[row] < prefill_lens[row]:
            positions[:, start:end] = prefill_positions[row * num_axes : (row + 1) * num_axes, plain]
        else:
            positions[:, start:end] = plain + decode_offsets[row]


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *draft_arguments: object,
) -> Tensor:
    """Feed each decoding request its last sampled token, and return the index of every request's last token."""
    batch = rows.numpy()
    last_tokens = query_starts.numpy()[1 : len(batch) + 1].astype(np.int64) - 1
    decoding = seq_lens.numpy()[: len(batch)] > prefill_lens.numpy()[batch]
    input_ids.numpy()[last_tokens[decoding]] = last_sampled.numpy()[batch[decoding], 0]
    return torch.from_numpy(last_tokens)


def get_prompt_logprobs_token_ids(
    num_tokens: int, query_starts: Tensor, rows: Tensor, num_computed: Tensor, all_token_ids: Tensor
) -> Tensor:
    """Return the token that follows each of the step's tokens. The caller drops those that are past the prompt."""
    following = _token_positions(rows, query_starts, num_computed) + 1
    following = np.minimum(following, all_token_ids.shape[1] - 1)
    token_ids = all_token_ids.numpy()[_token_rows(rows, query_starts), following].astype(np.int64)
    return torch.from_numpy(token_ids)


def post_update(
    rows: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    unused_token_counts: None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_starts: Tensor | None,
    all_token_ids: Tensor,
    total_lens: Tensor,
) -> None:
    """Record the step's sampled tokens. In a pipeline, a request that has since left has row -1."""
    batch = rows.numpy()
    present = batch >= 0
    has_token = present & (num_sampled.numpy() > 0)
    grown, tokens = batch[has_token], sampled.numpy()[has_token, 0]
    lengths = total_lens.numpy()
    last_sampled.numpy()[grown, 0] = tokens
    # A token that completes the longest allowed sequence is the last, and nothing reads it back.
    fits = lengths[grown] < all_token_ids.shape[1]
    all_token_ids.numpy()[grown[fits], lengths[grown[fits]]] = tokens[fits]
    lengths[grown] += 1
    if query_starts is not None:
        num_computed.numpy()[batch[present]] += _query_lens(rows, query_starts)[present]


def _spans(rows: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int]]:
    starts = query_starts.tolist()
    return zip(rows.tolist(), starts, starts[1:], strict=False)


def _query_lens(rows: Tensor, query_starts: Tensor) -> np.ndarray:
    starts = query_starts.numpy()
    return starts[1 : len(rows) + 1] - starts[: len(rows)]


def _token_rows(rows: Tensor, query_starts: Tensor) -> np.ndarray:
    return rows.numpy().repeat(_query_lens(rows, query_starts))


def _token_positions(rows: Tensor, query_starts: Tensor, num_computed: Tensor) -> np.ndarray:
    shifts = num_computed.numpy()[rows.numpy()] - query_starts.numpy()[: len(rows)]
    token_shifts = shifts.repeat(_query_lens(rows, query_starts))
    return np.arange(len(token_shifts)) + token_shifts
