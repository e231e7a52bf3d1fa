"""A draft changes no token, and guesses what EAGLE's definition says."""

import pytest
import torch
from safetensors.torch import load_file
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.drafts import accepted_share, write_eagle
from tests.support.engines import start_engine
from tests.support.models import load_reference, random_token_ids

ENGINE = {"dtype": "float32", "max_model_len": 96, "max_num_batched_tokens": 48, "disable_log_stats": False}
# The prompts' lengths and their settings. The last is cut into chunks, and runs into the end of the context.
REQUESTS = [
    (1, {"temperature": 0, "logprobs": 3}),
    (9, {"temperature": 0.3, "top_k": 4}),
    (20, {"temperature": 0, "frequency_penalty": 0.02, "logprobs": 0}),
    (5, {"structured_outputs": StructuredOutputsParams(regex='[!"#$]{20}'), "ignore_eos": False}),
    (70, {"temperature": 0, "logprobs": 1, "prompt_logprobs": 0}),
]


def run(llm):
    prompts = [{"prompt_token_ids": random_token_ids(length, length)} for length, _ in REQUESTS]
    params = [SamplingParams(**{"max_tokens": 30, "seed": 0, "ignore_eos": True} | more) for _, more in REQUESTS]
    return [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]


def record_guesses(worker):
    """Return a list that fills with each request's tokens so far, and the guesses that follow them."""
    runner, recorded = worker.model_runner, []
    take, states = runner.take_draft_token_ids, runner.req_states

    def take_and_record():
        proposals = take()
        for request, guesses in zip(proposals.req_ids, proposals.draft_token_ids, strict=True):
            row = states.req_id_to_index[request]
            if states.total_len[row] <= ENGINE["max_model_len"]:
                recorded.append((states.all_token_ids[row, : states.total_len[row]].tolist(), guesses))
        return proposals

    runner.take_draft_token_ids = take_and_record
    return recorded


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    return write_eagle(tmp_path_factory.mktemp("eagle"))


@pytest.fixture(scope="module")
def speculated(eagle):
    speculation = {"method": "eagle", "model": eagle[1], "num_speculative_tokens": 3}
    with start_engine(eagle[0], speculative_config=speculation, **ENGINE) as llm:
        (recorded,) = llm.collective_rpc(record_guesses)
        return run(llm), accepted_share(llm), recorded


def test_tokens_and_logprobs_are_those_of_no_draft(eagle, speculated):
    outputs, share, _ = speculated
    with start_engine(eagle[0], **ENGINE) as llm:
        expected = run(llm)
    assert 0.05 < share < 0.95
    for output, plain in zip(outputs, expected, strict=True):
        assert output.token_ids == plain.token_ids
        for entry, plain_entry in zip(output.logprobs or [], plain.logprobs or [], strict=True):
            assert {token: item.logprob for token, item in entry.items()} == pytest.approx(
                {token: item.logprob for token, item in plain_entry.items()}, abs=1e-4
            )


@torch.no_grad()
def test_guesses_match_transformers(eagle, speculated):
    target, draft = load_reference(eagle[0]), load_reference(eagle[2]).model
    draft.norm = draft.layers[0].input_layernorm = torch.nn.Identity()
    fc = load_file(f"{eagle[1]}/model.safetensors")["fc.weight"].float()
    assert len(speculated[2]) > 40
    for tokens, guesses in speculated[2]:
        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for guess in guesses:
            inputs = torch.cat((target.model.embed_tokens(torch.tensor([tokens[1:]])), states), dim=2)
            state = draft(inputs_embeds=inputs @ fc.T).last_hidden_state[:, -1:]
            assert guess == target.lm_head(state).argmax()
            tokens, states = [*tokens, guess], torch.cat((states, state), dim=1)
