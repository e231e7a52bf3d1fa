"""A model that runs one decoder layer at a time, with its weights read from disk when they are needed."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from vllm_mixedq.checkpoints import roles
from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.errors import CheckpointError, quoted
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.planner.model import weights
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.planner.model.modules import InputRounding, Matrix
from vllm_mixedq.planner.model.outline import Outline, UnitOutline
from vllm_mixedq.planner.model.skeleton import Skeleton
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.recipes.recipe import InputChoice, Recipe, Settings
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.targets import CPU, Target
from vllm_mixedq.utils import extras

_Call = tuple[tuple[Any, ...], dict[str, Any]]
_WEIGHTS_AS_STORED = Recipe(defaults=Settings("stored", InputChoice((None,), True)), fused="split")


@dataclass
class SampleBatch:
    """Calibration samples on their way through the decoder layers."""

    tokens: Tensor
    hidden: Tensor
    """`[samples, tokens, hidden size]`. It starts as the first layer's input."""
    calls: list[_Call]
    """What else the model passes to each layer: masks, positions and the like."""


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Model:
    """A Transformers model whose decoder layers are loaded, run and freed one at a time.

    A `layer_idx` of None stands for the modules outside the decoder layers: the embedding, the last norm and the head.
    """

    def __init__(
        self,
        source: ModelFiles | str | os.PathLike[str],
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        extras.require("accelerate")
        self.files = source if isinstance(source, ModelFiles) else ModelFiles(source)
        self.dtype = dtype
        self.device = device or default_device()
        self._skeleton = skeleton = Skeleton(self.files, dtype)
        self.network, self.config, self.layers = skeleton.network, skeleton.config, skeleton.layers
        self.embedding, self.head, self.is_tied = skeleton.embedding, skeleton.head, skeleton.is_tied
        self.units: list[Unit] = skeleton.units
        self.stored: MatrixPlans = self.resolve(self.resolver(_WEIGHTS_AS_STORED, CPU))
        """Plans that leave every weight as it is stored, and quantize no input."""
        self.plans: MatrixPlans = self.stored
        """What `load` applies."""
        self._devices: dict[int | None, torch.device] = {}
        self._returns_tuples = False

    def units_in(self, layer_idx: int | None) -> list[Unit]:
        return [unit for unit in self.units if unit.layer_idx == layer_idx]

    def outline(self) -> Outline:
        """Return the model's units and sizes, without its modules."""
        units = [UnitOutline(unit.name, unit.layer_idx, unit.layer) for unit in self.units]
        others = sum(parameter.numel() for parameter in self.network.parameters())
        # Transformers builds a multimodal model's language part alone, and vLLM its towers too.
        keys = {name: key for key, name in self._skeleton.on_disk.items()}
        built = self.network.state_dict().keys()
        unbuilt = (
            info for name, info in self.files.tensors.items() if _is_in_tower(name) and keys.get(name) not in built
        )
        others += sum(math.prod(info.shape) for info in unbuilt)
        active = getattr(self.config, "num_experts_per_tok", None) or 0
        return Outline(units, 2 * others, self.is_tied, self._skeleton.served_dtype, active)

    def resolver(self, recipe: Recipe, target: Target, *, for_export: bool = False) -> Resolver:
        return Resolver(
            recipe, self.files.checkpoint, Machine(target, target, has_stock_kernels=True), for_export=for_export
        )

    def resolve(self, resolver: Resolver) -> MatrixPlans:
        return {matrix: plans for unit in self.units for matrix, plans in unit.resolve(resolver).items()}

    def read(self, matrix: Matrix, device: torch.device | None = None) -> Tensor:
        """Return the `[N, K]` weight on disk: in its own type, or in float32 if it is quantized there."""
        owner = self.embedding if matrix is self.head and self.is_tied else matrix
        return weights.read_weight(self.files, owner, self.stored[owner][0].storage, device or self.device)

    def load(self, layer_idx: int | None, device: torch.device | None = None) -> None:
        """Read a layer's weights, and quantize them as `plans` says."""
        device = self._devices[layer_idx] = device or self.device
        for path, module in self._modules(layer_idx):
            stored = [name for name in module._buffers if f"{path}.{name}" in self._skeleton.on_disk]
            for name, old in (*module._parameters.items(), *module._buffers.items()):
                if old is not None:
                    is_read = name in module._parameters or name in stored
                    _put(module, name, (self._read_other(f"{path}.{name}", old) if is_read else old).to(device))
        for unit in self.units_in(layer_idx):
            for matrix in unit.matrices:
                if matrix is self.head and self._shares_the_embedding():
                    matrix.weight = self.embedding.weight
                else:
                    matrix.weight = weights.served_weight(self.read(matrix, device), self.plans[matrix]).to(self.dtype)
            self._set_inputs(unit, device)
        self._skeleton.embedding_module.weight = self.embedding.weight

    def _shares_the_embedding(self) -> bool:
        (head,), (embedding,) = self.plans[self.head], self.plans[self.embedding]
        return self.is_tied and (head.weight, head.rounding) == (embedding.weight, embedding.rounding)

    def move(self, layer_idx: int | None, device: torch.device) -> None:
        """Move a loaded layer. The meta device frees it."""
        for _, module in self._modules(layer_idx):
            for name, old in (*module._parameters.items(), *module._buffers.items()):
                if old is not None and (device.type != "meta" or name in module._parameters):
                    _put(module, name, old.to(device))
        is_shared = self.head.weight is self.embedding.weight
        for matrix in (matrix for unit in self.units_in(layer_idx) for matrix in unit.matrices):
            matrix.weight = self.embedding.weight if is_shared and matrix is self.head else matrix.weight.to(device)
        self._skeleton.embedding_module.weight = self.embedding.weight
        self._devices[layer_idx] = device
        if device.type == "meta":
            del self._devices[layer_idx]

    def unload(self, layer_idx: int | None) -> None:
        self.move(layer_idx, torch.device("meta"))

    def load_all(self) -> None:
        """Load every layer, which makes `network` an ordinary Transformers model."""
        for layer_idx in (None, *range(len(self.layers))):
            if layer_idx not in self._devices:
                self.load(layer_idx)

    @contextlib.contextmanager
    def loaded(self, layer_idx: int | None, device: torch.device | None = None) -> Iterator[None]:
        """Hold a layer in memory until the block ends. One that was loaded before stays so."""
        if layer_idx in self._devices:
            yield
            return
        try:
            self.load(layer_idx, device)
            yield
        finally:
            self.unload(layer_idx)

    @torch.no_grad()
    def start(self, tokens: Tensor) -> SampleBatch:
        """Embed `[samples, tokens]` ids, and record each decoder layer's arguments. Layer None must be loaded."""
        tokens = tokens.to(self._devices[None])
        for returns_tuples in (self._returns_tuples, not self._returns_tuples):
            self._returns_tuples = returns_tuples
            seen: list[tuple[Tensor, _Call]] = []
            with contextlib.suppress(ValueError, TypeError, IndexError, AttributeError, RuntimeError):
                self._without_layers(tokens, functools.partial(_record, seen), self.network.base_model)
                if len(seen) == len(self.layers) and all(hidden is seen[0][0] for hidden, _ in seen):
                    return SampleBatch(tokens, seen[0][0], [call for _, call in seen])
        # An error that has nothing to do with the layers, such as a lack of memory, is raised as it is.
        self._without_layers(tokens, lambda hidden, call: hidden, self.network.base_model)
        raise self._skeleton.unsupported("it changes its hidden states between layers")

    def run(self, layer_idx: int, batch: SampleBatch, hidden: Tensor | None = None) -> Tensor:
        """Return a loaded layer's output for `hidden`, which is by default the batch's own."""
        device = self._devices[layer_idx]
        call = batch.calls[layer_idx]
        args, kwargs = call if device == batch.tokens.device else tree_map_only(Tensor, lambda t: t.to(device), call)
        result = self.layers[layer_idx]((batch.hidden if hidden is None else hidden).to(device), *args, **kwargs)
        return result if isinstance(result, Tensor) else result[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for the last decoder layer's `[tokens, hidden size]` output. Layer None must be loaded."""
        hidden = hidden.to(self._devices[None])[:, None]
        tokens = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
        return self._without_layers(tokens, lambda _, call: hidden, self.network).logits[:, 0]

    def _without_layers(self, tokens: Tensor, stand_in: Callable[[Tensor, _Call], Tensor], network: Any) -> Any:
        """Run `network` with `stand_in` in place of each decoder layer.

        The model's own code around the layers knows their masks and the logits' scaling.
        """

        def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = stand_in(hidden_states, (args, kwargs))
            return (result, None) if self._returns_tuples else result

        for layer in self.layers:
            layer.forward = forward
        try:
            return network(input_ids=tokens, use_cache=False)
        finally:
            for layer in self.layers:
                del layer.forward

    def _modules(self, layer_idx: int | None) -> list[tuple[str, nn.Module]]:
        prefix = self._skeleton.prefix
        if layer_idx is not None:
            return list(self.layers[layer_idx].named_modules(prefix=f"{prefix}.{layer_idx}"))
        outside = self.network.named_modules(memo={self.layers})
        return [(path, module) for path, module in outside if not _is_in_tower(path)]

    def _read_other(self, key: str, like: Tensor) -> Tensor:
        """Read a tensor that is not one of the matrices, such as a norm or a bias."""
        name = self._skeleton.on_disk.get(key.removeprefix("."))
        if name is None:
            raise self._skeleton.missing(key)
        tensor = self.files.read(name)
        if tensor.shape != like.shape or (like.is_floating_point() and tensor.element_size() < 2):
            info = self.files.tensors[name]
            raise CheckpointError(
                f"{quoted(name)} is {info.dtype} {list(info.shape)}, where the model has 16-bit "
                f"{list(like.shape)}. {DAMAGED}"
            )
        if tensor.is_floating_point() and isinstance(like, nn.Parameter):
            require_finite(tensor, quoted(name))
            return tensor.to(self.dtype if key.endswith(".bias") else like.dtype)
        return tensor.to(like.dtype)

    def _set_inputs(self, unit: Unit, device: torch.device) -> None:
        """Tell each of a unit's matrices how its activations are quantized."""
        scales = [
            weights.stored_module(self.files, matrix, plan.storage, device).input_scale()
            for matrix in unit.matrices
            for plan in self.plans[matrix][:1]
            if plan.storage and plan.uses_stored_input_scale
        ]
        # As in the engine, a unit's static scale is the largest of its matrices'.
        scale = torch.stack(scales).amax(0) if scales else None
        for matrix in unit.matrices:
            parts = [
                InputRounding(
                    p.shard.rows or 0, p.input, scale if p.uses_stored_input_scale else None, p.hadamard_block
                )
                for p in self.plans[matrix]
            ]
            is_alike = len({(part.scheme, part.hadamard_block) for part in parts}) == 1
            matrix.inputs = (parts[0]._replace(rows=matrix.rows),) if is_alike else tuple(parts)


def _is_in_tower(path: str) -> bool:
    protection = roles.protection_of(path)
    return protection is not None and protection.kind is roles.LayerKind.TOWER


def _record(seen: list[tuple[Tensor, _Call]], hidden: Tensor, call: _Call) -> Tensor:
    seen.append((hidden, call))
    return hidden


def _put(module: nn.Module, name: str, tensor: Tensor) -> None:
    # Assigning a tensor would not replace a parameter that is on another device.
    if name in module._parameters:
        module._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    else:
        module._buffers[name] = tensor
