"""The sizes of a model's layers, as far as time and memory depend on them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import Unit
from vllm_mixedq.schemes.schema import size_in_bytes

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_STATE_SIZE_NAMES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")


@dataclass(frozen=True, kw_only=True, eq=False)
class UnitShape:
    """A unit as equal groups of matrices that read one input. It has one group, or one for each expert."""

    unit: Unit
    rows: int
    """Those of one group."""
    cols: int
    group_size: int
    num_groups: int
    groups_per_token: int
    is_protected: bool
    stored_bytes: int
    stored_bits: int
    """The width of its element type on disk."""

    @property
    def num_weights(self) -> int:
        return self.rows * self.cols * self.num_groups

    @property
    def num_matrices(self) -> int:
        return self.group_size * self.num_groups


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """A decoder layer, or with a `layer_idx` of None, the modules outside them."""

    layer_idx: int | None
    units: Sequence[UnitShape]
    other_values: int = 0
    """The parameters that are in no matrix, such as norms."""
    recurrent_width: int = 0
    """The channels of its linear attention or state-space mixer, if it has one."""
    is_draft: bool = False
    """Whether it is exported and never run."""

    @property
    def num_weights(self) -> int:
        return sum(shape.num_weights for shape in self.units)

    @property
    def stored_bytes(self) -> int:
        return sum(shape.stored_bytes for shape in self.units) + 2 * self.other_values

    @property
    def active_weights(self) -> int:
        """The weights that one token is multiplied by."""
        return sum(shape.rows * shape.cols * shape.groups_per_token for shape in self.units)

    @property
    def inputs_per_token(self) -> int:
        return sum(shape.cols * shape.groups_per_token for shape in self.units)

    @property
    def outputs_per_token(self) -> int:
        return sum(shape.rows * shape.groups_per_token for shape in self.units)

    def loaded_bytes(self, itemsize: int) -> int:
        return (self.num_weights + self.other_values) * itemsize

    def loading_bytes(self) -> int:
        """Return what reading its largest matrix takes beside the result, which is the matrix as stored."""
        return max((shape.stored_bytes // shape.num_matrices for shape in self.units), default=0)


class ModelShape:
    """A model's layers as `LayerShape`s. A tied head has no weights of its own, and is not among `outside`."""

    def __init__(self, model: Model) -> None:
        self._config = config = model.config
        top_k = _first_of(config, _TOP_K_NAMES)
        by_layer: dict[int | None, list[UnitShape]] = defaultdict(list)
        drafts: dict[int | None, list[UnitShape]] = defaultdict(list)
        for unit in model.units:
            if not (model.is_tied and unit.matrices[0] is model.head):
                is_draft = getattr(unit, "is_draft", False)
                (drafts if is_draft else by_layer)[unit.layer_idx].append(_unit_shape(model, unit, top_k))
        self.layers = [_layer_shape(number, layer, by_layer[number]) for number, layer in enumerate(model.layers)]
        self.drafts = [LayerShape(layer_idx=number, units=units, is_draft=True) for number, units in drafts.items()]
        around = model.network.base_model.named_modules(memo=set(model.layers))
        others = _values_in(module for _, module in around)
        self.outside = LayerShape(layer_idx=None, units=by_layer[None], other_values=others)
        self.hidden_size = model.embedding.cols
        self.vocab_size = 0 if model.head is None else model.head.rows
        self.num_heads = _first_of(config, ("num_attention_heads",)) or 1
        self.head_size = _first_of(config, ("qk_head_dim", "head_dim")) or self.hidden_size // self.num_heads
        value_size = _first_of(config, ("v_head_dim",)) or self.head_size
        self.kv_width = (_first_of(config, ("num_key_value_heads",)) or self.num_heads) * (self.head_size + value_size)
        # The CPU's fused attention needs keys and values of one size.
        is_unfused = model.device.type == "cpu" and value_size != self.head_size
        self._holds_scores = is_unfused or getattr(config, "_attn_implementation", None) == "eager"

    def scores_per_token(self, layer: LayerShape, seq_length: int) -> int:
        """Return how many attention scores a token has in memory, which is none under a fused kernel."""
        return self.num_heads * seq_length if self._holds_scores and not layer.recurrent_width else 0

    def graph_values(self, layer: LayerShape, seq_length: int) -> int:
        """Return the values that autograd holds for a token in a layer, beside the traces that outlive it."""
        values = 2 * layer.outputs_per_token + layer.inputs_per_token
        return values + 3 * self.scores_per_token(layer, seq_length) + 10 * layer.recurrent_width

    def forward_flops(self, layer: LayerShape, seq_length: int) -> int:
        """Return the floating-point operations of one token in a layer."""
        return 2 * layer.active_weights + 4 * seq_length * self.num_heads * self.head_size

    def cached_values(self, layer: LayerShape, seq_length: int) -> int:
        """Return the values that generating one sample keeps for a layer: its KV cache, or its recurrent state."""
        if layer.recurrent_width:
            return layer.recurrent_width * (_first_of(self._config, _STATE_SIZE_NAMES) or 1)
        return seq_length * self.kv_width


def stored_bits(model: Model, matrix: Matrix) -> int:
    """Return the width of a matrix's element type on disk."""
    if (scheme := model.stored[matrix][0].stored) is not None:
        return scheme.element.bits
    info = model.files.tensors.get(matrix.source.tensor)
    return 32 if info is not None and info.dtype == "F32" else 16


def _stored_bytes(model: Model, matrix: Matrix) -> int:
    if (scheme := model.stored[matrix][0].stored) is None:
        return matrix.rows * matrix.cols * stored_bits(model, matrix) // 8
    return size_in_bytes(scheme, matrix.rows, matrix.cols)


def _unit_shape(model: Model, unit: Unit, top_k: int | None) -> UnitShape:
    num_groups = unit.num_experts or 1
    group = unit.matrices[: len(unit.matrices) // num_groups]
    return UnitShape(
        unit=unit,
        rows=sum(matrix.rows for matrix in group),
        cols=group[0].cols,
        group_size=len(group),
        num_groups=num_groups,
        groups_per_token=min(top_k or num_groups, num_groups),
        is_protected=unit.is_protected,
        stored_bytes=sum(_stored_bytes(model, matrix) for matrix in unit.matrices),
        stored_bits=stored_bits(model, group[0]),
    )


def _layer_shape(layer_idx: int, layer: nn.Module, units: Sequence[UnitShape]) -> LayerShape:
    modules = list(layer.modules())
    # Each of these mixers starts with a short convolution over its channels.
    width = sum(module.out_channels for module in modules if isinstance(module, nn.Conv1d))
    return LayerShape(layer_idx=layer_idx, units=units, other_values=_values_in(modules), recurrent_width=width)


def _values_in(modules: Iterable[nn.Module]) -> int:
    return sum(value.numel() for module in modules for value in module._parameters.values() if value is not None)


def _first_of(config: Any, names: Sequence[str]) -> int | None:
    """Return the first of these settings that the config has as one number."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value > 0), None)
