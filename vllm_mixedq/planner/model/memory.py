"""Where a model's layers are kept while it is scored. The arithmetic is the same wherever that is."""

import contextlib
import ctypes
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.model.costs.estimate import gib
from vllm_mixedq.planner.model.costs.shapes import LayerShape, ModelShape
from vllm_mixedq.planner.model.forward import MAX_LOGITS_AT_ONCE, TOKENS_PER_BATCH
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.utils.formatting import cause_of

_USABLE_SHARE = 0.85
# The logits, their log-softmax, the probe with its factor, and a gradient for each of the first two.
_LOGITS_COPIES = 5
# Activations come and go in many sizes, and leave holes that the allocator cannot give back.
_FRAGMENTATION = 1.3


class MemoryNeeds(NamedTuple):
    """The bytes that scoring a model takes."""

    outside: int
    """The embedding and the head."""
    layers: Sequence[int]
    """Each decoder layer's weights, and its saved input."""
    working: int
    """What scoring one layer takes beside its weights."""
    as_stored: int
    """The checkpoint's tensors, and every saved input."""
    streaming: int = 0
    """The weights and the working memory at the worst step, when one layer is held at a time."""
    loading: int = 0
    """What the host holds while a matrix is on its way to a GPU."""
    process: int = 0
    """What the process holds on the host beside all this."""

    @property
    def full(self) -> int:
        return self.outside + sum(self.layers) + self.working

    @property
    def one_layer(self) -> int:
        return self.streaming or max(self.outside, *self.layers) + self.working

    def peaks(self, placement: "Placement", has_gpu: bool) -> tuple[int, int | None]:
        """Return the peak on the host, without `process`, and that on the fullest GPU."""
        kept = self.as_stored if placement.mode == "low_memory" else 0
        peak = self.full if placement.mode == "full" else self.one_layer
        if placement.devices:
            held = Counter({0: self.outside})
            for device, size in zip(placement.devices, self.layers, strict=True):
                held[device.index] += size
            peak = max(held.values()) + self.working
        return (kept + self.loading, peak) if has_gpu else (kept + peak, None)


class FreeMemory(NamedTuple):
    """The bytes that may be used on the host, and on each accelerator."""

    host: int
    accelerators: Sequence[int] = ()

    def holds(self, host_bytes: int, device_bytes: int | None) -> bool:
        return host_bytes <= self.host and (device_bytes or 0) <= max(self.accelerators, default=0)


@dataclass(frozen=True)
class Placement:
    """A `--memory` mode, with the reason for which it was chosen."""

    mode: str
    why: str
    devices: Sequence[torch.device] = ()
    """For `multi_gpu`: that of each decoder layer. The rest is on the model's own."""


