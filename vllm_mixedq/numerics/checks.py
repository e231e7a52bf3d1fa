"""Checks on a checkpoint's values. Reading a GPU's verdict makes the host wait, so a layer's are read together."""

import torch
from torch import Tensor

from vllm_mixedq.errors import CheckpointError


class Checks:
    """Deferred checks: flags on the device, each with the message to raise if it is set."""

    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._problems: list[str] = []

    def add(self, is_wrong: Tensor, problem: str) -> None:
        self._flags.append(is_wrong)
        self._problems.append(problem)

    def raise_first(self) -> None:
        """Raise the first problem that was found, if any, and clear the list."""
        flags, problems, self._flags, self._problems = self._flags, self._problems, [], []
        if flags and (stacked := torch.stack(flags)).any():
            raise CheckpointError(problems[int(stacked.int().argmax())])


def refuse_if(is_wrong: Tensor, problem: str, checks: Checks | None) -> None:
    """Raise `problem` if the flag is set. A flag on a GPU is deferred to `checks`, if that is given."""
    if checks is not None and not is_wrong.is_cpu:
        checks.add(is_wrong, problem)
    elif is_wrong:
        raise CheckpointError(problem)
