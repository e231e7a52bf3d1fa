"""Where each tensor of a Transformers model lies in its checkpoint, by Transformers' own conversion rules."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.storage import why_not_16_bit
from vllm_mixedq.errors import CheckpointError, MixedqError, quoted
from vllm_mixedq.planner.model.architecture import is_in_tower, unsupported
from vllm_mixedq.planner.model.source.files import ModelFiles

_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")


class TensorNames:
    """Maps a key, which is a tensor's name in the Transformers model, to the checkpoint."""

    def __init__(self, files: ModelFiles, network: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        self._files, self._network = files, network
        steps = get_model_conversion_mapping(network)
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._converters = {pattern: step for step in converters for pattern in step.source_patterns}
        paths, root = {path for path, _ in network.named_modules()}, network.base_model_prefix
        self.tensors: dict[str, str] = {}
        """Each key's name on disk. A quantized module is listed as if it had a 16-bit weight."""
        self._sources: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name in _16_bit_names(files):
            renamed, _ = rename_source_key(name, renamings, [])
            spellings = renamed, name, f"{root}.{renamed}", renamed.removeprefix(f"{root}.")
            key = next((key for key in spellings if _module_of(key) in paths), renamed)
            self.tensors[key] = name
            if ".experts." not in key and not is_in_tower(key):
                target, pattern = rename_source_key(key, [], converters)
                if pattern:
                    self._sources[target].append((pattern, name))
        self.modules = {key.rpartition(".")[0]: name.rpartition(".")[0] for key, name in self.tensors.items()}
        """Each module's name on disk, by its path."""
        self._first_targets = {key: first for first in self._sources for key in self._targets(first)}

    def is_converted(self, key: str) -> bool:
        """Say whether Transformers computes a tensor as it loads, such as by cutting or joining others."""
        return key in self._first_targets

    def sources(self, key: str) -> list[str]:
        """Return the tensors on disk from which a converted one is computed."""
        return [name for _, name in self._sources[self._first_targets[key]]]

    def convert(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        """Return a converted tensor. `read` gives each of its sources."""
        first = self._first_targets[key]
        converter = copy.deepcopy(self._converters[self._sources[first][0][0]])
        for pattern, name in self._sources[first]:
            converter.add_tensor(first, name, pattern, read(name))
        try:
            result = converter.convert(first, model=self._network, config=self._network.config)[key]
        except (RuntimeError, ValueError, KeyError, IndexError):
            raise self.rearranged(key) from None
        return result if isinstance(result, Tensor) else torch.cat(result)

    def rearranged(self, key: str) -> MixedqError:
        """Return the error for a converted tensor that cannot be traced back to the checkpoint."""
        why = f"Transformers rearranges {quoted(self.sources(key)[0])} as it loads it"
        return unsupported(self._files, self._network, why)

    def missing(self, key: str) -> MixedqError:
        """Return the error for a tensor that is not in the checkpoint."""
        if self.is_converted(key):
            return self.rearranged(key)
        return CheckpointError(f"{quoted(self._files.source)} lacks the tensor {quoted(key)}. {DAMAGED}")

    def _targets(self, first: str) -> list[str]:
        """Return every key that one conversion gives. Transformers names a conversion by the first of them."""
        patterns = self._converters[self._sources[first][0][0]].target_patterns
        before, found, after = first.partition(patterns[0])
        return [before + pattern + after for pattern in patterns] if found else [first]


def _module_of(key: str) -> str:
    """Return the path of the module that holds a key. One module holds all of a layer's experts."""
    experts, count = _ONE_EXPERT.subn("", key)
    return experts if count else key.rpartition(".")[0]


def _16_bit_names(files: ModelFiles) -> list[str]:
    """Return the names that the checkpoint's tensors would have if none were quantized."""
    names: list[str] = []
    for module, tensors in files.checkpoint.tensors.modules.items():
        leaves = ["weight", *tensors.keys() & {"bias"}] if why_not_16_bit(module, tensors) else list(tensors)
        names += (f"{module}.{leaf}".removeprefix(".") for leaf in leaves)
    return names
