"""The child process: it reads a task from each line of its input, and writes a line of results."""

import json
import os
import pkgutil
import sys
import traceback
from typing import Any

from benchmarks.gpu.journal import LEFT_OUT, PASSED, RAISED, LeftOut, Record


def attempt(function: str, arguments: dict[str, Any]) -> Record:
    try:
        result = {"status": PASSED, **pkgutil.resolve_name(function)(**arguments)}
        # A fault shows only once the device is waited for, and must be blamed on the task that caused it.
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except LeftOut as reason:
        return {"status": LEFT_OUT, "detail": str(reason)}
    except Exception as failure:
        traceback.print_exc()
        lines = str(failure).strip().splitlines() or [""]
        return {"status": RAISED, "detail": f"{type(failure).__name__}: {lines[0][:300]}"}
    return result


def main() -> None:
    # The pipes get descriptors of their own, so that whatever a task prints goes to the log.
    with open(os.dup(0)) as requests, open(os.dup(1), "w") as results, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        for request in map(json.loads, requests):
            print(f"--- {request['name']}", flush=True)
            print(json.dumps(attempt(request["function"], request["arguments"])), file=results, flush=True)


if __name__ == "__main__":
    main()
