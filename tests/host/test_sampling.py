"""Sampling options and refused requests, all on one engine."""

import json
import math
from contextlib import suppress
from typing import get_args, get_type_hints

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tests.support.engines import generate, start_engine
from tests.support.models import EOS_TOKEN_ID, load_reference, random_token_ids, reference_distributions

PROMPT = random_token_ids(6)
NUM_DRAWS = 1500


@pytest.fixture(scope="module")
def llm(qwen3):
    with start_engine(qwen3, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(qwen3):
    return load_reference(qwen3)


@pytest.fixture(scope="module")
def next_logprobs(reference):
    return reference_distributions(reference, PROMPT)[-1]


def tokens(llm, **sampling):
    return list(generate(llm, PROMPT, **sampling).outputs[0].token_ids)


def text(llm, **sampling):
    return llm.get_tokenizer().decode(tokens(llm, **sampling), skip_special_tokens=True)


def expected_probabilities(logprobs, temperature, top_k=None, top_p=1.0, min_p=0.0):
    ranked, order = (logprobs / temperature).softmax(0).sort(descending=True)
    ranked = ranked[ranked >= min_p * ranked[0]][:top_k]
    ranked = ranked / ranked.sum()
    ranked = ranked[ranked.cumsum(0) - ranked < top_p]
    return torch.zeros_like(logprobs).index_copy(0, order[: len(ranked)], ranked / ranked.sum())


def misfit(draws, probabilities):
    """Pearson's statistic in standard deviations above its mean, with the rare tokens pooled."""
    counts = torch.bincount(torch.tensor(draws), minlength=len(probabilities))
    expected = probabilities * len(draws)
    if counts[expected == 0].any():
        return math.inf
    rare = expected < 5
    terms = ((counts - expected) ** 2 / expected)[~rare].tolist()
    if expected[rare].any():
        terms.append(float((counts[rare].sum() - expected[rare].sum()) ** 2 / expected[rare].sum()))
    freedom = len(terms) - 1
    return (sum(terms) - freedom) / math.sqrt(2 * freedom)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "nearly"),
    [
        ({"temperature": 1.0}, {"temperature": 0.7}),
        ({"temperature": 0.4}, {"temperature": 0.5}),
        ({"temperature": 1.0, "top_k": 5}, {"top_k": 6}),
        ({"temperature": 0.5, "top_p": 0.5}, {"top_p": 0.56}),
        ({"temperature": 1.0, "min_p": 0.4}, {"min_p": 0.3}),
        ({"temperature": 0.8, "top_k": 20, "top_p": 0.6}, {"top_k": 30}),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(llm, next_logprobs, options, nearly):
    output = generate(llm, PROMPT, n=NUM_DRAWS, max_tokens=1, seed=0, detokenize=False, **options)
    draws = [completion.token_ids[0] for completion in output.outputs]
    assert len(draws) == NUM_DRAWS
    assert misfit(draws, expected_probabilities(next_logprobs, **options)) < 4
    assert misfit(draws, expected_probabilities(next_logprobs, **options | nearly)) > 4


def test_a_wide_nucleus_keeps_exactly_its_tokens(next_logprobs):
    from vllm_mixedq.host.ops.sampling_ops import FIRST_NUCLEUS_GUESS, apply_top_k_top_p

    expected = expected_probabilities(next_logprobs, 1.0, top_p=0.99) > 0
    assert FIRST_NUCLEUS_GUESS < expected.sum() < len(expected)
    masked = apply_top_k_top_p(next_logprobs[None].clone(), None, torch.tensor([0.99]))
    assert torch.equal(masked[0].isfinite(), expected)


def test_each_position_draws_fresh_noise(llm):
    draws = tokens(llm, temperature=2.0, seed=0, max_tokens=60)
    assert len(set(draws)) > 40


@pytest.mark.parametrize("seed", [7, -7])
def test_a_seed_repeats_whatever_shares_the_batch(llm, seed):
    options = {"temperature": 1.0, "top_p": 0.9, "max_tokens": 16, "ignore_eos": True}
    alone = tokens(llm, seed=seed, **options)
    params = [
        SamplingParams(temperature=0, max_tokens=3),
        SamplingParams(seed=seed, **options),
        SamplingParams(seed=seed + 1, **options),
        SamplingParams(**options),
        SamplingParams(**options),
        SamplingParams(top_k=3, repetition_penalty=2.0, logit_bias={3: 9.0}),
    ]
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * len(params), params, use_tqdm=False)
    together = [tuple(output.outputs[0].token_ids) for output in outputs]
    assert together[1] == tuple(alone)
    assert len(set(together)) == len(together)


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(1.5, 0, 0), (1, -0.8, 0), (1, 0, -1.5), (0.7, 0.3, 0.3)]
)
def test_penalties_follow_their_definitions(llm, reference, repetition, frequency, presence):
    expected = []
    for _ in range(30):
        logits = reference(torch.tensor([PROMPT + expected])).logits[0, -1].detach()
        seen = list({*PROMPT, *expected})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition)
        for token in set(expected):
            logits[token] -= frequency * expected.count(token) + presence
        expected.append(int(logits.argmax()))
    penalties = {
        "repetition_penalty": repetition,
        "frequency_penalty": frequency,
        "presence_penalty": presence,
    }
    assert tokens(llm, max_tokens=30, **penalties) == expected
    assert tokens(llm, max_tokens=30) != expected


