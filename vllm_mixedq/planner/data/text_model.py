"""The whole model in memory, to write text with: at the most precise form that fits the machine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from vllm_mixedq.errors import quoted
from vllm_mixedq.kernels.layers.packed_weight import PackedWeight
from vllm_mixedq.kernels.quantize import quantize
from vllm_mixedq.planner.model import weights
from vllm_mixedq.planner.model.costs.estimate import gib
from vllm_mixedq.planner.model.costs.shapes import LayerShape, ModelShape, UnitShape, stored_bits
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import FreeMemory, return_freed_memory
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.packed import CompactWeight, pack
from vllm_mixedq.planner.model.precision import fast_dtype
from vllm_mixedq.schemes.elements import INT4, INT8, Scale
from vllm_mixedq.schemes.schema import WeightScheme, size_in_bytes
from vllm_mixedq.utils.progress import with_progress

BATCH_SIZE = 32
"""The usual number of samples that are generated at a time, and the number in a file of the cache."""

_LONG_SAMPLE = 512
_BATCH_SIZES = (BATCH_SIZE, 16, 8, 4, 2, 1)
# A GPU's step takes about as long for many samples as for few. On a CPU, 128 were only an eighth quicker than 64.
_QUICK_GPU_BATCH_SIZES, _QUICK_CPU_BATCH_SIZES = (128, 64), (64,)
# The logits, their softmax and its running sum, and the last step's.
_LOGITS_COPIES = 4
# A cache that grows leaves holes in the host's heap, until its keys and its values are each large enough to be mapped.
_HOLES_PER_CACHE = 1.5
_MAX_HEAP_BYTES = 64 << 20
_SPECIAL_CACHE_KEYS = ("sliding_window", "attention_chunk_size", "index_topk")
_WEIGHTS_BETWEEN_TRIMS = 1 << 27
_HOST = torch.device("cpu")


class Precision(NamedTuple):
    """A limit on the weights' width. A matrix that is stored in no more bits stays as it is."""

    key: str
    """Its part of the names of cached text."""
    words: str
    bits: int
    scheme: WeightScheme | None = None


PLAIN = Precision("", "unquantized", 32)
"""Ordinary tensors of the model's own type, on one device."""
PRECISIONS = (
    PLAIN,
    Precision("-stored", "as stored", 32),
    Precision("-bf16", "at 16 bits", 16),
    Precision("-int8_g128", "at 8 bits", 8, WeightScheme(INT8, (1, 128), Scale.HALF)),
    Precision("-int4_g32", "at 4.5 bits", 4, WeightScheme(INT4, (1, 32), Scale.HALF)),
    Precision("-int4_g128", "at 4 bits", 4, WeightScheme(INT4, (1, 128), Scale.HALF)),
)
"""From the most precise."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How and where the model is held while it writes."""

    precision: Precision
    batch_size: int
    dtype: torch.dtype
    matmul_dtype: torch.dtype
    """The type in which unquantized matrices are multiplied, which may be narrower than the activations' `dtype`."""
    places: Mapping[UnitShape, list[int | None]]
    """The GPU of each of a unit's groups, or None for the host."""
    host_bytes: int
    gpu_bytes: list[int]
    fits: bool

    def __str__(self) -> str:
        held = [f"{gib(size)} on GPU {number}" for number, size in enumerate(self.gpu_bytes) if size]
        if not self.gpu_bytes or any(None in places for places in self.places.values()):
            held.append(f"{gib(self.host_bytes)} on the host")
        return f"with its weights {self.precision.words}, in batches of {self.batch_size} ({', '.join(held)})"


def choose_layout(
    model: Model,
    shape: ModelShape,
    seq_length: int,
    free: FreeMemory,
    num_samples: int = BATCH_SIZE,
    *,
    is_quick: bool = False,
) -> Layout:
    """Return the most precise layout that fits, with the largest batch. If none does, return the smallest.

    `is_quick` allows bfloat16 and larger batches, for text that need not be the same on every machine.
    """
    # Short samples come a whole batch at a time, so that the next command finds them cached. Long ones cost too much.
    batch_sizes = [size for size in _BATCH_SIZES if seq_length <= _LONG_SAMPLE or size < 2 * num_samples]
    quick_sizes = _QUICK_GPU_BATCH_SIZES if free.accelerators else _QUICK_CPU_BATCH_SIZES
    larger = [size for size in quick_sizes if is_quick and size < 2 * num_samples]
    for precision in PRECISIONS:
        for batch_size in larger + batch_sizes[: 1 if precision is PLAIN else None]:
            layout = _lay_out(model, shape, precision, batch_size, seq_length, free, is_quick=is_quick)
            if layout.fits:
                return layout
    return layout


