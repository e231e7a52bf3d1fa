"""A kernel as the race sees it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from vllm_mixedq.kernels.base import Config
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.kernels.race.case import Prepared


@dataclass(frozen=True)
class Candidate(ABC):
    """Candidates are pickled to the process that tries them."""

    kernel: str
    """What the log and a recipe call it."""
    config: Config | None = None

    @property
    def name(self) -> str:
        return self.kernel + (f"({','.join(map(str, self.config))})" if self.config is not None else "")

    @property
    def is_stock(self) -> bool:
        return False

    @abstractmethod
    def prepare(self, case: Any, weight: Any) -> Prepared:
        """Take a `Problem` and a scratch copy of its sample weight, which the candidate may rewrite."""


@dataclass(frozen=True)
class OwnKernel(Candidate):
    def prepare(self, case: Any, weight: Any) -> Prepared:
        return case.prepared(kernel_named(self.kernel), self.kernel, weight, self.config)
