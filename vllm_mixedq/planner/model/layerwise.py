"""A model that runs one decoder layer at a time, with its weights read from disk when they are needed."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from vllm_mixedq.checkpoints.checkpoint import DAMAGED
from vllm_mixedq.checkpoints.kv_cache import cached_layers
from vllm_mixedq.checkpoints.storage import why_not_16_bit
from vllm_mixedq.errors import CheckpointError, UnsupportedError, quoted
from vllm_mixedq.numerics.kv_cache import rounded_cache
from vllm_mixedq.numerics.quantizer import require_finite
from vllm_mixedq.numerics.stored import info_of
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.planner.model import kv_cache, weights
from vllm_mixedq.planner.model.architecture import is_in_tower
from vllm_mixedq.planner.model.calls import LayerCalls, SampleBatch, UntraceableError
from vllm_mixedq.planner.model.modules import InputRounding, Matrix
from vllm_mixedq.planner.model.outline import Outline, UnitOutline
from vllm_mixedq.planner.model.precision import fast_dtype, fast_matmuls
from vllm_mixedq.planner.model.skeleton import Skeleton
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.recipes.recipe import InputChoice, Recipe, Settings
from vllm_mixedq.recipes.resolver import Resolver
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.kv_cache import NONE
from vllm_mixedq.schemes.targets import CPU, Target
from vllm_mixedq.utils import extras

_WEIGHTS_AS_STORED = Recipe(defaults=Settings("stored", InputChoice((None,), True)), fused="split")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Model:
    """A Transformers model whose decoder layers are loaded, run and freed one at a time.

    A `layer_idx` of None stands for the modules outside the decoder layers: the embedding, the last norm and the head.
    With a `matmul_dtype`, the decoder layers' matrices multiply in that type. Only experts are also held in it, since
    a model's own code may read any other weight.
    """

    def __init__(
        self,
        source: ModelFiles | str | os.PathLike[str],
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
        *,
        matmul_dtype: torch.dtype | None = None,
    ) -> None:
        extras.require("accelerate")
        self.files = source if isinstance(source, ModelFiles) else ModelFiles(source)
        self.dtype, self.matmul_dtype = dtype, matmul_dtype or dtype
        self.device = device or default_device()
        self._skeleton = skeleton = Skeleton(self.files, dtype)
        self.network, self.config, self.layers = skeleton.network, skeleton.config, skeleton.layers
        self.embedding, self.head, self.is_tied = skeleton.embedding, skeleton.head, skeleton.is_tied
        self.has_head = skeleton.has_head
        """Without one, `head` is in no unit, and projects on to the embedding as it is stored."""
        self.units: list[Unit] = skeleton.units
        self._units_by_layer: dict[int | None, list[Unit]] = defaultdict(list)
        for unit in self.units:
            self._units_by_layer[unit.layer_idx].append(unit)
        self.num_draft_layers = len({unit.layer_idx for unit in self.units if unit.is_draft})
        self.stored: MatrixPlans = self.resolve(self.resolver(_WEIGHTS_AS_STORED, CPU))
        """Plans that leave every weight as it is stored, and quantize no input."""
        self.plans: MatrixPlans = self.stored
        """What `load` applies."""
        self.cache_types: dict[int, str] = {}
        """What `advance` applies. A layer that is not listed has a 16-bit cache."""
        self.rounded: Mapping[Matrix, QuantizedWeight] = {}
        """Weights that `load` takes as they are, in place of rounding those on disk."""
        self._devices: dict[int | None, torch.device] = {}
        self._calls = LayerCalls(self.network if self.has_head else self.network.base_model, self.layers)
        self._outside = self._language_modules()

    @property
    def head_size(self) -> int:
        """The size of an attention head, or the usual one if the layers differ."""
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // (
            getattr(config, "num_attention_heads", 0) or 1
        )

    def units_in(self, layer_idx: int | None) -> list[Unit]:
        return self._units_by_layer.get(layer_idx, [])

    def outline(self) -> Outline:
        """Return the model's units and sizes, without its modules."""
        units = [
            UnitOutline(unit.name, unit.layer_idx, unit.layer, is_draft=unit.is_draft, is_transposed=unit.is_transposed)
            for unit in self.units
        ]
        active = getattr(self.config, "num_experts_per_tok", None) or 0
        other_bytes = 2 * self._skeleton.num_other_weights()
        return Outline(
            units, other_bytes, self.is_tied, self._skeleton.served_dtype, active, self.warnings(), self.head_size
        )

    def unplanned_warnings(self) -> list[str]:
        """Return a warning if some of the language model's matrices are in no unit."""
        unplanned = self._skeleton.unplanned()
        names = ", ".join(map(quoted, unplanned[:3])) + (f" and {len(unplanned) - 3} more" if unplanned[3:] else "")
        return [f"only decoder layers' linear layers and experts are quantized, and not {names}."] if unplanned else []

    def warnings(self) -> list[str]:
        """Return what someone who reads this model's KL should know."""
        headless = (
            "the model has no output head, so its embedding stands in for one. KL then measures the change in its "
            "last hidden states, and perplexity means nothing."
        )
        return self.unplanned_warnings() + ([] if self.has_head else [headless])

    def weight_name(self, module: nn.Module) -> str | None:
        """Return the name on disk of a module's weight, if it is stored as the module holds it."""
        key = next(f"{path}.weight" for path, other in self.network.named_modules() if other is module)
        return None if self._skeleton.names.is_converted(key) else self._skeleton.names.tensors.get(key)

    def resolver(self, recipe: Recipe, target: Target, *, for_export: bool = False) -> Resolver:
        return Resolver(
            recipe, self.files.checkpoint, Machine(target, target, has_stock_kernels=True), for_export=for_export
        )

    def resolve(self, resolver: Resolver) -> MatrixPlans:
        return {matrix: plans for unit in self.units for matrix, plans in unit.resolve(resolver).items()}

    def read(self, matrix: Matrix, device: torch.device | None = None) -> Tensor:
        """Return the `[N, K]` weight on disk: in its own type, or in float32 if it is quantized there."""
        owner = self.embedding if matrix is self.head and (self.is_tied or not self.has_head) else matrix
        return weights.read_weight(self.files, owner, self.stored[owner][0].storage, device or self.device)

    def load(self, layer_idx: int | None, device: torch.device | None = None) -> None:
        """Read a layer's weights, and quantize them as `plans` says."""
        device = self._devices[layer_idx] = device or self.device
        for path, module in self.modules_of(layer_idx):
            self._load_module(path, module, device)
        for unit in self.units_in(layer_idx):
            is_narrow = self.matmul_dtype != self.dtype and not unit.is_protected
            dtype = self.matmul_dtype if unit.num_experts else self.dtype
            for matrix in unit.matrices:
                matrix.matmul_dtype = self.matmul_dtype if is_narrow else None
                if matrix is self.head and self._shares_the_embedding():
                    matrix.weight = self.embedding.weight
                elif matrix in self.rounded:
                    matrix.weight = dequantize(self.rounded[matrix], dtype).to(device)
                else:
                    matrix.weight = weights.served_weight(self.read(matrix, device), self.plans[matrix]).to(dtype)
            self._set_inputs(unit, device)
        if layer_idx is None and not self.has_head:
            is_as_stored = self.plans[self.embedding][0].is_as_stored
            self.head.weight = self.embedding.weight if is_as_stored else self.read(self.head, device).to(self.dtype)
        self._skeleton.embedding_module.weight = self.embedding.weight

    def _load_module(self, path: str, module: nn.Module, device: torch.device) -> None:
        """Read a module's own tensors, other than a `Matrix`'s weight."""
        for name, old in (*module._parameters.items(), *module._buffers.items()):
            if old is not None:
                key, names = f"{path}.{name}".removeprefix("."), self._skeleton.names
                is_read = name in module._parameters or key in names.tensors or names.is_converted(key)
                _put(module, name, (self._read_other(key, old) if is_read else old).to(device))

    def _shares_the_embedding(self) -> bool:
        (head,), (embedding,) = self.plans[self.head], self.plans[self.embedding]
        return self.is_tied and (head.weight, head.rounding) == (embedding.weight, embedding.rounding)

    def move(self, layer_idx: int | None, device: torch.device) -> None:
        """Move a loaded layer. The meta device frees it."""
        for _, module in self.modules_of(layer_idx):
            for name, old in (*module._parameters.items(), *module._buffers.items()):
                if old is not None and (device.type != "meta" or name in module._parameters):
                    _put(module, name, old.to(device))
        is_shared = self.head.weight is self.embedding.weight
        matrices = [matrix for unit in self.units_in(layer_idx) for matrix in unit.matrices]
        for matrix in [self.embedding, self.head] if layer_idx is None else matrices:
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

    @contextlib.contextmanager
    def multiplying_quickly(self) -> Iterator[None]:
        """Trade precision for speed in the block's matmuls, and in the layers that it loads."""
        before = self.matmul_dtype
        self.matmul_dtype = fast_dtype(self.device) if self.dtype == torch.float32 else before
        try:
            with fast_matmuls():
                yield
        finally:
            self.matmul_dtype = before

    def start(self, tokens: Tensor) -> SampleBatch:
        """Embed `[samples, tokens]` ids, and record each decoder layer's arguments. Layer None must be loaded."""
        with self._tracing():
            return self._calls.start(tokens.to(self._devices[None]))

    def advance(self, layer_idx: int, batch: SampleBatch) -> SampleBatch:
        """Return the batch after a loaded layer."""
        is_rounded = self.cache_types.get(layer_idx, NONE) != NONE
        rounding = functools.partial(self._round_cache, layer_idx)
        with self.intercepting_cache(layer_idx, rounding) if is_rounded else contextlib.nullcontext():
            return self._calls.advance(layer_idx, batch, self._devices[layer_idx])

    @contextlib.contextmanager
    def intercepting_cache(self, layer_idx: int, on_update: kv_cache.OnUpdate) -> Iterator[None]:
        """Pass the keys and values that a layer caches through `on_update`. Raise if the block shows none."""
        with kv_cache.intercepting(self.layers[layer_idx], self.network.config, on_update) as updates:
            yield
        if not updates:
            raise UnsupportedError(
                f"the keys of decoder layer {layer_idx} cannot be observed in Transformers' model, so its cache cannot "
                "be calibrated, scored or evaluated. Leave out --kv-scales, or give it `none` in `kv_cache`."
            )

    def rounded_cache(self, layer_idx: int, name: str, values: Tensor, *, is_key: bool) -> Tensor:
        """Return a layer's keys or values as a cache of this type gives them back, with any stored scale."""
        scale = None
        if self.files.checkpoint.cache.takes_scales(layer_idx, name):
            before, _ = self.units_in(layer_idx)[0].split()
            scale = kv_cache.stored_scale(self.files, f"{before}.{layer_idx}.", is_key=is_key)
        scale = None if scale is None else scale.to(values.device)
        return rounded_cache(values.transpose(1, 2), name, is_key=is_key, scale=scale).transpose(1, 2)

    def _round_cache(self, layer_idx: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        rounded = functools.partial(self.rounded_cache, layer_idx, self.cache_types[layer_idx])
        return rounded(keys, is_key=True), rounded(values, is_key=False)

    def resolve_cache(self, resolver: Resolver) -> dict[int, str]:
        """Return the cache type of each decoder layer that has a cache of its own."""
        layers = cached_layers(self.config.to_dict(), len(self.layers))
        types = resolver.cache_types(len(self.layers), layers)
        return {layer_idx: types[layer_idx] for layer_idx in layers}

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for the last decoder layer's `[tokens, ...]` output. Layer None must be loaded."""
        with self._tracing():
            result = self._calls.finish(hidden.to(self._devices[None]))
        if not self.has_head and result.shape[-1] != self.head.cols:
            raise self._skeleton.unsupported("it has no output head, and its embedding is of another width")
        return result if self.has_head else self.head(result)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            yield
        except UntraceableError as failure:
            raise self._skeleton.unsupported(str(failure)) from None

    def _language_modules(self) -> dict[str, nn.Module]:
        """Return the modules around the decoder layers. Any other, such as a tower's, joins them if text calls it."""
        decoder = self._skeleton.prefix.rpartition(".")[0]
        found = {}
        for path, module in self.network.named_modules(memo={self.layers}):
            is_related = f"{path}.".startswith(f"{decoder}.") or f"{decoder}.".startswith(f"{path}.")
            if (is_related or not path or module is self.head) and not is_in_tower(path):
                found[path] = module
            elif module._parameters or module._buffers:
                module.register_forward_pre_hook(functools.partial(self._load_when_called, path))
        return found

    def _load_when_called(self, path: str, module: nn.Module, _: object) -> None:
        if path not in self._outside:
            self._load_module(path, module, self._devices[None])
            self._outside[path] = module

    def modules_of(self, layer_idx: int | None) -> Iterable[tuple[str, nn.Module]]:
        if layer_idx is None:
            return self._outside.items()
        return self.layers[layer_idx].named_modules(prefix=f"{self._skeleton.prefix}.{layer_idx}")

    def _read_other(self, key: str, like: Tensor) -> Tensor:
        """Read a tensor that is not one of the matrices, such as a norm or a bias."""
        names = self._skeleton.names
        if names.is_converted(key):
            name, tensor = names.sources(key)[0], names.convert(key, self._read_in_floats)
        elif key in names.tensors:
            name, tensor = names.tensors[key], self._read_in_floats(names.tensors[key])
        else:
            raise names.missing(key)
        if tensor.shape != like.shape or (like.is_floating_point() and tensor.element_size() < 2):
            raise CheckpointError(
                f"{quoted(name)} is {info_of(tensor).dtype} {list(tensor.shape)}, where the model has 16-bit "
                f"{list(like.shape)}. {DAMAGED}"
            )
        if tensor.is_floating_point() and isinstance(like, nn.Parameter):
            require_finite(tensor, quoted(name))
            return tensor.to(self.dtype if key.endswith(".bias") else like.dtype)
        return tensor.to(like.dtype)

    def _read_in_floats(self, name: str) -> Tensor:
        module, _, leaf = name.rpartition(".")
        is_quantized = leaf == "weight" and why_not_16_bit(module, self.files.checkpoint.tensors.modules[module])
        return weights.dequantized(self.files, module) if is_quantized else self.files.read(name)

    def _set_inputs(self, unit: Unit, device: torch.device) -> None:
        """Tell each of a unit's matrices how its activations are quantized."""
        scales = [
            weights.stored_matrix(self.files, matrix, plan.storage, device).input_scale()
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


def _put(module: nn.Module, name: str, tensor: Tensor) -> None:
    # Assigning a tensor would not replace a parameter that is on another device.
    if name in module._parameters:
        module._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    else:
        module._buffers[name] = tensor
