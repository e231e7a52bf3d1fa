"""Our part of vLLM's compile-cache key.

vLLM hashes hf_config, but not a recipe file's contents, a mapping's order, or kernels that are chosen at load.
"""

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class CompileKey(dict[str, str]):
    """Hashes of what shapes a compiled graph, kept on `hf_config` so that vLLM hashes them in turn.

    A multimodal model compiles its language model under a deep copy of a sub-config, so copies share this object.
    """

    def __deepcopy__(self, memo: dict[int, object]) -> "CompileKey":
        return self

    def attach_to(self, hf_config: "PretrainedConfig") -> None:
        hf_config.mixedq_compile_key = self
        for value in list(vars(hf_config).values()):
            if hasattr(value, "get_text_config"):
                self.attach_to(value)

    def add(self, part: str, value: object) -> None:
        self[part] = hashlib.sha256(repr(value).encode()).hexdigest()
