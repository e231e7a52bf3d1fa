"""Map the names that vLLM gives layers back to the checkpoint's names.

Rules are never rewritten, since a regex cannot be: each layer is given all its names instead.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.checkpoints.layers import USUAL_FUSIONS, sibling

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

# A mapper's keys are parts of tensor names, and often end in a dot, which a module's name lacks.
_TENSOR = ".weight"
_TABLE_OUTSIDE_LAYERS = re.compile(r"(?!.*\.\d+\.).*(embed|head)\w*")
_EXPERTS = re.compile(r"(?P<layer>.*\.\d+\.)(?P<block>\w+)(?P<rest>\.experts(\..*)?)")
_EMBEDDING_OF_A_LAYER = re.compile(r"(?P<root>.*)\.layers\.\d+(?P<leaf>\.embed_tokens)")
_DRAFT_ROOT = re.compile(r"\.(?=mtp)")


class CheckpointNames:
    """The names of one model's modules, from its `WeightsMapper`s and its checkpoint's tensors."""

    def __init__(self, tensors: TensorIndex) -> None:
        self._tensors = tensors
        self._mappers: list[WeightsMapper] = []
        self._on_disk: dict[str, str] = {}

    @functools.cached_property
    def _tables(self) -> dict[str, str]:
        """The checkpoint's embeddings and heads by their last component, where that tells them apart."""
        tables = [module for module in self._tensors.modules if _is_table(module)]
        counts = Counter(module.rpartition(".")[2] for module in tables)
        return {leaf: module for module in tables if counts[leaf := module.rpartition(".")[2]] == 1}

    @functools.cached_property
    def _expert_blocks(self) -> dict[str, str]:
        """The block that holds each decoder layer's experts on disk. MiniMax-M2's prefixes call it otherwise."""
        return {match["layer"]: match["block"] for match in map(_EXPERTS.fullmatch, self._tensors.modules) if match}

    def search_under_other_roots(self) -> None:
        """Also find modules by their names from `mtp` on, since vLLM builds a draft model with no prefix."""
        for module in self._tensors.modules:
            for root in _DRAFT_ROOT.finditer(module):
                self._on_disk.setdefault(module[root.end() :], module)
            # DeepSeek's draft loads its layer's copy of the embedding, whatever the target's is stored as.
            if match := _EMBEDDING_OF_A_LAYER.fullmatch(module):
                self._on_disk.setdefault(match["root"] + match["leaf"], module)

    def add_mapper(self, mapper: WeightsMapper) -> None:
        """Add a model's `WeightsMapper`. The outermost model's is added first, and takes precedence."""
        if any(mapper == known for known in self._mappers):
            return
        self._mappers.append(mapper)
        for module in self._tensors.modules:
            self._on_disk.setdefault(_mapped(mapper, module), module)

    def names_of(self, name: str) -> tuple[str, ...]:
        """Return every name of one of vLLM's modules, the checkpoint's first."""
        origins = [origin for mapper in self._mappers for origin in _origins(mapper, name)]
        is_unmapped = not self._mappers or _mapped(self._mappers[0], name) == name
        names = [name, *origins] if is_unmapped else [*origins, name]
        # With no tensors to ask, Transformers' own root is the likeliest.
        names.sort(key=lambda candidate: not candidate.startswith("model."))
        # Some models add or drop their root, as GPT-2 does `transformer.`, in code and not in a mapper.
        guesses = [self._on_disk.get(name, name), *names, name.partition(".")[2], f"model.{name}"]
        guesses.append(self._tables.get(name.rpartition(".")[2], "") if _is_table(name) else "")
        if match := _EXPERTS.fullmatch(name):
            layers = (origin.removesuffix(match["block"] + match["rest"]) for origin in names)
            guesses += [
                layer + self._expert_blocks[layer] + match["rest"] for layer in layers if layer in self._expert_blocks
            ]
        confirmed = [guess for guess in guesses if guess and guess in self._tensors]
        return tuple(dict.fromkeys([*confirmed[:1], *names]))

    def shard_names(self, name: str, num_shards: int, fusions: Mapping[str, Sequence[str]]) -> tuple[list[str], bool]:
        """Return vLLM's name for each shard of a layer, and whether the checkpoint stores the layer whole."""
        leaf = name.rpartition(".")[2]
        listed = list(fusions.get(leaf, ()))
        leaves = listed if len(listed) > 1 else list(USUAL_FUSIONS.get(leaf, ()))
        if num_shards == 1 or not 1 < len(leaves) <= num_shards:
            return [name] * num_shards, False
        # One tensor can fill several shards, as `in_proj_qkv` does.
        wide = next((index for index, shard in enumerate(leaves) if "qkv" in shard), 0)
        leaves[wide : wide + 1] = [leaves[wide]] * (num_shards - len(leaves) + 1)
        is_fused_on_disk = self.names_of(name)[0] in self._tensors or listed == [leaf]
        return [sibling(name, shard) for shard in leaves], is_fused_on_disk


def _is_table(name: str) -> bool:
    """Say whether this is the language model's embedding or head, which many models build with no prefix."""
    if not _TABLE_OUTSIDE_LAYERS.fullmatch(name):
        return False
    protection = roles.protection_of(name)
    return protection is not None and protection.kind in (roles.LayerKind.EMBEDDING, roles.LayerKind.HEAD)


def _mapped(mapper: WeightsMapper, name: str) -> str:
    return (mapper.map_name(name + _TENSOR) or name).removesuffix(_TENSOR)


def _origins(mapper: WeightsMapper, name: str) -> list[str]:
    """Return the checkpoint names that `mapper` maps to `name`, by undoing each renaming that could apply."""
    keys = [name + _TENSOR]
    keys += [
        old + key[len(new) :]
        for key in keys
        for old, new in mapper.orig_to_new_prefix.items()
        if new is not None and key.startswith(new)
    ]
    for old, new in reversed(list(mapper.orig_to_new_substr.items())):
        keys += [key.replace(new, old, 1) for key in keys[:64] if new and new in key]
    origins = (key.removesuffix(_TENSOR) for key in keys[1:])
    return [origin for origin in origins if _mapped(mapper, origin) == name]
