"""Which layers of an export stock vLLM and Transformers will refuse, or would load with weights that they make up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from vllm_mixedq.checkpoints import roles, vllm_models
from vllm_mixedq.checkpoints.formats.compressed_tensors_writer import format_of
from vllm_mixedq.planner.export import portability
from vllm_mixedq.planner.export.calibration.static_scales import needs_input_scale
from vllm_mixedq.planner.export.checks import schemes_of, shares_one_table
from vllm_mixedq.planner.export.rounding import groups_of
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix, PresortedExperts, RearrangedRows
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.schemes.names import name_of


def _layers(units: Iterable[Unit]) -> Iterator[tuple[str, list[Unit]]]:
    """Yield each of vLLM's layers with its units. Both sides of an MoE layer are one layer to vLLM."""
    layers: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        layers[unit.name.rpartition(".")[0] if unit.num_experts else unit.name].append(unit)
    yield from layers.items()


def stock_refusals(model: Model, plans: MatrixPlans, tp: int = 1) -> dict[str, str]:
    """Return the layers that stock vLLM refuses on `tp` tensor-parallel ranks, each with the reason."""
    return _first_reasons((name, _why_stock_refuses(model, plans, units, tp)) for name, units in _layers(model.units))


def _first_reasons(layers: Iterable[tuple[str, Iterable[str | None]]]) -> dict[str, str]:
    return {name: reason for name, reasons in layers if (reason := next(filter(None, reasons), None))}


def _why_stock_refuses(model: Model, plans: MatrixPlans, units: list[Unit], tp: int) -> Iterator[str | None]:
    first, model_type = units[0], model.config.model_type
    is_experts = bool(first.num_experts)
    schemes = [schemes_of(matrix, plans) for unit in units for matrix in unit.matrices]
    yield portability.why_stock_refuses_mix(schemes, is_experts)
    weight, input = schemes[0]
    if weight is None or (model.head in first.matrices and shares_one_table(model, plans)):
        return
    if model.embedding in first.matrices and shares_one_table(model, plans):
        yield "it ties only a 16-bit embedding to the output head"
    protection = roles.protection_of(*first.layer.shards[0].names, kind=first.layer.kind)
    yield portability.why_stock_refuses_kind(weight, protection.kind if protection else None, model_type)
    if is_experts and model_type in vllm_models.INTERLEAVE_THEIR_EXPERTS:
        yield "it reads this architecture's experts only with gate and up interleaved"
    reads_alike = is_experts and model_type in vllm_models.READ_ALL_EXPERTS_ALIKE
    if reads_alike and any(_stays_stacked(others, plans) for _, others in _layers(model.units)):
        yield "it reads this architecture's experts one by one only if no layer keeps its 16-bit stacks"
    matrix = first.matrices[0]
    if vllm_models.row_order(model.config, matrix.name, matrix.rows):
        has_other_tensors = format_of(weight, input) == "pack-quantized" or weight.global_scale
        has_other_tensors |= needs_input_scale(plans[matrix][0])
        if not vllm_models.survives_reordering(model.config, weight, has_other_tensors=has_other_tensors):
            yield f"it reorders this layer's rows, in a way that is wrong for {name_of(weight)}"
    for unit in units:
        group = next(groups_of(unit))
        rows = [plan.shard.rows or matrix.rows for matrix in group for plan in plans[matrix]]
        yield portability.why_stock_refuses(
            weight, input, rows, group[0].cols, is_experts, tp=tp, name=unit.name, head_size=model.head_size
        )


def _stays_stacked(units: Iterable[Unit], plans: MatrixPlans) -> bool:
    """Say whether the export copies a layer's experts as the 16-bit stacks that they are."""
    matrices = (matrix for unit in units for matrix in unit.matrices)
    return all(m.source.expert is not None and not (plans[m][0].weight or plans[m][0].storage) for m in matrices)


def transformers_refusals(model: Model, plans: MatrixPlans) -> dict[str, str]:
    """Return the layers that Transformers refuses, each with the reason. It does not read MTP layers."""
    layers = dict(_layers(unit for unit in model.units if not unit.is_draft))
    modules = list(model.network.modules())
    rearranged = {matrix for module in modules if isinstance(module, RearrangedRows) for matrix in module.matrices}
    # It gives these a linear layer for each projection, where it decodes other experts into 16-bit stacks.
    has_linear_experts = any(isinstance(module, PresortedExperts) for module in modules)
    stacked = {name for name, units in layers.items() if _stays_stacked(units, plans)}
    unstacked = (unit for name, units in layers.items() if name not in stacked for unit in units)
    experts = [matrix for unit in unstacked if unit.num_experts for matrix in unit.matrices]
    for_experts = _why_experts_are_not_decoded(model, plans, experts) if experts else None

    def why_refused(name: str, unit: Unit, matrix: Matrix) -> str | None:
        weight, input = schemes_of(matrix, plans)
        if name in stacked:
            return "it reads this architecture's experts only one by one, not stacked" if has_linear_experts else None
        if unit.num_experts and not has_linear_experts:
            # Their inputs are not quantized.
            return for_experts or portability.why_transformers_refuses(weight, None, matrix.cols)
        if weight is None:
            return None
        if matrix is model.embedding:
            return "it takes no quantized embedding"
        if matrix in rearranged:
            return "it cuts or joins this tensor as it loads, which is sure to work only in 16 bits"
        is_packed = "pack-quantized" in format_of(weight, input)
        if unit.is_transposed or (is_packed and model.config.model_type == "falcon"):
            return f"this architecture has its own class of linear layer, which does not take {name_of(weight)}"
        return portability.why_transformers_refuses(weight, input, matrix.cols)

    return _first_reasons(
        (name, (why_refused(name, unit, matrix) for unit in units for matrix in unit.matrices))
        for name, units in layers.items()
    )


def _why_experts_are_not_decoded(model: Model, plans: MatrixPlans, experts: list[Matrix]) -> str | None:
    if not _stacks_experts_as_it_loads(model, experts[0]):
        return "it reads this architecture's experts only as stacked 16-bit tensors"
    return portability.why_transformers_refuses_experts([(schemes_of(one, plans), one.cols) for one in experts])


def _stacks_experts_as_it_loads(model: Model, expert: Matrix) -> bool:
    """Say whether Transformers has a rule that reads this model's experts from a module for each projection."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    steps = get_model_conversion_mapping(model.network)
    renamings, converters = (
        [step for step in steps if isinstance(step, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    return rename_source_key(f"{expert.name}.weight", renamings, converters)[1] is not None
