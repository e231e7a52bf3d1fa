"""Run one kernel under `compute-sanitizer`. As a script, this is the process that the sanitizer watches."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu.journal import CRASHED, WRONG, LeftOut, Record

TOOLS = ("memcheck", "racecheck")
_FOUND_ERRORS = 86


def sanitize(run: list[Any], tool: str, sm: int, device: str) -> Record:
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    places = os.pathsep.join([os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes)])
    if (sanitizer := shutil.which("compute-sanitizer", path=places)) is None:
        raise LeftOut("compute-sanitizer is not on PATH or in CUDA_HOME")
    with tempfile.TemporaryDirectory() as folder:
        progress = Path(folder, "progress.json")
        # Libraries probe the driver with calls that are meant to fail.
        command = [sanitizer, f"--tool={tool}", f"--error-exitcode={_FOUND_ERRORS}", "--report-api-errors=no"]
        command += ["--print-limit=10", sys.executable, "-m", __name__, json.dumps([run, sm, device, str(progress)])]
        # Inside torch's cached blocks, a stray access would be a legal one.
        code = subprocess.run(command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}).returncode
        if not progress.exists():
            raise LeftOut("even torch does not run under compute-sanitizer here; see log.txt")
        result = json.loads(progress.read_text())
    return {"status": WRONG, "detail": f"{tool} found errors; see log.txt"} if code == _FOUND_ERRORS else result


def run_once(run: list[Any], sm: int, device: str) -> Record:
    """The operands and the reference are made on the CPU, so that the sanitizer sees little but our kernel."""
    import torch
    from torch.utils._pytree import tree_map_only

    from benchmarks.gpu.lineup import candidate_for, case_of, run_from
    from vllm_mixedq.kernels.autotune.candidates import OwnKernel
    from vllm_mixedq.kernels.autotune.trial import why_wrong
    from vllm_mixedq.numerics.stacks import map_tensors
    from vllm_mixedq.numerics.weights import QuantizedWeight
    from vllm_mixedq.schemes.kernel_support import REFERENCE

    (layer, kernel, tokens), cpu, on = run_from(run), torch.device("cpu"), torch.device(device)
    case = case_of(layer, sm)
    weight, x = case.sample_weight(cpu), case.sample_input(tokens, cpu)
    moved = tree_map_only(QuantizedWeight, lambda one: map_tensors(one, lambda tensor: tensor.to(on)), weight)
    actual = candidate_for(kernel, case, on).prepare(case, moved).multiply(x.to(on), None).cpu()
    problem = why_wrong(actual, OwnKernel(REFERENCE).prepare(case, weight).multiply(x, None), case.tolerance)
    return {"status": WRONG, "detail": problem} if problem else {}


def main() -> None:
    import torch

    from benchmarks.gpu.worker import attempt

    run, sm, device, progress = json.loads(sys.argv[1])
    # Some virtual machines refuse the sanitizer. That must not be blamed on a kernel of ours.
    torch.ones(1, device=device).cpu()
    Path(progress).write_text(json.dumps({"status": CRASHED, "detail": "its process died; see log.txt"}))
    result = attempt("benchmarks.gpu.sanitizing:run_once", {"run": run, "sm": sm, "device": device})
    Path(progress).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
