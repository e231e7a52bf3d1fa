"""Hand a layer that is left as stored to stock vLLM's own method, wherever we cannot match stock on it.

The table of what vLLM runs foresees most such layers. Stock is also asked at each start which kernel it would pick, so
a kernel or a rule that the table does not know costs no speed.
"""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from vllm_mixedq.engine.loading.geometry import geometry_of
from vllm_mixedq.engine.methods.base import QuantizedMethod
from vllm_mixedq.errors import CheckpointError, UnsupportedError, printable
from vllm_mixedq.recipes.handover import can_hand_over, deep_gemm_rounds_again, handed_over
from vllm_mixedq.recipes.plans import LayerPlan
from vllm_mixedq.schemes.schema import FP8_TENSOR, WHOLE, WeightScheme
from vllm_mixedq.utils.formatting import cause_of

if TYPE_CHECKING:
    from vllm_mixedq.engine.methods.build import ModelBuild

PlannedLayer = LinearBase | RoutedExperts | VocabParallelEmbedding
"""The layers of vLLM's that a recipe applies to."""
LayerPlans = tuple[LayerPlan, ...]
"""A linear layer's plan, or those of a layer of experts' gate/up and down."""

AnyMethod = TypeVar("AnyMethod", bound=QuantizeMethodBase)

_UNQUANTIZED_METHODS = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod)
_FIRST_FP8_SM = 89
_LINEAR_KERNELS = "vllm.model_executor.kernels.linear"


class StockPick(NamedTuple):
    """What stock's method does with a layer: it picks a kernel's class, runs an op of its own, or refuses."""

    kernel_class: type | None = None
    refusal: str | None = None


class Handover:
    """Decides, for each layer, between our method and stock's.

    `config` is stock's, or None with a `refusal`. With neither, stock cannot be asked, and the table alone decides.
    """

    def __init__(
        self, build: "ModelBuild", config: QuantizationConfig | None = None, refusal: str | None = None
    ) -> None:
        self._build = build
        self._config = config
        self._refusal = refusal
        self._picks: dict[object, StockPick] = {}
        self._reasons: dict[object, str | None] = {}

    def method_for(
        self, layer: PlannedLayer, plans: LayerPlans, own_method: Callable[[LayerPlans], QuantizedMethod]
    ) -> QuantizeMethodBase:
        """Return stock's method for a layer that is being built, or else the one that `own_method` makes."""
        build, own = self._build, tuple(plan.own or plan for plan in plans)
        reason = next((plan.why_stock for plan in plans if plan.why_stock), None)
        if not can_hand_over(own, build.machine):
            return self._keep(own, own_method, "its gate, up and down projections are stored in different ways")
        reason = reason or _why_layer_is_unusual(layer)
        if self._config is None and self._refusal is None:
            return self._hand_over(layer, own, reason) if reason else self._keep(own, own_method)
        key = _kernel_key(layer, own)
        pick = self._ask_stock(layer, key, own[0].shards[0].stored)
        if pick.refusal is not None or self._would_round_again(pick, own):
            return self._keep(own, own_method, pick.refusal)
        if reason is None:
            if key not in self._reasons:
                self._reasons[key] = self._why_not_matched(layer, pick, own_method(own))
            reason = self._reasons[key]
        return self._hand_over(layer, own, reason) if reason else self._keep(own, own_method)

    def _keep(
        self, plans: LayerPlans, own_method: Callable[[LayerPlans], QuantizedMethod], refusal: str | None = None
    ) -> QuantizeMethodBase:
        for shard in (plan.shards[0] for plan in plans):
            if shard.stock_only:
                raise UnsupportedError(
                    f"{printable(shard.shard.name)} is stored as {shard.stock_only.name}. mixedq cannot load that, "
                    f"since {shard.stock_only.reason}, and nor can stock vLLM here: {refusal}. "
                    "Use another checkpoint of the model, or the 16-bit one."
                )
        self._build.record(plans)
        method = own_method(plans)
        assert isinstance(method, QuantizeMethodBase)
        return method

    def _hand_over(self, layer: PlannedLayer, own: LayerPlans, reason: str) -> QuantizeMethodBase:
        plans = tuple(handed_over(plan, reason) for plan in own)
        self._build.record(plans)
        if self._build.device.type == "meta":
            return with_plans(_stand_in_for_explain(layer), plans)
        assert self._config is not None
        layer.quant_config = self._config
        method = self._config.get_quant_method(layer, _prefix(layer))
        assert method is not None
        return with_plans(method, plans)

    def _ask_stock(self, layer: PlannedLayer, key: object, stored: WeightScheme | None) -> StockPick:
        if self._config is None:
            return StockPick(refusal=self._refusal)
        scratch = _scratch_copy(layer)
        try:
            with torch.device("meta"):
                method = self._config.get_quant_method(scratch, _prefix(layer))
                if method is None or isinstance(method, _UNQUANTIZED_METHODS):
                    return StockPick(refusal="it takes the layer for a 16-bit one")
                if refusal := _why_load_would_fail(method, stored, self._build.machine.device.sm):
                    return StockPick(refusal=refusal)
                if key not in self._picks:
                    _create_weights(method, scratch)
                    self._picks[key] = StockPick(kernel_class_of(method, scratch))
        except Exception as failure:  # stock's methods refuse shapes, cards and settings, each in its own way
            return StockPick(refusal=cause_of(failure, all_lines=True))
        return self._picks[key]

    def _would_round_again(self, pick: StockPick, plans: LayerPlans) -> bool:
        """Say whether stock's kernel would change the stored values, the one thing that we do not follow it in."""
        is_deep_gemm = pick.kernel_class is not None and "deepgemm" in pick.kernel_class.__name__.lower()
        return is_deep_gemm and deep_gemm_rounds_again(plans[0].shards[0].weight, self._build.machine.target)

    def _why_not_matched(self, layer: PlannedLayer, pick: StockPick, trial: QuantizedMethod) -> str | None:
        """Return why our default kernel would differ from stock's. `trial` is a method made only to be asked."""
        self._build.methods.remove(trial)
        whole = trial.expected_cases_without_layer(getattr(layer, "params_dtype", torch.get_default_dtype()))[-1]
        candidates = (one for one in self._build.kernels.candidates(whole.case, None) if one.is_stock)
        default = next(candidates, None)
        if pick.kernel_class is None:
            return "stock's method for it has no kernel that mixedq could autotune"
        if default is not None and default.name == pick.kernel_class.__name__:
            return None
        return f"stock runs it on {pick.kernel_class.__name__}, which would not be mixedq's default"