def test_logit_bias_adds_exactly_its_value(llm, next_logprobs):
    best, worst = int(next_logprobs.argmax()), int(next_logprobs.argmin())
    gap = float(next_logprobs[best] - next_logprobs[worst])
    assert tokens(llm, max_tokens=1, logit_bias={worst: gap - 0.01}) == [best]
    assert tokens(llm, max_tokens=1, logit_bias={worst: gap + 0.01}) == [worst]


def test_only_allowed_tokens_are_drawn(llm):
    assert set(tokens(llm, temperature=2.0, seed=0, max_tokens=40, allowed_token_ids=[3, 5, 8])) == {3, 5, 8}


def test_a_bad_word_is_never_completed(llm):
    options = {"temperature": 2.0, "seed": 0, "max_tokens": 40}
    letters = llm.get_tokenizer().encode("abc")
    free = text(llm, allowed_token_ids=letters, **options)
    banned = text(llm, allowed_token_ids=letters, bad_words=["ab"], **options)
    assert "ab" in free
    assert "ab" not in banned
    assert set(banned) == set("abc")


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_min_tokens_holds_back_the_end(llm, min_tokens):
    drawn = tokens(llm, ignore_eos=False, logit_bias={EOS_TOKEN_ID: 50.0}, min_tokens=min_tokens)
    assert drawn.index(EOS_TOKEN_ID) == min_tokens


def test_top_logprobs_and_ranks_match(llm, next_logprobs):
    completion = generate(llm, PROMPT, max_tokens=1, temperature=1.0, seed=1, logprobs=5).outputs[0]
    entries, order = completion.logprobs[0], next_logprobs.argsort(descending=True).tolist()
    assert set(entries) == {*order[:5], completion.token_ids[0]}
    for token, entry in entries.items():
        assert entry.logprob == pytest.approx(float(next_logprobs[token]), abs=1e-4)
        assert entry.rank == order.index(token) + 1


def test_structured_output_follows_its_schema(llm):
    properties = {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    grammar = StructuredOutputsParams(json=schema)
    options = {"temperature": 1.0, "seed": 0, "max_tokens": 200, "ignore_eos": False}
    answer = json.loads(text(llm, structured_outputs=grammar, **options))
    assert answer in [{"ok": ok, "size": size} for ok in (True, False) for size in "SM"]


def test_a_finished_grammar_outranks_min_tokens(llm):
    grammar = StructuredOutputsParams(choice=["yes"])
    completion = generate(llm, PROMPT, structured_outputs=grammar, min_tokens=9, ignore_eos=False).outputs[0]
    assert completion.token_ids == [*llm.get_tokenizer().encode("yes"), EOS_TOKEN_ID]


def test_tokens_stream_one_a_step(llm):
    engine, chunks = llm.llm_engine, []
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    engine.add_request("stream", {"type": "token", "prompt_token_ids": PROMPT}, params)
    while engine.has_unfinished_requests():
        chunks += [list(output.outputs[0].token_ids) for output in engine.step()]
    assert chunks == [[token] for token in tokens(llm, max_tokens=5)]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"allowed_token_ids": [1] * 1025}, "allowed_token_ids"),
        ({"stop_token_ids": list(range(129)), "min_tokens": 1}, "stop_token_ids"),
        ({"seed": 2**63, "temperature": 1.0}, "seed"),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"repetition_penalty": 1e39}, "repetition_penalty"),
        ({"logprobs": 1.5}, "logprobs"),
    ],
)
def test_a_refused_request_leaves_the_engine_running(llm, next_logprobs, options, name):
    with pytest.raises(VLLMValidationError, match=name):
        tokens(llm, **options)
    assert tokens(llm, max_tokens=1) == [next_logprobs.argmax()]


FLOATS = [-math.inf, -1e39, 0.0, 1e-320, 1e-46, 1e-30, 2.0, 1e30, 3e38, 1e39, math.inf, math.nan]
INTEGERS = [-(2**70), -(2**31) - 1, -2, -1, 0, 1, 300, 2**31 - 1, 2**31, 2**63, 2**70]
EXTREMES = {
    float: FLOATS,
    int: INTEGERS,
    list[int]: [[], [1] * 5000, *([value] for value in INTEGERS)],
    dict[int, float]: [*({1: value} for value in FLOATS), *({token: 1.0} for token in INTEGERS)],
    list[str]: [["a" * 3000], [str(number) for number in range(3000)], ["\0"]],
}


def test_no_extreme_value_of_any_parameter_ends_the_engine(llm, next_logprobs):
    """The parameters are read from vLLM, so that a release's new ones are tried too."""
    requests = [
        {name: value}
        for name, hint in get_type_hints(SamplingParams).items()
        for kind, values in EXTREMES.items()
        for value in values
        if not name.startswith("_") and name != "n" and (hint == kind or kind in get_args(hint))
    ]
    answered = 0
    for options in requests:
        with suppress(VLLMValidationError, ValueError):
            tokens(llm, **{"max_tokens": 2, "temperature": 1.0, "top_p": 0.9, "ignore_eos": False} | options)
            answered += 1
        assert not llm.llm_engine.has_unfinished_requests(), str(options)[:100]
    assert answered > 50 and len(requests) > 200
    assert tokens(llm, max_tokens=1) == [next_logprobs.argmax()]
