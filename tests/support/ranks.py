"""Engines of several ranks. Run as a script, it is the far end of `driver_process`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support.engines import start_engine
from tests.support.models import random_token_ids

# Of unequal lengths, so that data-parallel ranks have unequal batches and one goes idle first.
REQUESTS = [(random_token_ids(40), 3), (random_token_ids(9, seed=1), 12)]
COMMON = {"quantization": "mixedq", "dtype": "float16", "skip_tokenizer_init": True, "max_model_len": 64}


@contextmanager
def vanishing_recipe(recipe):
    """Yield engine arguments whose recipe file is gone once the front end has built its config."""
    from vllm import EngineArgs

    create = EngineArgs.create_engine_config
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recipe.json")
        path.write_text(json.dumps(recipe))

        def create_then_delete(*arguments, **keywords):
            config = create(*arguments, **keywords)
            path.unlink()
            return config

        with mock.patch.object(EngineArgs, "create_engine_config", create_then_delete):
            yield COMMON | {"hf_overrides": {"mixedq": str(path)}}


def _params(max_tokens):
    from vllm import SamplingParams

    # Sampling is held to one token, so that engines stay on the same text, and its raw logprob is reported.
    return SamplingParams(max_tokens=max_tokens, allowed_token_ids=[7], logprobs=0, prompt_logprobs=0, detokenize=False)


def _scores(outputs):
    entries = [entry for output in outputs for entry in (*output.prompt_logprobs[1:], *output.outputs[0].logprobs)]
    return [logprob.logprob for entry in entries for logprob in entry.values()]


def scores_from(model, recipe, adapter=None, **arguments):
    """The logprob of every token of `REQUESTS`, prompt and generated."""
    from vllm.lora.request import LoRARequest

    lora_request = adapter and LoRARequest("adapter", 1, adapter)
    with vanishing_recipe(recipe) as common:
        if arguments.get("data_parallel_size", 1) > 1:
            return _data_parallel_scores(model, lora_request, common | arguments)
        with start_engine(model, **common | arguments) as llm:
            prompts = [{"prompt_token_ids": prompt} for prompt, _ in REQUESTS]
            params = [_params(count) for _, count in REQUESTS]
            return _scores(llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request))


def _data_parallel_scores(model, lora_request, arguments):
    """Send one request to each rank, through the engine that `vllm serve` uses."""
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def ask(rank, prompt, count):
        where = {"data_parallel_rank": rank, "lora_request": lora_request}
        stream = engine.generate({"prompt_token_ids": prompt}, _params(count), str(rank), **where)
        return [output async for output in stream][-1]

    async def ask_all():
        if lora_request:
            # As `--lora-modules` does. A rank's experts serve the other ranks' tokens too.
            await engine.add_lora(lora_request)
        return await asyncio.gather(*(ask(rank, *request) for rank, request in enumerate(REQUESTS)))

    with mock.patch.dict(os.environ):
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model, **arguments))
        try:
            return _scores(asyncio.run(ask_all()))
        finally:
            engine.shutdown()


@contextmanager
def driver_process(environment, log_path):
    """Yield a `scores_from` that runs in another process, and raises with that start's log if it fails.

    Ray and data parallelism need it. They meet through torch's TCP store, which looks up the name of each
    peer, even 127.0.0.1. Only a new process can be told to send no DNS query.
    """
    environment = environment | {"RES_OPTIONS": "attempts:0", "PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}

    def remote_scores(model, recipe, start="fork", **arguments):
        logged = log_path.stat().st_size
        print(json.dumps([start, {"model": model, "recipe": recipe, **arguments}]), file=driver.stdin, flush=True)
        scores = json.loads(driver.stdout.readline() or "null")
        if scores is None:
            raise RuntimeError(log_path.read_bytes()[logged:].decode(errors="replace"))
        return scores

    command = [sys.executable, "-m", __name__]
    with log_path.open("a") as log, subprocess.Popen(command, env=environment, stderr=log, **pipes) as driver:
        try:
            yield remote_scores
        finally:
            os.killpg(driver.pid, signal.SIGKILL)


def _answer_requests():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"], arguments = json.loads(line)
        try:
            scores = scores_from(**arguments)
        except Exception:
            traceback.print_exc()
            scores = None
        print(json.dumps(scores), file=answers, flush=True)


if __name__ == "__main__":
    _answer_requests()
