"""Candidates: the kernels, each with a launch configuration, that the autotuner tries."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.kernels.autotune.case import Prepared
from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.ops import kernel_named


@dataclass(frozen=True)
class Candidate(ABC):
    """A kernel and a launch configuration to try. It is pickled to the process that runs its trial."""

    kernel: str
    """Its name in the log and in a recipe."""
    config: Config | None = None
    keeps_16_bit_input: bool = field(default=False, kw_only=True)
    """It does not quantize its input, whatever the case's scheme, and is checked against a reference that does not."""

    @property
    def name(self) -> str:
        """Its key in the timing table."""
        return self.kernel + (f"({','.join(map(str, self.config))})" if self.config is not None else "")

    @property
    def label(self) -> str:
        """Its name in a report."""
        return self.name

    @property
    def is_stock(self) -> bool:
        """Whether it is one of vLLM's kernels."""
        return False

    @property
    def needs_check(self) -> bool:
        """Whether it must pass a trial before it serves. One that is made of checked kernels need not."""
        return True

    def concatenates(self, case: Any) -> bool:
        """Return whether it ends with a `cat`, which a compiled model could fuse into the op that follows."""
        return False

    @abstractmethod
    def prepare(self, case: Any, weight: Any) -> Prepared:
        """Return the multiplication for a `TuningCase`. `weight` is a scratch copy, which it may overwrite."""


@dataclass(frozen=True)
class OwnKernel(Candidate):
    """One of the kernels in `kernel_support.OWN_KERNELS`."""

    @property
    def label(self) -> str:
        variant = self.config and kernel_named(self.kernel).variants().get(self.config)
        return f"{self.kernel} ({variant})" if variant else self.name

    def prepare(self, case: Any, weight: Any) -> Prepared:
        return case.prepared(kernel_named(self.kernel), self.kernel, weight, self.config)
