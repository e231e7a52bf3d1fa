"""The process that tries kernels, so that a fault or a hang takes only it down. `runner` starts it."""

import sys
from multiprocessing.connection import Connection

READY, ALIVE, NO_CONTEXT = "ready", "alive", "no context"


def serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()
    import torch

    from vllm_mixedq.kernels.race.trial import Bench

    device, num_threads, jobs = connection.recv()
    torch.set_num_threads(num_threads)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError):
        connection.send(NO_CONTEXT)
        return
    connection.send(READY)
    bench = Bench(device)
    for job in jobs:
        trial = bench.run(job, lambda: connection.send(ALIVE))
        # After a CUDA fault every call fails. Raising here ends the process, and blames the kernel that faulted.
        if device.type == "cuda":
            torch.cuda.synchronize()
        connection.send(trial)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
