"""Run `mixedq plan`, `quantize` and `eval` on a random model, as a user would type them."""

import contextlib
import importlib.util
import io
import json
import math
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.gpu import ROOT
from benchmarks.gpu.journal import WRONG, LeftOut, Record
from vllm_mixedq.cli.main import main

_BITS = 5
_TEXT = ("--data", ROOT / "LICENSE", "--windows", 8, "--length", 128)


def run_commands(sizes: dict[str, int], device: str) -> Record:
    """The export must fit its budget, and be nearer to the model than plain 4-bit rounding is."""
    if missing := [name for name in ("transformers", "accelerate", "yaml") if not importlib.util.find_spec(name)]:
        raise LeftOut(f"the planner needs {' and '.join(missing)}")
    from tests.support.models import write_model

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, VLLM_CACHE_ROOT=folder):
        model = write_model(Path(folder, "model"), **sizes)
        recipe, export = Path(folder, "recipe.yaml"), Path(folder, "export")
        commands = {
            "plan": ["plan", model, "--bits", _BITS, "--rounding", "gptq", "-o", recipe],
            "quantize": ["quantize", model, "--recipe", recipe, "--rounding", "gptq", "-o", export],
            "eval": ["eval", export, "--base", model, "--json"],
            "eval_int4": ["eval", model, "--recipe", "int4_g128", "--json"],
        }
        seconds, outputs, gpu_mib = {}, {}, {}
        for name, words in commands.items():
            start = time.perf_counter()
            outputs[name] = _mixedq(*words, *_TEXT)
            seconds[name] = round(time.perf_counter() - start, 1)
            if device != "cpu":
                gpu_mib[name] = torch.cuda.max_memory_allocated() >> 20
                torch.cuda.reset_peak_memory_stats()
    planned, plain = json.loads(outputs["eval"]), json.loads(outputs["eval_int4"])
    result = {"command_seconds": seconds, "peak_gpu_mib": gpu_mib, "bits": planned["bits"]}
    result |= {"kl": planned["kl"], "int4_kl": plain["kl"]}
    if not (0 < planned["kl"] < plain["kl"] < math.inf and planned["bits"] <= _BITS):
        detail = f"KL is {planned['kl']:.3g} at {planned['bits']:.3f} bits, and {plain['kl']:.3g} for int4_g128"
        return result | {"status": WRONG, "detail": detail}
    return result


def _mixedq(*words: object) -> str:
    """Return what the command prints. All run in this process, which saves importing Transformers for each."""
    output = io.StringIO()
    with mock.patch("sys.argv", ["mixedq", *map(str, words)]), contextlib.redirect_stdout(output):
        try:
            main()
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"`mixedq {words[0]}` exited with {end.code}; see log.txt") from None
    print(output.getvalue())
    return output.getvalue()
