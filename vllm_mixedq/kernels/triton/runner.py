"""A planned launch, and running it: compiled on a GPU, interpreted on a CPU."""

from typing import Any, NamedTuple

import torch


class Launch(NamedTuple):
    """One kernel launch, ready to run, interpret or compile."""

    function: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]


def run(launch: Launch, device: torch.device) -> None:
    if device.type == "cpu":
        from vllm_mixedq.kernels.triton.interpreter import interpret

        interpret(launch.function, launch.grid, launch.arguments)
    else:
        with torch.cuda.device(device):
            launch.function[launch.grid](**launch.arguments)