def refusal(model: Model, layout: Layout, free: FreeMemory) -> str | None:
    """Return why a model cannot write its own text in the layout that was chosen, or None if it can."""
    if not model.has_head:
        return f"{quoted(model.files.source)} has no output head, so it cannot write its own text. Give --data."
    if layout.fits:
        return None
    room = gib(free.host + sum(free.accelerators))
    if free.accelerators:
        room += f" ({', '.join(f'{gib(size)} on GPU {n}' for n, size in enumerate(free.accelerators))}, and the host)"
    return (
        f"{quoted(model.files.source)} is too large to write its own text here: even at 4 bits, a sample at a time, it "
        f"needs {gib(layout.host_bytes + sum(layout.gpu_bytes))}, and {room} can be used. "
        "Give a file of text as --data."
    )


def copies_its_cache(model: Model, shape: ModelShape) -> bool:
    """Return whether each step copies the cache. Only that of ordinary attention is preallocated."""
    is_special = any(getattr(model.config, key, None) for key in _SPECIAL_CACHE_KEYS)
    return is_special or any(layer.mixer.recurrent_width for layer in shape.layers)


def _types(model: Model, precision: Precision, *, is_quick: bool) -> tuple[torch.dtype, torch.dtype]:
    """Return the types of the activations and of the matmuls. A CPU's attention is slow in bfloat16."""
    dtype = _activation_type(model, precision)
    if not is_quick or (fast := fast_dtype(model.device)) == torch.float32:
        return dtype, dtype
    return dtype if model.device.type == "cpu" else fast, fast


def _activation_type(model: Model, precision: Precision) -> torch.dtype:
    """Return the type that the model computes in. The kernels for a GPU take 16 bits."""
    if precision is PLAIN or model.device.type == "cpu":
        return model.dtype
    is_old = model.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if is_old else torch.bfloat16


def is_narrowed(unit: UnitShape, precision: Precision) -> bool:
    """Return whether a unit is held in fewer bits than it is stored in. A router never is."""
    is_router = unit.unit.layer_idx is not None and unit.is_protected
    return unit.stored_bits > precision.bits and not is_router


def held_bytes(unit: UnitShape, precision: Precision, itemsize: int) -> int:
    if precision is PLAIN:
        return unit.num_weights * itemsize
    if not is_narrowed(unit, precision):
        return unit.stored_bytes
    return unit.num_groups * size_in_bytes(precision.scheme, unit.rows, unit.cols)