def plans_of(layer: nn.Module) -> LayerPlans:
    """Return the plans on a layer's method. One that was built with no quantization config has none."""
    return getattr(getattr(layer, "quant_method", None), "plans", ())


def with_plans(method: AnyMethod, plans: LayerPlans) -> AnyMethod:
    """Return one of vLLM's methods, having put its layer's plans on it as our own methods have them."""
    method.plans = plans  # type: ignore[attr-defined]
    return method


def _why_load_would_fail(method: QuantizeMethodBase, stored: WeightScheme | None, sm: int) -> str | None:
    """Return why the weights would fail to load, for methods that stock builds for experts without complaint."""
    name = type(method).__name__
    if name == "ModelOptFp8MoEMethod" and stored not in (None, FP8_TENSOR):
        return "it loads ModelOpt's FP8 experts only with per-tensor scales"
    if name == "CompressedTensorsW4A8Fp8MoEMethod" and sm < _FIRST_FP8_SM:
        return "its W4A8 experts need FP8 tensor cores"
    return None


def kernel_class_of(method: QuantizeMethodBase, layer: nn.Module) -> type | None:
    """Return the class of the kernel that one of stock's methods has picked, whatever it calls it."""
    # compressed-tensors and Quark keep theirs on the layer's scheme.
    for holder in (method, getattr(method, "scheme", None), getattr(layer, "scheme", None)):
        for value in getattr(holder, "__dict__", {}).values():
            if type(value).__module__.startswith(_LINEAR_KERNELS) and hasattr(value, "apply_weights"):
                return type(value)
    return getattr(method, "experts_cls", None)


def take_column_groups(layer: PlannedLayer) -> None:
    """Give a handed-over layer somewhere to put GPTQ's `g_idx`, which stock drops before it reaches any layer."""
    first = plans_of(layer)[0].shards[0]
    if first.storage is not None and first.storage.role_of("g_idx") is None:
        return
    name, width = first.shard.name, first.weight.block[1] if first.weight else None

    def weight_loader(param: Tensor, loaded_weight: Tensor, *_: object, **__: object) -> bool:
        groups = loaded_weight.flatten().long()
        in_order = torch.arange(len(groups), device=groups.device) // (len(groups) if width in (None, WHOLE) else width)
        if not torch.equal(groups, in_order if width else groups.sort().values):
            raise CheckpointError(
                f"the columns of {printable(name)} are reordered, although its config has `desc_act: false`, and stock "
                "vLLM's method would ignore that. Set `desc_act: true` in the checkpoint's config."
            )
        return True

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    for leaf in ("w13_g_idx", "w2_g_idx") if isinstance(layer, RoutedExperts) else ("g_idx",):
        if not hasattr(layer, leaf):
            sink = nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
            vars(sink)["weight_loader"] = weight_loader
            layer.register_parameter(leaf, sink)


