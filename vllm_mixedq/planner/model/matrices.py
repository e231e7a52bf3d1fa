"""Put a `Matrix` in place of each linear layer and expert of a Transformers model, and find it on disk."""

import inspect
from typing import Any

import torch
from torch import nn

from vllm_mixedq.checkpoints.layers import usual_layer
from vllm_mixedq.planner.model import units, weights
from vllm_mixedq.planner.model.architecture import unsupported
from vllm_mixedq.planner.model.modules import (
    ExpertLayout,
    Matrix,
    PresortedExperts,
    RearrangedRows,
    RoutedExperts,
    TensorSource,
)
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.model.tensor_names import TensorNames

_EXPERT_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def is_linear(module: nn.Module) -> bool:
    """Say whether a module is a plain linear layer. A subclass with its own forward, such as a router, is not."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ in ("Conv1D", "FalconLinear")


def _experts_class(module: Any) -> type[RoutedExperts | PresortedExperts] | None:
    """Return what can stand in for a module of stacked experts, or None if it is another module."""
    if hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated"):
        return RoutedExperts
    is_stack = module._parameters.keys() == {"gate_up_proj", "down_proj"} and hasattr(module, "act_fn")
    return PresortedExperts if is_stack and len(inspect.signature(module.forward).parameters) == 1 else None


class MatrixFinder:
    """Replaces the matrices of one model, a layer at a time."""

    def __init__(self, files: ModelFiles, network: Any, config: Any, names: TensorNames) -> None:
        self._files, self._network, self._config, self._names = files, network, config, names
        self._tensors = files.checkpoint.tensors

    def replace_in(self, layer: nn.Module, prefix: str, layer_idx: int) -> list[units.Unit]:
        """Replace the linear layers and experts of the decoder layer at `prefix`, and return their units."""
        linears: dict[str, Matrix] = {}
        experts: list[units.Unit] = []
        for leaf, module in list(layer.named_modules()):
            path = f"{prefix}.{leaf}"
            if is_linear(module) and self._names.is_converted(f"{path}.weight"):
                layer.set_submodule(leaf, self._rearranged(module, path, linears))
            elif is_linear(module):
                linears[path] = self.matrix_for(module, path)
                layer.set_submodule(leaf, linears[path])
            elif kind := _experts_class(module):
                name, matrices = self._expert_matrices(kind.layout_of(module), module, path)
                layer.set_submodule(leaf, kind(module, matrices))
                experts += units.expert_units(name, matrices, layer_idx, self._tensors)
        self._add_unbuilt_shards(linears)
        return units.linear_units(linears, layer_idx, self._tensors, self._config) + experts

    def matrix_for(self, module: Any, path: str, tied_to: TensorSource | None = None) -> Matrix:
        """Return the matrix of a linear layer or an embedding."""
        is_transposed = not isinstance(module, nn.Linear | nn.Embedding)
        rows, cols = module.weight.shape[::-1] if is_transposed else module.weight.shape
        name = self._names.modules.get(path, path) if tied_to else self._module_on_disk(path)
        source = tied_to or TensorSource(name, f"{name}.weight", is_transposed)
        return Matrix(name, rows, cols, source, getattr(module, "bias", None) is not None)

    def _module_on_disk(self, path: str) -> str:
        if path not in self._names.modules:
            raise self._names.missing(f"{path}.weight")
        return self._names.modules[path]

    def _add_unbuilt_shards(self, linears: dict[str, Matrix]) -> None:
        """Add what vLLM fuses with these matrices and Transformers skips, such as K and V where they are shared."""
        known = {matrix.name for matrix in linears.values()}
        for matrix in list(linears.values()):
            for shard in usual_layer(matrix.name, self._tensors).shards:
                if shard.name not in known and shard.name in self._tensors:
                    known.add(shard.name)
                    linears[shard.name] = weights.matrix_on_disk(self._files, shard.name)

    def _rearranged(self, module: Any, path: str, linears: dict[str, Matrix]) -> RearrangedRows:
        """Return the stand-in for a linear layer that is cut or joined from others, and add those to `linears`."""
        key = f"{path}.weight"
        names = [source.removesuffix(".weight") for source in self._names.sources(key)]
        if not all(name in self._tensors for name in names):
            raise self._names.rearranged(key)
        for number, name in enumerate(names):
            if name not in linears:
                linears[name] = weights.matrix_on_disk(self._files, name)
                if linears[name].bias is not None:
                    self._names.tensors[f"{path}.matrices.{number}.bias"] = f"{name}.bias"
        matrices = [linears[name] for name in names]
        # Converting the rows' numbers in place of their values shows where each row goes.
        heights = [matrix.rows for matrix in matrices]
        numbers = dict(zip(self._names.sources(key), torch.arange(sum(heights))[:, None].split(heights), strict=True))
        rows = self._names.convert(key, numbers.__getitem__)
        if rows.shape != (module.out_features, 1) or any(matrix.cols != module.in_features for matrix in matrices):
            raise self._names.rearranged(key)
        return RearrangedRows(matrices, rows[:, 0])

    def _expert_matrices(self, layout: ExpertLayout, stacked: Any, path: str) -> tuple[str, list[list[Matrix]]]:
        """Return the name of a layer's experts, and each one's matrices."""
        count, hidden, inner = stacked.down_proj.shape
        hidden, inner = (inner, hidden) if layout.is_transposed else (hidden, inner)
        own = slice(0 if layout.has_gate else 1, None)
        shapes = [(inner, hidden), (inner, hidden), (hidden, inner)][own]
        halves = [(0, inner, 1), (inner, 2 * inner, 1)]
        halves = (halves if layout.is_concatenated else [(0, 2 * inner, 2), (1, 2 * inner, 2)])[: len(shapes) - 1]
        modules = self._names.modules
        leaves = next((names[own] for names in _EXPERT_LEAVES if f"{path}.0.{names[-1]}" in modules), None)
        experts = []
        if leaves is not None:
            name = modules[f"{path}.0.{leaves[-1]}"].rsplit(".", 2)[0]
            for number in range(count):
                places: list[tuple[str, tuple[int, int, int] | None]]
                if fused := modules.get(f"{path}.{number}.gate_up_proj"):
                    places = [(fused, rows) for rows in halves]
                else:
                    places = [(self._module_on_disk(f"{path}.{number}.{leaf}"), None) for leaf in leaves[:-1]]
                places.append((self._module_on_disk(f"{path}.{number}.{leaves[-1]}"), None))
                experts.append(
                    [
                        Matrix(
                            f"{name}.{number}.{leaf}" if rows else m, *shape, TensorSource(m, f"{m}.weight", rows=rows)
                        )
                        for leaf, shape, (m, rows) in zip(leaves, shapes, places, strict=True)
                    ]
                )
            return name, experts
        first, down = (
            self._stack(layout, stacked, path, leaf)
            for leaf in ("gate_up_proj" if layout.has_gate else "up_proj", "down_proj")
        )
        name = down[0].removesuffix(".weight").rpartition(".")[0].removesuffix(".experts") + ".experts"
        stacks = [*((*first, rows) for rows in halves), (*down, (0, hidden, 1))]
        for number in range(count):
            sources = [
                TensorSource(tensor.removesuffix(".weight"), tensor, is_transposed, number, rows)
                for tensor, is_transposed, rows in stacks
            ]
            triples = zip(_EXPERT_LEAVES[0][own], shapes, sources, strict=True)
            experts.append([Matrix(f"{name}.{number}.{leaf}", *shape, source) for leaf, shape, source in triples])
        return name, experts

    def _stack(self, layout: ExpertLayout, stacked: Any, path: str, leaf: str) -> tuple[str, bool]:
        """Return the name that a stack of experts has in 16 bits, and whether each matrix in it is `[K, N]`."""
        key, tensors = f"{path}.{leaf}", self._names.tensors
        if f"{key}_blocks" in tensors:
            return tensors[f"{key}_blocks"].removesuffix("_blocks"), False
        if name := tensors.get(key) or tensors.get(f"{key}.weight"):
            # Transformers transposes a stack whose shape shows that it must.
            info, (_, *shape) = self._files.tensors.get(name), getattr(stacked, leaf).shape
            is_swapped = info is not None and list(info.shape[1:]) == shape[::-1] != shape
            return name, layout.is_transposed != is_swapped
        parent = path.rpartition(".")[0]
        is_stack = (
            len(info.shape) > 2
            for k, name in tensors.items()
            if k.startswith(f"{parent}.") and (info := self._files.tensors.get(name))
        )
        if not any(k.startswith(f"{path}.") and k.endswith("_proj") for k in tensors) and any(is_stack):
            raise unsupported(self._files, self._network, "its experts are stored in a layout of their own")
        raise self._names.missing(key)
