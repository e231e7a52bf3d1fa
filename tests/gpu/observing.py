"""Start an engine in a process of its own, and observe its distributions and its speed."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from tests.support.engines import start_engine
from tests.support.mixedq import built_layers
from tests.support.models import VOCAB_SIZE, random_token_ids

# Together they overflow the largest CUDA graph, and alone each fits one.
PROMPTS = [random_token_ids(length, seed=length) for length in (5, 33, 70, 200, 300)]
NUM_DECODED = 12
BATCHES = (1, 32)


class Observation(NamedTuple):
    logprobs: dict[str, torch.Tensor]
    """`[positions, vocabulary]`, for each way to run a token."""
    tokens_a_second: list[float]
    """For each of `BATCHES`."""
    kernels: set[str]
    is_compiled: bool
    num_graphs: int


def continued(prompt):
    """Return the prompt and the tokens that follow it. They are forced, so that two engines cannot part ways."""
    return prompt + [prompt[0]] * NUM_DECODED


def exact_logprobs(model):
    """Return what an `Observation` should hold, by a Transformers model."""
    with torch.no_grad():
        rows = [model(torch.tensor([continued(prompt)])).logits[0].log_softmax(-1) for prompt in PROMPTS]
    prefill = torch.cat([each[: len(prompt) - 1] for prompt, each in zip(PROMPTS, rows, strict=True)])
    decode = torch.cat([each[len(prompt) : -1] for prompt, each in zip(PROMPTS, rows, strict=True)])
    return {"prefill alone": prefill, "decode alone": decode, "prefill together": prefill, "decode together": decode}


def observe(model, num_timed_tokens, **arguments):
    """A fault then ends only that engine, and its memory is free for the next."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        observation = pool.submit(_observe, str(model), num_timed_tokens, arguments).result()
    return observation._replace(logprobs={name: torch.tensor(rows) for name, rows in observation.logprobs.items()})


def _observe(model, num_timed_tokens, arguments):
    from vllm.compilation.counter import compilation_counter
    from vllm.config import CompilationMode

    settings = {"max_model_len": 512, "max_num_seqs": max(BATCHES), "max_logprobs": VOCAB_SIZE}
    settings |= {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    if torch.cuda.is_available():
        # This leaves room for the process that tries kernels, and for the tests' own.
        settings["gpu_memory_utilization"] = 0.5
    with start_engine(model, **settings | arguments) as llm:
        logprobs = {}
        for name, batches in (("alone", [[prompt] for prompt in PROMPTS]), ("together", [PROMPTS])):
            results = [result for batch in batches for result in _generate(llm, batch)]
            logprobs[f"prefill {name}"] = [_row(entry) for result in results for entry in result.prompt_logprobs[1:]]
            # The first new token comes from the prefill.
            logprobs[f"decode {name}"] = [_row(entry) for result in results for entry in result.outputs[0].logprobs[1:]]
        return Observation(
            logprobs,
            [_tokens_a_second(llm, batch, num_timed_tokens) for batch in BATCHES],
            {layer[-1] for layer in built_layers(llm)},
            llm.llm_engine.vllm_config.compilation_config.mode == CompilationMode.VLLM_COMPILE,
            compilation_counter.num_cudagraph_captured,
        )


def _generate(llm, prompts):
    from vllm import SamplingParams

    # Logprobs are taken before the other tokens are ruled out.
    settings = {"max_tokens": NUM_DECODED, "logprobs": VOCAB_SIZE, "prompt_logprobs": VOCAB_SIZE, "detokenize": False}
    forced = [SamplingParams(temperature=0, allowed_token_ids=continued(each)[-1:], **settings) for each in prompts]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], forced, use_tqdm=False)
    assert [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in results] == list(map(continued, prompts))
    return results


def _row(entry):
    return [entry[token].logprob for token in range(VOCAB_SIZE)]


def _tokens_a_second(llm, batch, num_tokens):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": random_token_ids(8, seed=number)} for number in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, detokenize=False)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        seconds.append(time.perf_counter() - start)
    return batch * num_tokens / statistics.median(seconds[1:])