def _why_layer_is_unusual(layer: PlannedLayer) -> str | None:
    if not isinstance(layer, RoutedExperts):
        # Mamba merges the projection's slices only where the TP size divides its groups.
        is_cut_by_mamba = type(layer) is ColumnParallelLinear and layer.prefix.endswith("in_proj") and layer.tp_size > 1
        return "the model loads its tensors in a way of its own" if is_cut_by_mamba else None
    if layer.moe_config.has_bias:
        return "vLLM's kernels cannot be autotuned on experts that have a bias"
    if layer.expert_map_manager.num_fused_shared_experts or getattr(layer, "expert_substitution", None) is not None:
        return "the layer holds more than its routed experts"
    return None


def _prefix(layer: PlannedLayer) -> str:
    return layer.layer_name if isinstance(layer, RoutedExperts) else layer.prefix


def _kernel_key(layer: PlannedLayer, plans: LayerPlans) -> object:
    """Return what is equal for layers that stock gives the same kernel."""
    moe = getattr(layer, "moe_config", None)
    routing = moe and (moe.routing_method, moe.experts_per_token, moe.activation, moe.has_bias)
    rows = [tuple(shard.local_rows for shard in plan.layer.shards) for plan in plans]
    sizes = tuple(zip(rows, (plan.layer.local_cols for plan in plans), strict=True))
    return type(layer), sizes, routing, plans[0].shards[0].storage, plans[0].shards[0].stock_only


def _scratch_copy(layer: PlannedLayer) -> PlannedLayer:
    """Return a copy of a half-built layer, for stock's method to write on."""
    scratch = copy.copy(layer)
    for name in ("_parameters", "_buffers", "_modules", "moe_config"):
        if name in vars(layer):
            vars(scratch)[name] = copy.copy(vars(layer)[name])
    return scratch


def _create_weights(method: QuantizeMethodBase, scratch: PlannedLayer) -> None:
    """Finish the copy as its constructor would. That is where most of stock's methods pick a kernel."""
    dtype = getattr(scratch, "params_dtype", torch.get_default_dtype())
    scratch.quant_method = method
    if isinstance(scratch, RoutedExperts):
        moe = scratch.moe_config
        assert isinstance(method, FusedMoEMethodBase)
        hidden, inner = method.maybe_roundup_sizes(
            hidden_size=moe.hidden_dim,
            intermediate_size_per_partition=moe.intermediate_size_per_partition,
            act_dtype=moe.in_dtype,
            moe_parallel_config=moe.moe_parallel_config,
        )
        scratch.hidden_size = moe.hidden_dim = hidden
        scratch.intermediate_size_per_partition = moe.intermediate_size_per_partition = inner
        method.create_weights(
            layer=scratch,
            num_experts=moe.num_local_experts,
            global_num_experts=moe.num_experts,
            hidden_size=hidden,
            unpadded_hidden_size=moe.hidden_dim_unpadded,
            intermediate_size_per_partition=inner,
            params_dtype=dtype,
            weight_loader=scratch.weight_loader,
        )
        return
    geometry = geometry_of(scratch)
    vars(scratch).setdefault("tp_size", 1)
    vars(scratch).setdefault("tp_rank", 0)
    method.create_weights(
        layer=scratch,
        input_size_per_partition=len(geometry.cols),
        output_partition_sizes=getattr(scratch, "output_partition_sizes", [scratch.output_size]),
        input_size=scratch.input_size,
        output_size=scratch.output_size,
        params_dtype=dtype,
        weight_loader=scratch.weight_loader,
    )


def _stand_in_for_explain(layer: PlannedLayer) -> QuantizeMethodBase:
    """Return a 16-bit method. `explain` sizes a layer by its plan, and may be planning for a card that is not here."""
    if isinstance(layer, RoutedExperts):
        return UnquantizedFusedMoEMethod(layer.moe_config)
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod()
