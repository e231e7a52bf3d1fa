"""Replayed decoding steps give what the model's Python does, and a model that cannot be replayed is not."""

import pytest
import torch
from vllm import SamplingParams

from tests.support.engines import start_engine
from tests.support.models import random_token_ids
from vllm_mixedq.host.recording import record

# The second layer's MLP stays in 16 bits, so that native calls and torch's ops alternate.
RECIPE = {"weight": "int4_g32", "input": "none", "dynamic": {r"+:.*embed_tokens": {}, r"-:.*layers\.1\.mlp.*": {}}}


@pytest.fixture(scope="module")
def llm(qwen3):
    with start_engine(
        qwen3, quantization="mixedq", hf_overrides={"mixedq": RECIPE}, enable_prefix_caching=False
    ) as llm:
        yield llm


def worker_of(llm):
    return llm.collective_rpc(lambda worker: worker)[0]


def decode(llm):
    """Return each request's tokens and their logprobs, and the number of replays. The batch shrinks twice."""
    replayer = worker_of(llm).replayer
    before = replayer.num_replays
    prompts = [{"prompt_token_ids": random_token_ids(length)} for length in (5, 30, 12)]
    sampling = [SamplingParams(seed=n, max_tokens=n, logprobs=0, ignore_eos=True) for n in (14, 28, 42)]
    outputs = [request.outputs[0] for request in llm.generate(prompts, sampling, use_tqdm=False)]
    return [(one.token_ids, one.cumulative_logprob) for one in outputs], replayer.num_replays - before


def test_replays_are_exact_and_a_new_hook_stops_them(llm):
    worker_of(llm).replayer.reset()
    first, num_first = decode(llm)
    second, num_second = decode(llm)
    calls = []
    (hook,) = llm.apply_model(lambda model: model.model.norm.register_forward_hook(lambda *_: calls.append(1)))
    in_python, num_hooked = decode(llm)
    hook.remove()
    assert first == second == in_python
    assert (num_first > 0, num_second, num_hooked, len(calls)) == (True, 41, 0, 42)


def test_a_value_that_passes_through_python_is_caught_before_it_is_served(llm, monkeypatch):
    (rotary,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.rotary_emb)
    expected, _ = decode(llm)
    forward = rotary.forward
    monkeypatch.setattr(rotary, "forward", lambda positions, *rest: forward(torch.tensor(positions.tolist()), *rest))
    worker_of(llm).replayer.reset()
    assert decode(llm) == (expected, 0)


@torch.inference_mode()
def test_recordings_that_share_a_pool_follow_their_inputs():
    def function(x):
        values, order = (x.T * 2).sort(dim=0)
        return values.add_(order)[1:].T

    pool, inputs = [], [torch.randn(rows, 5) for rows in (1, 4)]
    recorded = [record(lambda x=x: function(x), pool, headroom=4 // len(x)) for x in inputs]
    assert len({recording.buffers[0].data_ptr() for _, recording in recorded}) == 1
    for x, (output, recording) in zip(inputs, recorded, strict=True):
        x.normal_()
        recording.poison()
        assert recording.obstacle is None and output.isnan().all()
        recording.replay()
        assert torch.equal(output, function(x))


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x * x.sum().item(), "can vary"),
        (lambda x: x[x > 0], "can vary"),
        (lambda x: x.add_(1), "outlives"),
        (lambda x: torch.neg(x + 1, out=x), "outlives"),
    ],
)
@torch.inference_mode()
def test_what_cannot_be_replayed_still_runs_once(function, obstacle):
    x = torch.tensor([1.0, -2.0])
    output, recording = record(lambda: function(x), [])
    assert obstacle in recording.obstacle and torch.equal(output, function(torch.tensor([1.0, -2.0])))
