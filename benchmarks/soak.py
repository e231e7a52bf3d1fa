"""Does a server survive many requests of mixed lengths, some of them cancelled, with its memory level?

It starts `vllm serve` on a loopback port, and reads the memory of its processes once the first fifth has warmed it.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
from common import SMOLLM2, print_row, save

_START_SECONDS = 600
_NUM_STAGES = 5


@contextlib.contextmanager
def server(model: str, recipe: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    # A small cache is full by the first reading, so its pages do not count as growth.
    command += ["--quantization", "mixedq", "--hf-overrides.mixedq", recipe, "--max-model-len", "256"]
    settings = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, start_new_session=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        for _ in range(_START_SECONDS):
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            if process.poll() is not None:
                sys.exit("the server did not start")
            time.sleep(1)
        yield client, psutil.Process(process.pid)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def request(client: openai.OpenAI, model: str, number: int, longest: int) -> str:
    draw = random.Random(number)
    prompt = [draw.randrange(10, 250) for _ in range(draw.randint(1, 3 * longest))]
    is_cancelled, count = number % 10 == 0, draw.randint(1, longest)
    try:
        with client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=longest if is_cancelled else count,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ) as stream:
            if is_cancelled:
                next(stream)
                return "cancelled"
            return "completed" if list(stream)[-1].usage.completion_tokens == count else "failed"
    except openai.OpenAIError:
        return "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--recipe", default="fp8_block")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--longest", type=int, default=32, help="new tokens; a prompt has up to three times as many")
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    outcomes, mebibytes = [], []
    with server(arguments.model, arguments.recipe) as (client, process), ThreadPoolExecutor(16) as pool:
        for stage in range(_NUM_STAGES):
            numbers = range(arguments.requests * stage // _NUM_STAGES, arguments.requests * (stage + 1) // _NUM_STAGES)
            outcomes += pool.map(lambda number: request(client, arguments.model, number, arguments.longest), numbers)
            family = process, *process.children(recursive=True)
            mebibytes.append(round(sum(member.memory_full_info().uss for member in family) / 2**20))
    result = {outcome: outcomes.count(outcome) for outcome in ("completed", "cancelled", "failed")}
    result |= {"mib_after_each_fifth": mebibytes, "memory_growth": round(mebibytes[-1] / mebibytes[0], 3)}
    print_row(result)
    save(arguments.save, result, model=arguments.model, recipe=arguments.recipe)


if __name__ == "__main__":
    main()
