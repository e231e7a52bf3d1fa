"""Transformers' model with no weights, its units, and where each of its tensors lies in the checkpoint."""

import contextlib
import copy
import math
import re
from collections import defaultdict
from dataclasses import replace

import torch
from torch import nn

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.checkpoints.storage import why_not_16_bit
from vllm_mixedq.errors import CheckpointError, MixedqError, UnsupportedError, quoted
from vllm_mixedq.planner.model import architecture, units, weights
from vllm_mixedq.planner.model.matrices import MatrixFinder, is_linear
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.model.tensor_names import TensorNames

_NUMBERED_LAYER = re.compile(r"(.*?\.\d+)\.(.*)")
_MTP_SETTING = re.compile(r"nextn|mtp")
# A tensor that is narrower than this, such as a convolution's, is not worth quantizing.
_NARROWEST_MATRIX = 64


class Skeleton:
    """Transformers' model on the meta device, with a `Matrix` in place of each linear layer."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype) -> None:
        self._files = files
        self.network, self.served_dtype = architecture.build_network(files, dtype)
        self.config = copy.copy(self.network.config.get_text_config())
        """The language model's. Of a setting that differs by layer, it gives the usual value."""
        self.config.allow_global_per_layer_attribute_access = True
        self.prefix, self.layers = architecture.decoder_layers(files, self.network)
        self.names = TensorNames(files, self.network)
        finder = MatrixFinder(files, self.network, self.config, self.names)
        # This copies a layer for each MTP layer, so it comes before the layers are changed.
        drafts = self._draft_units(finder)
        self.units: list[units.Unit] = []
        for layer_idx, layer in enumerate(self.layers):
            self.units += finder.replace_in(layer, f"{self.prefix}.{layer_idx}", layer_idx)
        self.units += drafts
        self._add_embedding_and_head(finder)
        for unit in self.units:
            for matrix in unit.matrices:
                weights.require_shape(files, matrix)

    def unsupported(self, why: str) -> UnsupportedError:
        return architecture.unsupported(self._files, self.network, why)

    def _add_embedding_and_head(self, finder: MatrixFinder) -> None:
        paths, modules = {module: path for path, module in self.network.named_modules()}, self.names.modules
        self.embedding_module = self.network.get_input_embeddings()
        if not isinstance(self.embedding_module, nn.Embedding):
            raise self.unsupported("it does not start with an embedding of tokens")
        head_module = self.network.get_output_embeddings()
        embedding_path, head_path = paths[self.embedding_module], paths.get(head_module, "")
        self.is_tied = f"{head_path}.weight" in self.network.all_tied_weights_keys
        if self.is_tied and embedding_path not in modules and head_path in modules:
            modules[embedding_path] = modules[head_path]
        self.embedding = finder.matrix_for(self.embedding_module, embedding_path)
        del self.embedding_module.weight
        self.embedding_module.weight = self.embedding.weight
        self.units.insert(0, units.lone_unit(self.embedding, embedding_path, None, roles.LayerKind.EMBEDDING))
        # An embedding model is often the base model's tensors, under the config of the model that it was trained from.
        is_base_only = embedding_path == f"{self.network.base_model_prefix}.{self.embedding.name}"
        self.has_head = bool(head_path) and (self.is_tied or head_path in modules or not is_base_only)
        if self.has_head:
            self.head = finder.matrix_for(head_module, head_path, self.embedding.source if self.is_tied else None)
            self.units.append(units.lone_unit(self.head, head_path, None, roles.LayerKind.HEAD))
        else:
            self.head = Matrix("", self.embedding.rows, self.embedding.cols, self.embedding.source)
        if head_path:
            self.network.set_submodule(head_path, self.head)

    def _draft_units(self, finder: MatrixFinder) -> list[units.Unit]:
        """Return the units of MTP layers: those on disk that are shaped like a decoder layer, and are not built."""
        own = {f"{self.prefix}.{layer_idx}" for layer_idx in range(len(self.layers))}
        unbuilt: dict[str, set[str]] = defaultdict(set)
        for path in self.names.modules:
            if (match := _NUMBERED_LAYER.fullmatch(path)) and match[1] not in own:
                unbuilt[match[1]].add(match[2])
        found: list[units.Unit] = []
        layer_idx = len(self.layers)
        for prefix, leaves in sorted(unbuilt.items()):
            if architecture.is_in_tower(prefix):
                continue
            twins = (layer for layer in reversed(self.layers) if _linear_leaves(layer) <= leaves)
            if (twin := max(twins, key=lambda layer: len(_linear_leaves(layer)), default=None)) is None:
                continue
            self._require_declared(prefix, leaves, twin)
            # One that is shaped otherwise is not ours to call damaged. It stays as stored, and `unplanned` names it.
            with contextlib.suppress(MixedqError):
                layer_units = finder.replace_in(copy.deepcopy(twin), prefix, layer_idx)
                for matrix in (matrix for unit in layer_units for matrix in unit.matrices):
                    weights.require_shape(self._files, matrix)
                found += [replace(unit, is_draft=True) for unit in layer_units]
                layer_idx += 1
        return found

    def _require_declared(self, prefix: str, leaves: set[str], twin: nn.Module) -> None:
        """Raise if a layer past the last is an ordinary one, in a model that has no MTP."""
        children = {name for name, _ in twin.named_children()}
        if prefix.rpartition(".")[0] != self.prefix or any(leaf.partition(".")[0] not in children for leaf in leaves):
            return
        settings = read_json(self._files.folder / "config.json") | self.config.to_dict()
        if not any(value for key, value in settings.items() if _MTP_SETTING.search(key)):
            raise CheckpointError(
                f"{quoted(self._files.source)} has the tensors of {quoted(prefix)}, but its config has only "
                f"{len(self.layers)} layers. Correct num_hidden_layers, or restore the model's own config."
            )

    def _outside_units(self) -> dict[str, str]:
        """Return the tensors that no unit holds, as `TensorNames.tensors` lists them."""
        held = {name for unit in self.units for m in unit.matrices for name in (m.source.tensor, f"{m.name}.weight")}
        stacks = {m.source.module for unit in self.units for m in unit.matrices if m.source.expert is not None}
        held |= {name for stack in stacks for name in weights.tensor_names(self._files, stack).values()}
        return {key: name for key, name in self.names.tensors.items() if name not in held}

    def _shape(self, name: str) -> tuple[int, ...]:
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and why_not_16_bit(module, self._files.checkpoint.tensors.modules[module]):
            return weights.shape_on_disk(self._files, module)
        return self._files.tensors[name].shape

    def num_other_weights(self) -> int:
        """Return the number of weights in no unit: norms, biases, towers, and the rest of MTP layers."""
        built = {key for key, _ in self.network.named_parameters()}
        layers = tuple(f"{self.prefix}.{layer_idx}." for layer_idx in range(len(self.layers)))
        # A decoder layer's tensors that Transformers does not build are such as stored masks, which nothing loads.
        unbuilt = (
            name for key, name in self._outside_units().items() if key not in built and not key.startswith(layers)
        )
        return sum(p.numel() for p in self.network.parameters()) + sum(math.prod(self._shape(n)) for n in unbuilt)

    def unplanned(self) -> list[str]:
        """Return the language model's matrices that are in no unit, and that a catch-all rule would not spare."""
        return [
            name
            for name in self._outside_units().values()
            if len(shape := self._shape(name)) > 1
            and min(shape[-2:]) >= _NARROWEST_MATRIX
            and not name.endswith("bias")
            and roles.protection_of(name.removesuffix(".weight")) is None
        ]


def _linear_leaves(layer: nn.Module) -> set[str]:
    return {leaf for leaf, module in layer.named_modules() if is_linear(module)}