def memory_needs(
    model: Model,
    num_tokens: int,
    *,
    seq_length: int = 256,
    with_input_gradients: bool = False,
    predicting: Mapping[int | None, int] = MappingProxyType({}),
    shape: ModelShape | None = None,
) -> MemoryNeeds:
    """Return what a backward sweep takes. `predicting` has, by layer, the bytes that then turn traces into scores."""
    shape, size = shape or ModelShape(model), model.dtype.itemsize
    stream = num_tokens * shape.hidden_size * size
    batch = min(num_tokens, max(1, TOKENS_PER_BATCH // seq_length) * seq_length)

    def working(layer: LayerShape) -> int:
        traced = layer.inputs_per_token + layer.outputs_per_token
        if with_input_gradients:
            traced += sum(unit.cols * unit.group_size * unit.groups_per_token for unit in layer.units)
        graph = batch * size * layer.graph_values(seq_length)
        # The stream is there as the model's output, the layer's input, and the gradients above and below it.
        kept = 4 * stream + num_tokens * size * traced
        # Most of the graph's memory stays with the allocator while the scores are predicted.
        return int(_FRAGMENTATION * kept + max(_FRAGMENTATION * graph, graph / 2 + predicting.get(layer.layer_idx, 0)))

    logits = min(seq_length, max(32, MAX_LOGITS_AT_ONCE // shape.vocab_size)) * shape.vocab_size
    probing = 3 * stream + max(_LOGITS_COPIES * 4 * logits, shape.outside.loading_bytes())
    steps = [(shape.outside.loaded_bytes(size), probing)]
    steps += [(layer.loaded_bytes(size), working(layer)) for layer in shape.layers]
    everything = (shape.outside, *shape.layers)
    return MemoryNeeds(
        outside=steps[0][0],
        layers=[weights + stream for weights, _ in steps[1:]],
        working=max(beside for _, beside in steps),
        as_stored=sum(layer.stored_bytes for layer in everything) + len(shape.layers) * stream,
        streaming=max(map(sum, steps)),
        loading=2 * max(layer.loading_bytes() for layer in everything),
        process=process_bytes(),
    )


def process_bytes() -> int:
    """Return this process's resident memory."""
    import psutil

    return psutil.Process().memory_info().rss


def free_memory(device: torch.device) -> FreeMemory:
    import psutil

    host = psutil.virtual_memory().available
    # A container's limit is not the machine's.
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        host = min(host, limit - process_bytes())
    count = 0 if device.type == "cpu" else torch.accelerator.device_count()
    cards = [torch.get_device_module(device).mem_get_info(number)[0] for number in range(count)]
    return FreeMemory(int(_USABLE_SHARE * host), [int(_USABLE_SHARE * card) for card in cards])


def choose_placement(asked: str, needs: MemoryNeeds, free: FreeMemory, device_type: str) -> Placement:
    """Return the mode that was asked for, or for `auto` the fastest one that fits."""
    if asked in ("full", "low_memory", "offload"):
        return Placement(asked, "as asked")
    room = free.accelerators[0] if free.accelerators else free.host
    # Sizes on the host are given as the whole process's, which is how a user sees them.
    beside = 0 if free.accelerators else needs.process
    sizes = f"the whole model needs {gib(needs.full + beside)}, and {gib(room + beside)} can be used"
    sizes += " on the first GPU" if free.accelerators else ""
    numbers = spread(needs, free.accelerators) if asked == "multi_gpu" or needs.full > room else None
    if numbers is not None:
        why = "as asked" if asked == "multi_gpu" else sizes
        return Placement("multi_gpu", why, [torch.device(device_type, number) for number in numbers])
    if asked == "multi_gpu":
        lack = "there are fewer than two GPUs" if len(free.accelerators) < 2 else "the GPUs together are too small"
        sizes = f"multi_gpu was asked for, but {lack}; {sizes}"
    if needs.full <= room:
        return Placement("full", sizes)
    on_host, _ = needs.peaks(Placement("low_memory", ""), bool(free.accelerators))
    why = f"{sizes}; as it is stored it needs {gib(on_host + needs.process)}"
    why += f" of the host's {gib(free.host + needs.process)}"
    return Placement("low_memory" if on_host <= free.host else "offload", why)


def spread(needs: MemoryNeeds, cards: Sequence[int]) -> list[int] | None:
    """Return each decoder layer's GPU, or None if they do not all fit."""
    if len(cards) < 2:
        return None
    from accelerate import infer_auto_device_map

    # Each layer is shown to accelerate as one tensor, which it cannot split.
    stand_in = nn.ModuleList(
        nn.Linear(size, 1, bias=False, device="meta", dtype=torch.float8_e4m3fn) for size in needs.layers
    )
    room = {
        number: max(0, card - needs.working - (0 if number else needs.outside)) for number, card in enumerate(cards)
    }
    places = infer_auto_device_map(stand_in, room, ["Linear"], clean_result=False)
    numbers = [places.get(str(layer_idx), places.get("")) for layer_idx in range(len(needs.layers))]
    return numbers if all(isinstance(number, int) for number in numbers) else None


class Offloader:
    """Loads and frees layers, and keeps their inputs from the forward pass to the backward, as a placement says."""

    def __init__(self, model: Model, placement: Placement, scratch: Path | None = None) -> None:
        """`scratch` is the folder in which `offload` saves the inputs, since /tmp can be memory."""
        self._model = model
        self._placement = placement
        self._scratch = scratch
        self._is_resident = placement.mode in ("full", "multi_gpu")
        self._inputs: dict[int, list[Tensor]] = {}
        self._offsets: dict[int, int] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "Offloader":
        if self._placement.mode == "low_memory":
            self._stack.enter_context(self._model.files.kept_in_memory())
        if self._placement.mode == "offload":
            with self._disk_errors():
                self._file = self._stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=self._scratch))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def holding(self, layer_idx: int | None) -> Iterator[None]:
        """Load a layer. It is freed when the block ends, unless the whole model stays resident."""
        device = self._placement.devices[layer_idx] if self._placement.devices and layer_idx is not None else None
        if self._is_resident:
            self._stack.enter_context(self._model.loaded(layer_idx, device))
            yield
            return
        with self._model.loaded(layer_idx):
            yield
        return_freed_memory()

    def save(self, layer_idx: int, inputs: list[Tensor]) -> None:
        """Keep a layer's inputs for the backward pass."""
        if self._placement.mode != "offload":
            self._inputs[layer_idx] = inputs if self._is_resident else [hidden.cpu() for hidden in inputs]
            return
        self._inputs[layer_idx] = [hidden.to("meta") for hidden in inputs]
        with self._disk_errors():
            self._offsets[layer_idx] = self._file.seek(0, 2)
            for hidden in inputs:
                hidden.cpu().contiguous().view(torch.uint8).numpy().tofile(self._file)

    def take(self, layer_idx: int) -> list[Tensor]:
        """Return a layer's saved inputs, and forget them."""
        inputs = self._inputs.pop(layer_idx)
        if self._placement.mode == "offload":
            self._file.seek(self._offsets[layer_idx])
            inputs = [torch.empty(like.shape, dtype=like.dtype) for like in inputs]
            for hidden in inputs:
                self._file.readinto(hidden.view(torch.uint8).numpy().data)
        return inputs

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as failure:
            folder = printable(str(self._scratch or tempfile.gettempdir()))
            raise MixedqError(
                f"offload cannot save the layers' inputs in {folder} ({cause_of(failure)}). "
                f"Free some space there, or put {'--scores' if self._scratch else 'TMPDIR'} on another disk."
            ) from None


def return_freed_memory() -> None:
    """Return freed heap to the system. glibc keeps it in fragments that the next layer cannot all use."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
