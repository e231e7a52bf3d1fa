"""The one memory model, which `explain` and `plan` share."""

from vllm_mixedq.engine.tools.memory.model import MemoryModel

__all__ = ["MemoryModel"]
