"""Which experts, and which rows and columns of each, one rank holds."""

from typing import NamedTuple

from vllm.distributed.eplb.eplb_state import EplbState
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_mixedq.checkpoints.experts import ExpertSizes
from vllm_mixedq.engine.compat import private
from vllm_mixedq.engine.loading.geometry import Geometry, Span, share
from vllm_mixedq.errors import UnsupportedError
from vllm_mixedq.schemes.schema import ceil_div

_MX_GROUP = 32


class ExpertGeometry(NamedTuple):
    """The experts that one rank holds, and `inner`, its part of each one's intermediate size."""

    hidden: int
    inner: Span
    experts: tuple[int, ...]
    """The checkpoint's number of each expert on this rank. Load balancing can place an expert twice."""
    is_gated: bool
    is_interleaved: bool
    """Gate's and up's rows alternate, as in gpt-oss."""
    interleaves_outputs: bool = False
    """The model needs them to alternate, and the checkpoint has them apart, so it is their outputs that are merged."""

    @property
    def sizes(self) -> ExpertSizes:
        return ExpertSizes(self.hidden, self.inner.total, len(self.inner), self.experts)

    @property
    def gate_up(self) -> Geometry:
        inner, cols = self.inner, Span(self.hidden, 0, self.hidden)
        if self.is_interleaved:
            return Geometry(("w1",), (Span(2 * inner.total, 2 * inner.start, 2 * inner.stop),), cols)
        return Geometry(("w1", "w3"), (inner, inner), cols) if self.is_gated else Geometry(("w1",), (inner,), cols)

    @property
    def down(self) -> Geometry:
        return Geometry(("w2",), (Span(self.hidden, 0, self.hidden),), self.inner)


def expert_geometry_of(
    layer: RoutedExperts, tp_size: int | None, *, is_stored_as_mx: bool, has_gate_apart: bool
) -> ExpertGeometry:
    """Return this rank's part of a layer of experts.

    With `tp_size`, the layer was built for one rank, and the result is rank 0's part of it at that size.
    """
    moe, name = layer.moe_config, layer.layer_name
    rank, size, total = moe.tp_rank, tp_size or moe.tp_size, moe.intermediate_size
    alternates = moe.activation.value == "swigluoai"
    is_interleaved = alternates and not has_gate_apart
    inner = share(name, total, rank, size)
    if is_interleaved and is_stored_as_mx:
        # gpt-oss splits its tensors over ranks itself, at the boundaries of MX groups.
        length = ceil_div(total // _MX_GROUP, size) * _MX_GROUP
        inner = Span(total, min(rank * length, total), min((rank + 1) * length, total))
    redundant = moe.num_experts - moe.num_logical_experts
    logical = EplbState.build_initial_global_physical_to_logical_map(moe.num_logical_experts, redundant)
    expert_map = private.expert_map(layer)
    local_ids = list(range(len(logical))) if expert_map is None else expert_map.tolist()
    held = sorted((local, expert) for local, expert in zip(local_ids, logical, strict=False) if local >= 0)
    return ExpertGeometry(
        moe.hidden_dim,
        inner,
        tuple(expert for _, expert in held),
        moe.is_act_and_mul,
        is_interleaved,
        alternates and has_gate_apart,
    )


def refuse_unusual_layout(layer: RoutedExperts) -> None:
    """Refuse a layer whose stack holds anything but the checkpoint's routed experts."""
    if layer.expert_map_manager.num_fused_shared_experts:
        raise UnsupportedError(
            f"{layer.layer_name} holds its shared experts among the routed ones, where mixedq cannot give them their "
            "own rules. Turn off the fusion of shared experts, or add `ignore: [experts]` to the recipe."
        )
    if getattr(layer, "expert_substitution", None) is not None:
        raise UnsupportedError(
            f"mixedq does not quantize {layer.layer_name}, since some of its experts are substituted. "
            "Add `ignore: [experts]` to the recipe."
        )
