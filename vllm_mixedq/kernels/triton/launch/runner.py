"""A planned launch, and running it: compiled on a GPU, interpreted on a CPU."""

from typing import Any, NamedTuple

import torch


class TritonLaunch(NamedTuple):
    """One kernel launch, ready to run, interpret or compile."""

    function: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu"


def run(launch: TritonLaunch, device: torch.device) -> None:
    if is_interpreted(device):
        from vllm_mixedq.kernels.triton.emulation.interpreter import interpret

        interpret(launch.function, launch.grid, launch.arguments)
    else:
        with torch.cuda.device(device):
            launch.function[launch.grid](**launch.arguments)