def _lay_out(
    model: Model,
    shape: ModelShape,
    precision: Precision,
    batch_size: int,
    seq_length: int,
    free: FreeMemory,
    *,
    is_quick: bool,
) -> Layout:
    """Fill each GPU in turn and then the host. The first GPU also has the activations, the KV cache and the norms."""
    dtype, matmul_dtype = _types(model, precision, is_quick=is_quick)
    size = dtype.itemsize
    layers = (shape.outside, *shape.layers)
    caches = [layer.mixer.cache_values(seq_length) for layer in shape.layers]
    growing = max(layer.mixer.step_values(seq_length) for layer in shape.layers)
    working = batch_size * ((sum(caches) + growing) * size + _LOGITS_COPIES * 4 * shape.vocab_size)
    if not free.accelerators and copies_its_cache(model, shape):
        working += int(_HOLES_PER_CACHE * sum(min(batch_size * cache * size, _MAX_HEAP_BYTES) for cache in caches))
    others = sum(layer.other_values for layer in layers) * size
    gpus = [others + working] + [0] * (len(free.accelerators) - 1) if free.accelerators else []
    places: dict[UnitShape, list[int | None]] = {}
    on_host: dict[UnitShape, int] = {}
    for unit in _by_need_of_speed(model, layers):
        each = held_bytes(unit, precision, matmul_dtype.itemsize) // unit.num_groups
        taken: list[int | None] = []
        for number, room in enumerate(free.accelerators):
            count = unit.num_groups - len(taken)
            count = count if precision is PLAIN else max(0, min(count, (room - gpus[number]) // each))
            gpus[number] += count * each
            taken += [number] * count
        on_host[unit] = (unit.num_groups - len(taken)) * each
        places[unit] = taken + [None] * (unit.num_groups - len(taken))
    host = peak = 0 if gpus else others
    for unit in (unit for layer in layers for unit in layer.units):
        host += on_host[unit]
        peak = max(peak, host + _loading_bytes(unit, precision, kept_bytes=on_host[unit]))
    peak = max(peak, host + (0 if gpus else working))
    fits = peak <= free.host and all(used <= room for used, room in zip(gpus, free.accelerators, strict=True))
    return Layout(
        precision=precision,
        batch_size=batch_size,
        dtype=dtype,
        matmul_dtype=matmul_dtype,
        places=places,
        host_bytes=peak,
        gpu_bytes=gpus,
        fits=fits,
    )


def _by_need_of_speed(model: Model, layers: tuple[LayerShape, ...]) -> list[UnitShape]:
    """Return the units, with those last of which a step reads only a part: the experts and the embedding."""

    def share_read(unit: UnitShape) -> float:
        is_looked_up = unit.unit.matrices[0] is model.embedding and not model.is_tied
        return 0 if is_looked_up else unit.groups_per_token / unit.num_groups

    return sorted((unit for layer in layers for unit in layer.units), key=share_read, reverse=True)


def _loading_bytes(unit: UnitShape, precision: Precision, *, kept_bytes: int) -> int:
    """Return what the host takes to read one matrix, beside what it then keeps."""
    stored, count = unit.stored_bytes // unit.num_matrices, unit.num_weights // unit.num_matrices
    if unit.stored_bits < 16 and is_narrowed(unit, precision):
        return stored + 4 * count
    # The file's pages and a copy of them are resident together.
    return max(stored, 2 * stored - kept_bytes // unit.num_matrices)


def load_whole(model: Model, layout: Layout) -> Model:
    """Return a copy of the model with every layer loaded."""
    is_ordinary = layout.precision is PLAIN and layout.dtype == layout.matmul_dtype
    whole = Model(model.files, layout.dtype, model.device) if is_ordinary else _CompactModel(model, layout)
    for layer_idx in with_progress([None, *range(len(whole.layers))], "Loading the model"):
        whole.load(layer_idx)
        return_freed_memory()
    return whole


class _CompactModel(Model):
    """A model whose matrices are read as `CompactWeight`s."""

    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__(model.files, layout.dtype, model.device)
        self._precision, self._narrow_dtype = layout.precision, layout.matmul_dtype
        self._weights_since_trim = 0
        self._places = {name: (device, is_cut) for name, device, is_cut in self._matrices_of(layout)}

    def _matrices_of(self, layout: Layout) -> Iterator[tuple[str, torch.device, bool]]:
        """Yield each matrix's name, its device, and whether it may be narrowed."""
        for unit, numbers in layout.places.items():
            devices = [_HOST if number is None else torch.device(self.device.type, number) for number in numbers]
            for position, matrix in enumerate(unit.unit.matrices):
                yield matrix.name, devices[position // unit.group_size], is_narrowed(unit, layout.precision)

    def read(self, matrix: Matrix, device: torch.device | None = None) -> Tensor:
        place, may_narrow = self._places[matrix.name]
        scheme, storage = self._precision.scheme, self.stored[matrix][0].storage
        if self._precision is PLAIN:
            held = PackedWeight(super().read(matrix, place).to(self._narrow_dtype))
        elif may_narrow and stored_bits(self, matrix) > self._precision.bits:
            values = super().read(matrix, _HOST)
            if scheme is None:
                held = PackedWeight(values.to(place, torch.bfloat16))
            else:
                held = pack(quantize(values, scheme, device=place, name=quoted(matrix.name)))
        elif storage is not None:
            held = pack(weights.stored_matrix(self.files, matrix, storage, place).weight())
        else:
            held = PackedWeight(super().read(matrix, place))
        # Each matrix that was read leaves a hole between those that are kept, and a layer may have hundreds.
        self._weights_since_trim += matrix.rows * matrix.cols
        if self._weights_since_trim > _WEIGHTS_BETWEEN_TRIMS:
            self._weights_since_trim = 0
            return_freed_memory()
        is_narrow = held.spec is None and held.get_parameter("weight").dtype == self._narrow_dtype != self.dtype
        return (_NarrowWeight if is_narrow else CompactWeight)(held, matrix.cols, self.dtype, self.device)


class _NarrowWeight(CompactWeight):
    """An unquantized matrix that is multiplied in the type in which it is held."""

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        values = self.held.get_parameter("weight")
        y = linear(x.to(values.dtype), values).to(x.dtype)
        return y if bias is None else y + bias
