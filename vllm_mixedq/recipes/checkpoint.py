"""How each layer of a checkpoint is stored, from its config and, where they are at hand, its tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.errors import CheckpointError
from vllm_mixedq.recipes import roles
from vllm_mixedq.recipes.documents import Document
from vllm_mixedq.recipes.formats import read_format
from vllm_mixedq.recipes.formats.base import UNQUANTIZED, Reader, plain_storage
from vllm_mixedq.recipes.headers import TensorIndex, TensorInfo
from vllm_mixedq.recipes.storage import Storage, why_not_16_bit, why_not_stored_as
from vllm_mixedq.recipes.values import Value
from vllm_mixedq.schemes import schema

DAMAGED = "The checkpoint is damaged or mislabelled: download it again, or restore its own config."

# FP8 tensors say what they are, so a config need not mention them.
_SELF_DESCRIBING = (
    plain_storage(schema.FP8_TENSOR, schema.FP8_STATIC),
    plain_storage(schema.FP8_TENSOR, schema.FP8_TOKEN),
    plain_storage(schema.FP8_CHANNEL, schema.FP8_TOKEN),
    plain_storage(schema.FP8_BLOCK, schema.FP8_G128),
)


@dataclass
class Checkpoint:
    reader: Reader | None = None
    tensors: TensorIndex = field(default_factory=TensorIndex)

    @property
    def is_quantized(self) -> bool:
        return self.reader is not None

    def storage_of(
        self, names: tuple[str, ...], fused_names: tuple[str, ...], shape: tuple[int, int] | None
    ) -> Storage | None:
        """Return how the module `names[0]` is stored, or None for 16 bits. `shape` is its `(N, K)` if known."""
        module = names[0]
        claim = self.reader.claim(names) if self.reader else UNQUANTIZED
        tensors = self.tensors.tensors_of(module)
        if tensors is None:
            is_tied_head = bool(self.tensors) and roles.is_head(*names)
            if is_tied_head or (not claim.is_named and self._is_probably_skipped(names, fused_names)):
                return None
            return claim.storage
        problem = why_not_16_bit(module, tensors)
        if claim.storage is None:
            return None if problem is None else self._decided_by_tensors(module, tensors, shape, problem)
        if problem is None and not claim.is_named:
            return None
        if problem := why_not_stored_as(claim.storage, module, tensors, shape):
            raise CheckpointError(f"{problem}. {DAMAGED}")
        return claim.storage.settled(tensors)

    def _is_probably_skipped(self, names: tuple[str, ...], fused_names: tuple[str, ...]) -> bool:
        if roles.is_usually_16_bit(*names):
            return True
        return self.reader is not None and self.reader.claim(names + fused_names).storage is None

    def _decided_by_tensors(
        self, module: str, tensors: Mapping[str, TensorInfo], shape: tuple[int, int] | None, problem: str
    ) -> Storage:
        def fitting(storages: Iterable[Storage]) -> list[Storage]:
            return [s for s in dict.fromkeys(storages) if not why_not_stored_as(s, module, tensors, known_shape)]

        weight = tensors.get("weight")
        is_fp8_matrix = weight is not None and weight.dtype.startswith("F8") and len(weight.shape) == 2
        known_shape = (weight.shape[0], weight.shape[1]) if weight and is_fp8_matrix and not shape else shape
        mentioned = fitting(self.reader.storages() if self.reader else ())
        if len({storage.weight for storage in mentioned}) > 1:
            raise CheckpointError(f"{problem}, and the config does not say which of its schemes that is. {DAMAGED}")
        if found := mentioned or fitting(_SELF_DESCRIBING):
            return found[0].settled(tensors)
        raise CheckpointError(
            f"{problem}, but the config has it in 16 bits, and it has no scales of a known scheme. {DAMAGED}"
        )


def read_quantization(model_config: Mapping[str, Any], source: str = "config.json") -> Reader | None:
    """Return the reader for the quantization config inside a model's config, if it has one."""
    root = Value(Document(source, model_config), model_config, error_type=CheckpointError)
    for holder in (root, root["text_config"]):
        if config := holder["quantization_config"] or holder["compression_config"]:
            return read_format(config, holder)
    return None
