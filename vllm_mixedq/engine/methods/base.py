"""The base class of quantized layers' methods: how checkpoint tensors reach them, at load and on a reload."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from vllm.model_executor.models.utils import StageMissingLayer

from vllm_mixedq.checkpoints.headers import TensorIndex
from vllm_mixedq.engine.compat import offload, private
from vllm_mixedq.engine.kernels.selector import KernelRequest
from vllm_mixedq.engine.loading.linear import tensor_specs
from vllm_mixedq.errors import CheckpointError, UnsupportedError
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.numerics.stored import DTYPE_NAMES
from vllm_mixedq.recipes.plans import LayerPlan, ShardPlan

if TYPE_CHECKING:
    from vllm_mixedq.engine.methods.build import ModelBuild

LoaderT = TypeVar("LoaderT", bound=Callable[..., Any])

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
# Only arithmetic shows that a model uses a weight, since vLLM's loaders and offloaders move and copy every parameter.
_USES_OF_VALUES = frozenset(
    {"linear", "embedding", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "einsum", "cat", "stack"}
    | {"mul", "mul_", "__mul__", "__rmul__", "div_", "add_", "float", "t", "__getitem__", "index_select"}
)


class ExpectedGemm(NamedTuple):
    """A case that a layer will need a kernel for, predicted from its plan, with the first shard that it covers."""

    plan: LayerPlan
    shard: ShardPlan
    case: TuningCase
    pinned_kernel: str | None

    @property
    def request(self) -> KernelRequest:
        return self.case, self.pinned_kernel


class Placeholder(nn.Parameter):
    """A parameter with no values. It gives vLLM a name, and a `weight_loader`, for one of a checkpoint's tensors."""

    weight_loader: Callable[..., Any]
    is_placeholder = True


class WeightPlaceholder(Placeholder):
    """The `weight` of a quantized layer. A model that computes with it gets an error that names the fix."""

    layer_name: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", None) in _USES_OF_VALUES:
            leaves = tree_leaves((arguments, keywords))
            name = next(leaf.layer_name for leaf in leaves if isinstance(leaf, WeightPlaceholder))
            raise UnsupportedError(
                f"the model reads the weight of {name} itself, so mixedq cannot hold that layer quantized. "
                f"Add `ignore: [{name.rpartition('.')[2]}]` to the recipe."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})


def is_left_out(layer: nn.Module) -> bool:
    """Return whether vLLM never loads a layer, as with a pooling model's head or a tower that is turned off."""
    return isinstance(layer, StageMissingLayer)


def our_loader(loader: LoaderT) -> LoaderT:
    """Mark a function as one of mixedq's `weight_loader`s, and return it."""
    # The mark is the function itself, since `functools.wraps` would copy a flag onto a model's wrapper of it.
    vars(loader)["_mixedq_loader"] = loader
    return loader


def is_our_loader(loader: Callable[..., Any]) -> bool:
    """Return whether mixedq made a `weight_loader`. Mamba, and models that tie by hand, put in their own."""
    return getattr(loader, "_mixedq_loader", None) is loader


def custom_loader_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model loads {name} in a way of its own, which mixedq cannot quantize. Use another TP size, "
        f"or add `ignore: [{name.rpartition('.')[2]}]` to the recipe."
    )


