"""Servers and scripts in processes of their own, as users run them."""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def user_environment(**more):
    """The test environment, less the settings that a user would not have."""
    ours = ("MIXEDQ_HOST", "VLLM_ENABLE_V1_MULTIPROCESSING", "PYTHONPATH")
    return {name: value for name, value in os.environ.items() if name not in ours} | more


@contextmanager
def running_server(model, arguments, log_path, python=sys.executable, **options):
    """Run `vllm serve` with the plugin on a free loopback port, and yield an OpenAI client for it."""
    import openai

    # Nothing puts the environment's scripts on PATH.
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, "--quantization", "mixedq", *arguments]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with log_path.open("w") as log:
        server = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **{"env": user_environment()} | options,
        )
    try:
        while not _is_healthy(port):
            assert server.poll() is None, log_path.read_text()
            time.sleep(0.5)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def mixedq_gauges(client):
    """Return the `mixedq:` samples of a server's /metrics, as lists of (labels, value) by name."""
    from prometheus_client.parser import text_string_to_metric_families

    with urllib.request.urlopen(str(client.base_url.join("/metrics")), timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {
        family.name.removeprefix("mixedq:"): [(sample.labels, sample.value) for sample in family.samples]
        for family in families
        if family.name.startswith("mixedq:")
    }


def _is_healthy(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False
