"""Our part of vLLM's compile-cache key.

vLLM hashes hf_config, but not a recipe file's contents, a mapping's order, or kernels that are chosen at load.
"""

import hashlib
from typing import Any


class CompileKey(dict[str, str]):
    """A multimodal model compiles its language model under a deep copy of a sub-config. Copies share this."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompileKey":
        return self

    def attach_to(self, hf_config: Any) -> None:
        hf_config.mixedq_compile_key = self
        for value in list(vars(hf_config).values()):
            if hasattr(value, "get_text_config"):
                self.attach_to(value)

    def add(self, part: str, value: object) -> None:
        self[part] = hashlib.sha256(repr(value).encode()).hexdigest()
