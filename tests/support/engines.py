"""Real vLLM engines, started one after another in the test process."""

import gc
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch


@contextmanager
def start_engine(model, **arguments):
    """Yield `LLM(model, **arguments)`. On exit, or if the start fails, leave the process fit for another.

    vLLM's distributed state is global, so do not start one engine inside another's block.
    """
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    with ExitStack() as cleanup:
        # vLLM writes to the environment, and changes the thread count.
        cleanup.enter_context(mock.patch.dict(os.environ))
        # vLLM collects garbage five times an engine, for a second each time unless older objects stay frozen.
        gc.freeze()
        cleanup.enter_context(mock.patch.multiple(gc, freeze=mock.DEFAULT, unfreeze=mock.DEFAULT))
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(torch.compiler.reset)
        cleanup.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **arguments)
        cleanup.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, token_ids, **sampling):
    """One request's `RequestOutput`. It is greedy and ignores the end token unless told otherwise."""
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | sampling)
    return llm.generate({"prompt_token_ids": token_ids}, params, use_tqdm=False)[0]


def prompt_logprobs(llm, token_ids):
    """The engine's logprob of each token but the first, as a float32 tensor."""
    entries = generate(llm, token_ids, max_tokens=1, prompt_logprobs=0, detokenize=False).prompt_logprobs
    return torch.tensor([entries[index][token_ids[index]].logprob for index in range(1, len(token_ids))])
