"""Which layers of an export stock vLLM and Transformers will refuse."""

from collections import defaultdict
from collections.abc import Iterator

from vllm_mixedq.planner.export import portability
from vllm_mixedq.planner.export.checks import schemes_of, shares_one_table
from vllm_mixedq.planner.export.rounding import groups_of
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans, Unit


def _layers(model: Model) -> Iterator[tuple[str, list[Unit]]]:
    """Yield each of vLLM's layers with its units. Both sides of an MoE layer are one layer to vLLM."""
    layers: dict[str, list[Unit]] = defaultdict(list)
    for unit in model.units:
        layers[unit.name.rpartition(".")[0] if unit.num_experts else unit.name].append(unit)
    yield from layers.items()


def _head_size(model: Model) -> int:
    config = model.config
    # As an attribute, `head_dim` raises where it varies by layer.
    return vars(config).get("head_dim") or config.hidden_size // (getattr(config, "num_attention_heads", 0) or 1)


def stock_refusals(model: Model, plans: MatrixPlans, tp: int = 1) -> dict[str, str]:
    """Return the layers that stock vLLM refuses on `tp` tensor-parallel ranks, each with the reason."""
    found = {}
    for name, units in _layers(model):
        is_experts = bool(units[0].num_experts)
        schemes = [schemes_of(matrix, plans) for unit in units for matrix in unit.matrices]
        weight, input = schemes[0]
        reasons = [portability.why_stock_refuses_mix(schemes, is_experts)]
        if model.embedding in units[0].matrices and weight:
            if shares_one_table(model, plans):
                reasons.append("it ties only a 16-bit embedding to the output head")
            if not weight.element.is_integer:
                reasons.append("it takes only integer embeddings")
        for unit in units:
            group = next(groups_of(unit))
            rows = [plan.shard.rows or matrix.rows for matrix in group for plan in plans[matrix]]
            reasons.append(
                portability.why_stock_refuses(
                    weight, input, rows, group[0].cols, is_experts, tp=tp, name=unit.name, head_size=_head_size(model)
                )
            )
        if reason := next(filter(None, reasons), None):
            found[name] = reason
    return found


def transformers_refusals(model: Model, plans: MatrixPlans) -> dict[str, str]:
    """Return the layers that Transformers refuses, each with the reason."""
    experts = [matrix for unit in model.units if unit.num_experts for matrix in unit.matrices]
    schemes = [schemes_of(matrix, plans) for matrix in experts]
    for_experts = None
    if any(weight for weight, _ in schemes):
        for_experts = portability.why_transformers_refuses_experts(schemes, experts[0].source.expert is not None)
    found = {}
    for name, units in _layers(model):
        for unit in units:
            for matrix in unit.matrices:
                weight, input = schemes_of(matrix, plans)
                # Experts are decoded to 16 bits as they load, and their inputs are not quantized.
                reason = portability.why_transformers_refuses(weight, None if unit.num_experts else input, matrix.cols)
                if matrix is model.embedding and weight:
                    reason = "it takes no quantized embedding"
                if reason := (for_experts if unit.num_experts and weight else None) or reason:
                    found[name] = reason
    return found
