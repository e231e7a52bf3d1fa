"""The process that tries kernels, so that a fault or a hang takes only it down. `runner` starts it."""

import sys
from multiprocessing.connection import Connection

READY, ALIVE = "ready", "alive"


def serve(connection: Connection) -> None:
    """Run the jobs that arrive on the connection, and send back each trial, until the parent ends this process."""
    sys.path[:] = connection.recv()
    import torch

    from vllm_mixedq.kernels.autotune.trial import Bench

    device, num_threads = connection.recv()
    torch.set_num_threads(num_threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    connection.send(READY)
    bench = Bench(device)
    while True:
        trial = bench.run(connection.recv(), lambda: connection.send(ALIVE))
        # After a CUDA fault every call fails. Raising here ends the process, and blames the kernel that faulted.
        if device.type == "cuda":
            torch.cuda.synchronize()
        connection.send(trial)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
