"""Batches that mix prompts with decoding, and how far their logprobs lie from a reference's."""

import torch

from tests.support.models import random_token_ids, reference_logprobs


def generate_batch(llm, lengths, max_tokens=12, lora_request=None, **sampling):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random_token_ids(length, seed)} for seed, length in enumerate(lengths)]
    params = SamplingParams(max_tokens=max_tokens, seed=0, ignore_eos=True, logprobs=0, **sampling)
    return llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request)


def logprob_errors(outputs, reference):
    """The error of every prompt or generated token's logprob."""
    errors = []
    for output in outputs:
        completion = output.outputs[0]
        token_ids = [*output.prompt_token_ids, *completion.token_ids]
        entries = [*(output.prompt_logprobs or [None])[1:], *completion.logprobs]
        scored = token_ids[-len(entries) :]
        actual = torch.tensor([entry[token].logprob for entry, token in zip(entries, scored, strict=True)])
        errors.append((actual - reference_logprobs(reference, token_ids)[-len(entries) :]).abs())
    return torch.cat(errors)


def worst_error(outputs, reference):
    return logprob_errors(outputs, reference).max()


def mean_error(outputs, reference):
    return logprob_errors(outputs, reference).mean()
