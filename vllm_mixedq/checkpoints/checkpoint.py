"""How each layer of a checkpoint is stored, from its config and, where they are at hand, its tensors."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.formats import read_format
from vllm_mixedq.checkpoints.formats.base import UNQUANTIZED, Claim, Reader, plain_storage
from vllm_mixedq.checkpoints.headers import TensorIndex, TensorInfo
from vllm_mixedq.checkpoints.kv_cache import StoredCache
from vllm_mixedq.checkpoints.layers import Layer, Shard
from vllm_mixedq.checkpoints.storage import StockOnly, Storage, is_plain, why_not_16_bit, why_not_stored_as
from vllm_mixedq.documents.files import ConfigDocument
from vllm_mixedq.documents.values import Value
from vllm_mixedq.errors import CheckpointError, UnsupportedError, printable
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
    """A checkpoint's quantization config, if it has one, and its tensors' headers, if they are at hand."""

    reader: Reader | None = None
    tensors: TensorIndex = field(default_factory=TensorIndex)

    @property
    def is_quantized(self) -> bool:
        return self.reader is not None

    @property
    def cache(self) -> StoredCache:
        """The KV-cache types that it asks for."""
        return self.reader.cache if self.reader else StoredCache()

    def storages_of(self, layer: Layer, *, allows_stock_only: bool) -> list[Storage | StockOnly | None]:
        """Return how each shard is stored. Without `allows_stock_only`, one that only stock vLLM reads is an error."""
        may_be_tied = layer.kind in (roles.LayerKind.EMBEDDING, roles.LayerKind.HEAD)
        if may_be_tied and self.tensors and layer.names_on_disk(layer.shards[0])[0] not in self.tensors:
            return [None]
        rows: Counter[tuple[str, ...]] = Counter()
        for shard in layer.shards:
            rows[layer.names_on_disk(shard)] += shard.rows or 0

        def storage_of(names: tuple[str, ...]) -> Storage | StockOnly | None:
            if allows_stock_only and (stock_only := self.stock_only(names, layer.fused_names)):
                return stock_only
            # A stack's shape is checked at load, once vLLM has cut it into experts and transposed it if need be.
            shape = (rows[names], layer.cols) if layer.cols and not layer.is_stacked else None
            return self.storage_of(names, layer.fused_names, shape)

        by_name = {shard.name: shard for shard in reversed(layer.shards)}
        sources = [layer.names_on_disk(by_name.get(shard.filled_from or "", shard)) for shard in layer.shards]
        storages = {names: storage_of(names) for names in dict.fromkeys(sources)}
        return [storages[names] for names in sources]

    def bytes_per_rank(self, layer: Layer, shard: Shard) -> int:
        """Return the bytes of a shard's stored tensors that one rank holds, or 0 where that is not known."""
        name = layer.names_on_disk(shard)[0]
        tensors = self.tensors.tensors_of(name)
        if not (tensors and layer.cols and layer.local_cols and shard.rows):
            return 0
        is_shared = shard.stored_in or layer.is_fused_on_disk
        rows = sum(s.rows or 0 for s in layer.shards if layer.names_on_disk(s)[0] == name) if is_shared else shard.rows
        size = sum(info.nbytes for info in tensors.values())
        return size * (shard.local_rows or 0) * layer.local_cols // (rows * layer.cols)

    def stock_only(self, names: tuple[str, ...], fused_names: tuple[str, ...]) -> StockOnly | None:
        """Return why only stock vLLM's method can load the module `names[0]`, or None if we read it."""
        if self.reader is None or not self.reader.left_to_stock:
            return None
        claim = self.reader.claim(names)
        stored = claim.storage
        tensors = self.tensors.tensors_of(names[0])
        if tensors is None:
            is_16_bit = self._is_absent_or_skipped(names, fused_names, claim)
            return stored if isinstance(stored, StockOnly) and not is_16_bit else None
        if isinstance(stored, StockOnly):
            return stored if claim.is_named or not is_plain(tensors) else None
        if stored is None and why_not_16_bit(names[0], tensors):
            # The config excludes the layer, by rules that we may not know, and yet it is quantized.
            candidates = (*self.reader.storages(), *_SELF_DESCRIBING)
            return None if _fitting(candidates, names[0], tensors, None) else self.reader.left_to_stock[0]
        return None

    def storage_of(
        self, names: tuple[str, ...], fused_names: tuple[str, ...], shape: tuple[int, int] | None
    ) -> Storage | None:
        """Return how the module `names[0]` is stored, or None for 16 bits. `shape` is its `(N, K)` if known."""
        module = names[0]
        if stock_only := self.stock_only(names, fused_names):
            raise UnsupportedError(
                f"{printable(module)} is stored as {stock_only.name}, which only stock vLLM's own method can load: "
                f"{stock_only.reason}. Serve it as stored on a GPU, or start from the 16-bit model."
            )
        claim = self.reader.claim(names) if self.reader else UNQUANTIZED
        if isinstance(claim.storage, StockOnly):
            return None
        tensors = self.tensors.tensors_of(module)
        if tensors is None:
            return None if self._is_absent_or_skipped(names, fused_names, claim) else claim.storage
        problem = why_not_16_bit(module, tensors)
        if claim.storage is None:
            return None if problem is None else self._decided_by_tensors(module, tensors, shape, problem)
        if problem is None and not claim.is_named and not claim.storage.has_codes_among(tensors):
            return None
        if problem := why_not_stored_as(claim.storage, module, tensors, shape):
            # A blanket default is our guess at which of the config's schemes the layer has.
            others = (
                [] if claim.is_named or not self.reader else _fitting(self.reader.storages(), module, tensors, shape)
            )
            if len({storage.weight for storage in others}) == 1:
                return others[0].with_tensors(tensors)
            raise CheckpointError(f"{problem}. {DAMAGED}")
        return claim.storage.with_tensors(tensors)

    def _is_absent_or_skipped(self, names: tuple[str, ...], fused_names: tuple[str, ...], claim: Claim) -> bool:
        """Say whether a module whose tensors are not at hand is a tied head, or probably left in 16 bits."""
        if self.tensors and roles.is_head(*names):
            return True
        if claim.is_named or claim.holds_without_tensors:
            return False
        if roles.is_usually_16_bit(*names):
            return True
        return self.reader is not None and self.reader.claim(names + fused_names).storage is None

    def _decided_by_tensors(
        self, module: str, tensors: Mapping[str, TensorInfo], shape: tuple[int, int] | None, problem: str
    ) -> Storage:
        """Return the one storage that fits a quantized module which the config has in 16 bits."""
        mentioned = _fitting(self.reader.storages() if self.reader else (), module, tensors, shape)
        if len({storage.weight for storage in mentioned}) > 1:
            raise CheckpointError(f"{problem}, and the config does not say which of its schemes that is. {DAMAGED}")
        if found := mentioned or _fitting(_SELF_DESCRIBING, module, tensors, shape):
            return found[0].with_tensors(tensors)
        raise CheckpointError(
            f"{problem}, but the config has it in 16 bits, and it has no scales of a known scheme. {DAMAGED}"
        )


def _fitting(
    storages: Iterable[Storage], module: str, tensors: Mapping[str, TensorInfo], shape: tuple[int, int] | None
) -> list[Storage]:
    """Return the storages that the module's tensors do not contradict."""
    weight = tensors.get("weight")
    if shape is None and weight is not None and weight.dtype.startswith("F8") and len(weight.shape) == 2:
        shape = weight.shape[0], weight.shape[1]
    return [storage for storage in dict.fromkeys(storages) if not why_not_stored_as(storage, module, tensors, shape)]


def read_quantization(model_config: Mapping[str, Any], source: str = "config.json") -> Reader | None:
    """Return the reader for the quantization config inside a model's config, if it has one."""
    root = Value(ConfigDocument(source, model_config), model_config, error_type=CheckpointError)
    for holder in (root, root["text_config"]):
        if config := holder["quantization_config"] or holder["compression_config"]:
            return read_format(config, holder)
    return None
