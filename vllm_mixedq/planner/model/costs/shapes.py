"""The sizes of a model's layers, as far as time and memory depend on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import Unit
from vllm_mixedq.schemes.schema import size_in_bytes

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_STATE_SIZE_NAMES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
# Transformers pads the first token of a recurrent layer to a whole chunk.
_CHUNK_TOKENS = 64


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


class Mixer(NamedTuple):
    """How a layer mixes tokens: by attention, or by a recurrence. Sizes are for one token, but for the state's."""

    kv_values: int = 0
    """The keys and values that all the heads read."""
    cached_values: int = 0
    """What the KV cache keeps of them."""
    latent_size: int = 0
    """In latent attention, the width from which they are expanded at every step."""
    unfused_heads: int = 0
    """The heads whose scores are held in memory, as they are not under a fused kernel."""
    recurrent_width: int = 0
    state_values: int = 0

    def cache_values(self, seq_length: int) -> int:
        """Return the values that generating one sample keeps."""
        return seq_length * self.cached_values + self.state_values

    def step_values(self, seq_length: int) -> int:
        """Return the most that one step of generating a sample takes, beside the cache."""
        if self.recurrent_width:
            return _CHUNK_TOKENS * self.working_values(seq_length)
        # The cache is copied as it grows. Keys and values may also be spelled out for every head.
        is_expanded = self.latent_size or self.unfused_heads
        return seq_length * (self.cached_values + (2 * self.kv_values if is_expanded else self.cached_values))

    def working_values(self, seq_length: int) -> int:
        """Return the values that mixing takes for a token, with no gradients."""
        return 3 * self.unfused_heads * seq_length + 8 * self.recurrent_width


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """A decoder layer, or with a `layer_idx` of None, the modules outside them."""

    layer_idx: int | None
    units: Sequence[UnitShape]
    other_values: int = 0
    """The parameters that are in no matrix, such as norms."""
    mixer: Mixer = field(default_factory=Mixer)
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

    def graph_values(self, seq_length: int) -> int:
        """Return the values that autograd holds for a token, beside the traces that outlive it."""
        values = 2 * self.outputs_per_token + self.inputs_per_token
        return values + self.mixer.working_values(seq_length) + 12 * self.mixer.recurrent_width

    def forward_flops(self, seq_length: int) -> int:
        """Return the floating-point operations of one token."""
        return 2 * (self.active_weights + seq_length * self.mixer.kv_values + 4 * self.mixer.state_values)

    def loaded_bytes(self, itemsize: int) -> int:
        return (self.num_weights + self.other_values) * itemsize

    def loading_bytes(self) -> int:
        """Return what reading its largest matrix takes beside the result, which is the matrix as stored."""
        return max((shape.stored_bytes // shape.num_matrices for shape in self.units), default=0)


class ModelShape:
    """A model's layers as `LayerShape`s. A tied head has no weights of its own, and is not among `outside`."""

    def __init__(self, model: Model) -> None:
        self.hidden_size, self.vocab_size = model.embedding.cols, model.head.rows
        self.layers = [_decoder_layer_shape(model, layer_idx) for layer_idx in range(len(model.layers))]
        self.drafts = [
            LayerShape(layer_idx=layer_idx, units=_unit_shapes(model, layer_idx, len(model.layers) - 1), is_draft=True)
            for layer_idx in range(len(model.layers), len(model.layers) + model.num_draft_layers)
        ]
        others = _values_in(module for _, module in model.modules_of(None))
        self.outside = LayerShape(layer_idx=None, units=_unit_shapes(model, None, 0), other_values=others)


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


def _config_of(model: Model, layer_idx: int) -> Any:
    """Return a layer's config. In some models, such as Gemma 4, sizes differ between layers."""
    is_mixed = getattr(model.config, "is_heterogeneous", False)
    return model.config.per_layer_config[layer_idx] if is_mixed else model.config


def _unit_shapes(model: Model, layer_idx: int | None, config_idx: int) -> list[UnitShape]:
    top_k = _first_of(_config_of(model, config_idx), *_TOP_K_NAMES)
    units = (unit for unit in model.units_in(layer_idx) if not (model.is_tied and unit.matrices[0] is model.head))
    return [_unit_shape(model, unit, top_k) for unit in units]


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


def _decoder_layer_shape(model: Model, layer_idx: int) -> LayerShape:
    config, modules = _config_of(model, layer_idx), list(model.layers[layer_idx].modules())
    # Linear attention and state-space layers start with a short convolution over their channels.
    if width := sum(module.out_channels for module in modules if isinstance(module, nn.Conv1d)):
        mixer = Mixer(recurrent_width=width, state_values=width * (_first_of(config, *_STATE_SIZE_NAMES) or 1))
    else:
        mixer = _attention(config, model)
    units = _unit_shapes(model, layer_idx, layer_idx)
    return LayerShape(layer_idx=layer_idx, units=units, other_values=_values_in(modules), mixer=mixer)


def _attention(config: Any, model: Model) -> Mixer:
    num_heads = _first_of(config, "num_attention_heads") or 1
    key_size = _first_of(config, "qk_head_dim", "head_dim") or model.embedding.cols // num_heads
    value_size = _first_of(config, "v_head_dim") or key_size
    cached = (_first_of(config, "num_key_value_heads") or num_heads) * (key_size + value_size)
    if latent := _first_of(config, "kv_lora_rank"):
        cached = latent + (_first_of(config, "qk_rope_head_dim") or 0)
    # The CPU's fused attention needs keys and values of one size.
    is_fused = config._attn_implementation != "eager" and (model.device.type != "cpu" or value_size == key_size)
    return Mixer(
        kv_values=num_heads * (key_size + value_size),
        cached_values=cached,
        latent_size=latent or 0,
        unfused_heads=0 if is_fused else num_heads,
    )


def _values_in(modules: Iterable[nn.Module]) -> int:
    return sum(value.numel() for module in modules for value in module._parameters.values() if value is not None)


def _first_of(config: Any, *names: str) -> int | None:
    """Return the first of these settings that the config has as one number."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value > 0), None)