def placeholder_dtypes(plan: LayerPlan, tensors: TensorIndex, default: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype of each tensor that a layer can be sent. vLLM warns if its parameter has another."""
    dtypes = {}
    for shard in {shard.storage: shard for shard in plan.shards}.values():
        on_disk = tensors.tensors_of(plan.layer.names_on_disk(shard.shard)[0]) or {}
        for leaf in (name for spec in tensor_specs(shard) for name in spec.names):
            dtypes[leaf] = (_DTYPES.get(on_disk[leaf].dtype) if leaf in on_disk else None) or default
    return dtypes


class QuantizedMethod(ABC):
    """The loading of a quantized layer: placeholders receive its tensors, which are joined, then packed for a kernel.

    The packed tensors have names of their own, so the placeholders stay in place for a reload.
    """

    plans: tuple[LayerPlan, ...]
    is_offloaded = True

    def _begin(self, build: "ModelBuild", plans: tuple[LayerPlan, ...]) -> None:
        self.plans = plans
        self._build = build
        self._reloads = build.reloads
        self._placeholders: dict[str, Placeholder] = {}
        self._layer: Callable[[], Any] = lambda: None
        self.is_installed = False
        build.methods.append(self)

    @abstractmethod
    def expected_cases(self) -> list[ExpectedGemm]:
        """Return the cases that the plans predict, so that they can be autotuned before any weight loads.

        A `MixedCase` comes before its parts.
        """

    def expected_cases_without_layer(self, dtype: torch.dtype) -> list[ExpectedGemm]:
        """Return `expected_cases` before the method has a layer."""
        self._dtype = dtype
        self.expect_tensors()
        return self.expected_cases()

    @abstractmethod
    def expect_tensors(self) -> None:
        """Discard the checkpoint tensors received so far."""

    @abstractmethod
    def assemble(self) -> bool:
        """Join the shards if all their tensors have been received, and return whether they have."""

    @abstractmethod
    def refuse_missing_tensor(self) -> None:
        """Raise an error that names the first tensor that was not received."""

    @abstractmethod
    def kernel_requests(self) -> list[KernelRequest]:
        """Return the GEMM shapes and schemes of the assembled tensors, each of which needs a kernel."""

    @abstractmethod
    def record_kernel_choices(self) -> None:
        """Write the chosen kernels into the plans, in place of those that were predicted."""

    @abstractmethod
    def _install(self, owner: nn.Module) -> None:
        """Pack the assembled tensors under `owner`, which is the layer, or on a reload a temporary module."""

    @property
    def layer(self) -> Any:
        """The method's layer, or None once the model has dropped it."""
        return self._layer()

    def _adopt(self, layer: Any) -> None:
        self._layer = weakref.ref(layer)
        # vLLM's own reload counts the values copied into each parameter, and none is copied into a placeholder.
        private.skip_layerwise_reload(layer)
        self.expect_tensors()

    def _add_placeholder(
        self,
        kind: type[Placeholder],
        name: str,
        *,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        loader: Callable[..., Any],
    ) -> Any:
        if name == "weight":
            self._weight_dtype, dtype = dtype, torch.uint8  # see `set_weight_dtype`
        # An empty parameter is exempt from vLLM's check for missing tensors, which knows nothing of shards.
        placeholder = kind(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
        placeholder.weight_loader = loader
        self._placeholders[name] = placeholder
        self.layer.register_parameter(name, placeholder)
        return placeholder

    def _load_or_reload(self, tensor_key: Hashable, receive: Callable[[], None]) -> None:
        """Call `receive` for one tensor. On a reload, the last of the layer's tensors overwrites its weights."""
        if not self.is_installed:
            receive()
            return
        with self._reloads.receiving((id(self), tensor_key)):
            receive()
            if self.assemble():
                self._overwrite()
                self._reloads.note_whole(self)

    def require_own_loaders(self) -> None:
        """Refuse a model that replaces or wraps our loaders, since its own would work on an empty placeholder."""
        if not all(is_our_loader(getattr(self.layer, name).weight_loader) for name in self._placeholders):
            raise custom_loader_error(self.plans[0].layer.name)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.is_installed or is_left_out(layer):
            return
        self._build.after_last_tensor()
        if not self.assemble():
            self.require_own_loaders()
            self.refuse_missing_tensor()
        self._installed_requests = self.kernel_requests()
        for name, placeholder in self._placeholders.items():
            empty = type(placeholder)(
                torch.empty(0, dtype=placeholder.dtype, device=self._build.device), requires_grad=False
            )
            vars(empty).update(vars(placeholder))
            layer.register_parameter(name, empty)
        self.set_weight_dtype(is_loading=False)
        self._install(layer)
        self.is_installed = True
        for module in layer.modules():
            private.skip_layerwise_reload(module)
        # vLLM calls this on every module that has it, as a reload ends.
        layer.process_weights_after_loading = self._reloads.finish
        if self.is_offloaded:
            offload.offer(layer, self.plans[0].layer.name)

    def set_weight_dtype(self, is_loading: bool) -> None:
        """Give the `weight` placeholder the checkpoint's dtype while it loads, and uint8 afterwards.

        vLLM warns of any other dtype during loading. Afterwards, models would multiply by a 16-bit `weight`
        themselves, and MLA casts its input to the weight's dtype unless that is one such as uint8.
        """
        if isinstance(weight := getattr(self.layer, "weight", None), Placeholder):
            weight.data = torch.empty_like(weight, dtype=self._weight_dtype if is_loading else torch.uint8)

    @torch.no_grad()
    def _overwrite(self) -> None:
        """Copy reloaded weights into the old tensors, whose addresses compiled and captured graphs hold."""
        has_same_cases = self.kernel_requests() == self._installed_requests
        reloaded = nn.Module()
        if has_same_cases:
            self._install(reloaded)
        old, new = dict(_tensors_under(self.layer)), dict(_tensors_under(reloaded))
        if not has_same_cases or any(_layout(old, name) != _layout(new, name) for name in new):
            raise CheckpointError(
                f"the new tensors of {self.plans[0].layer.name} need another layout than the old ones, in their "
                "scales or their column order. Start a new engine on the new checkpoint."
            )
        for name, tensor in new.items():
            # An expanded tensor cannot be written along its axes of stride 0, so only their first element is.
            once = tuple(slice(None if stride else 1) for stride in old[name].stride())
            old[name].data[once].copy_(tensor[once])


def _layout(tensors: Mapping[str, Tensor], name: str) -> object:
    return name in tensors and (tensors[name].shape, tensors[name].dtype)


def _tensors_under(root: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor under a module by its path, including the plain attributes that vLLM's kernels keep."""
    for path, module in root.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}", value
