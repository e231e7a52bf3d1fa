"""What the methods of quantized layers have in common: how tensors reach them, at first and on a reload."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_mixedq.engine import offload
from vllm_mixedq.engine.kernel_choice import Request
from vllm_mixedq.engine.loading import slots_of
from vllm_mixedq.errors import CheckpointError, UnsupportedError
from vllm_mixedq.kernels.race.case import Problem
from vllm_mixedq.numerics.stored import DTYPE_NAMES
from vllm_mixedq.recipes.headers import TensorIndex
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

if TYPE_CHECKING:
    from vllm_mixedq.engine.build import ModelBuild

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Expected(NamedTuple):
    """A problem that a layer will pose, foreseen from its plan, and the first shard that it covers."""

    plan: LayerPlan
    shard: ShardPlan
    case: Problem
    pinned_kernel: str | None


class Slot(nn.Parameter):
    """A parameter that holds nothing. It only gives vLLM a name to deliver a checkpoint's tensor to."""

    weight_loader: Callable[..., Any]


def is_left_out(layer: nn.Module) -> bool:
    """A pooling model's head, or a tower that is turned off, is wrapped and never loaded."""
    return isinstance(layer, StageMissingLayer)


def is_our_loader(loader: Callable[..., Any]) -> bool:
    """Mamba replaces a loader when the TP size does not divide its groups, and some models tie weights by hand."""
    return getattr(loader, "__globals__", {}).get("__package__") == __package__


def own_way_of_loading(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model loads {name} in a way of its own, which mixedq cannot quantize. Use another TP size, "
        f"or with a 16-bit checkpoint, add `ignore: [{name.rpartition('.')[2]}]` to the recipe."
    )


def slot_dtypes(plan: LayerPlan, tensors: TensorIndex, default: torch.dtype) -> dict[str, torch.dtype]:
    """Return the tensors that a layer can be sent. vLLM warns of each whose dtype is not its parameter's."""
    dtypes = {}
    for shard in {shard.storage: shard for shard in plan.shards}.values():
        on_disk = tensors.tensors_of(plan.layer.names_on_disk(shard.shard)[0]) or {}
        for leaf in (name for slot in slots_of(shard) for name in slot.names):
            dtypes[leaf] = (_DTYPES.get(on_disk[leaf].dtype) if leaf in on_disk else None) or default
    return dtypes


class QuantizedMethod(ABC):
    """The tensors that kernels read have names of their own, so the slots stay in place for a reload."""

    plans: tuple[LayerPlan, ...]
    is_offloaded = True

    def _begin(self, build: "ModelBuild", plans: tuple[LayerPlan, ...]) -> None:
        self.plans = plans
        self._build = build
        self._updates = build.updates
        self._slots: dict[str, Slot] = {}
        self.is_installed = False
        build.methods.append(self)

    @abstractmethod
    def expected_cases(self) -> list[Expected]: ...

    @abstractmethod
    def expect_tensors(self) -> None:
        """Forget whatever has come."""

    @abstractmethod
    def assemble(self) -> bool:
        """Join the shards if they have all come."""

    @abstractmethod
    def refuse_missing_tensor(self) -> None: ...

    @abstractmethod
    def needs(self) -> list[Request]:
        """Return the problems that the assembled tensors pose."""

    @abstractmethod
    def settle_kernels(self) -> None:
        """Put the kernels that won into the plans, in place of those that were expected."""

    @abstractmethod
    def _install(self, owner: nn.Module) -> None:
        """Hand the assembled tensors to `owner`: the layer, or on a reload a module that stands in for it."""

    @property
    def layer(self) -> Any:
        """None once the model has dropped it."""
        return self._layer()

    def _adopt(self, layer: Any) -> None:
        self._layer = weakref.ref(layer)
        # vLLM's own reload counts the values copied into each parameter, and none is copied into a slot.
        layer._skip_layerwise_reload = True
        self.expect_tensors()

    def _add_slot(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, loader: Callable[..., Any], kind: type = Slot
    ) -> Any:
        if name == "weight":
            self._weight_dtype, dtype = dtype, torch.uint8  # see `mark_weight`
        # An empty parameter is exempt from vLLM's check for missing tensors, which knows nothing of shards.
        slot = self._slots[name] = kind(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
        slot.weight_loader = loader
        self.layer.register_parameter(name, slot)
        return slot

    def _take(self, tensor_key: Hashable, receive: Callable[[], None]) -> None:
        if not self.is_installed:
            receive()
            return
        with self._updates.receiving((id(self), tensor_key)):
            receive()
            if self.assemble():
                self._overwrite()
                self._updates.note_whole(self)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_installed or is_left_out(layer):
            return
        self._build.after_last_tensor()
        if not self.assemble():
            if not all(is_our_loader(getattr(layer, name).weight_loader) for name in self._slots):
                raise own_way_of_loading(self.plans[0].layer.name)
            self.refuse_missing_tensor()
        self._needs = self.needs()
        for name, slot in self._slots.items():
            empty = type(slot)(torch.empty(0, dtype=slot.dtype, device=self._build.device), requires_grad=False)
            vars(empty).update(vars(slot))
            layer.register_parameter(name, empty)
        self.mark_weight(is_loading=False)
        self._install(layer)
        self.is_installed = True
        for module in layer.modules():
            module._skip_layerwise_reload = True
        # vLLM calls this on every module that has it, as a reload ends.
        layer.process_weights_after_loading = self._updates.finish
        if self.is_offloaded:
            offload.offer(layer, self.plans[0].layer.name)

    def mark_weight(self, is_loading: bool) -> None:
        """Give the `weight` slot the checkpoint's dtype only while it loads, when vLLM warns of any other.

        Models take a 16-bit `weight` for one to multiply by, and MLA casts its input to most dtypes but uint8.
        """
        if isinstance(weight := getattr(self.layer, "weight", None), Slot):
            weight.data = torch.empty_like(weight, dtype=self._weight_dtype if is_loading else torch.uint8)

    @torch.no_grad()
    def _overwrite(self) -> None:
        """Compiled and captured graphs hold the addresses of the old tensors, so the new values go there."""
        is_alike = self.needs() == self._needs
        stand_in = nn.Module()
        if is_alike:
            self._install(stand_in)
        old, new = dict(_tensors_under(self.layer)), dict(_tensors_under(stand_in))
        if not is_alike or any(_layout(old, name) != _layout(new, name) for name in new):
            raise CheckpointError(
                f"the new tensors of {self.plans[0].layer.name} need another layout than the old ones, in their "
                "scales or their column order. Start a new engine on the new checkpoint."
            )
        for name, tensor in new.items():
            # A tensor that repeats one value along an axis takes it once.
            once = tuple(slice(None if stride else 1) for stride in old[name].stride())
            old[name].data[once].copy_(tensor[once])


def _layout(tensors: Mapping[str, Tensor], name: str) -> object:
    return name in tensors and (tensors[name].shape, tensors[name].dtype)


def _tensors_under(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """vLLM's kernels also keep tensors as plain attributes."""
    for path, module in root.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}", value
