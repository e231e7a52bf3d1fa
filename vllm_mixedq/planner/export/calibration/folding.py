"""Fold a unit's smoothing factors into the norm or the up projection that feeds it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from vllm_mixedq.planner.export.calibration.reference import Reference
from vllm_mixedq.planner.export.rounding import RoundedLayer
from vllm_mixedq.planner.model.calls import SampleBatch
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import MatrixPlans, Unit
from vllm_mixedq.schemes.elements import Scale


def fold_sources(
    model: Model, plans: MatrixPlans, layer_idx: int, probe: SampleBatch, reference: Reference
) -> dict[Unit, nn.Module]:
    """Return, for each WNA16 unit, the norm or up projection into which its smoothing factors can be folded."""
    sources, previous = {}, None
    for unit in (unit for unit in reference.order if not unit.num_experts):
        source = reference.norms.get(unit)
        # Another reader of the norm may leave the short probe's output alone, as a sparse attention's indexer does.
        if source is not None and list(reference.norms.values()).count(source) > 1:
            previous = unit
            continue
        if source is None and previous is not None and len(previous.matrices) == 2:
            up = plans[previous.matrices[1]][0]
            has_row_scales = up.weight and up.weight.block[0] == 1 and up.weight.scale in (Scale.HALF, Scale.FP32)
            source = previous.matrices[1] if has_row_scales and not up.is_as_stored else None
        previous = unit
        own = [plans[matrix][0] for matrix in unit.matrices]
        gains = all(p.weight and p.weight.element.is_integer and not p.input and not p.is_as_stored for p in own)
        if source is not None and gains and _can_fold(model, layer_idx, probe, source, unit):
            sources[unit] = source
    return sources


def _can_fold(model: Model, layer_idx: int, probe: SampleBatch, source: nn.Module, unit: Unit) -> bool:
    """Return whether the layer computes the same when factors move from the unit's columns to what feeds them.

    `source` is a norm or a matrix. It fails for a norm that adds one to its weight, or that a router reads too.
    """
    weight, cols = getattr(source, "weight", None), unit.matrices[0].cols
    if weight is None or len(weight) != cols or getattr(source, "bias", None) is not None:
        return False
    # Scaling by a power of two is exact, so the second step restores the weights.
    factors = 2.0 ** (torch.arange(cols, device=weight.device) % 3 - 1)
    outputs = []
    for step in (factors, 1 / factors):
        weight.div_(step[:, None] if isinstance(source, Matrix) else step)
        for matrix in unit.matrices:
            matrix.weight.mul_(step)
        outputs.append(model.advance(layer_idx, probe).hidden)
    return bool(((outputs[0] - outputs[1]).norm(dim=-1) <= 1e-6 * outputs[1].norm(dim=-1)).all())


def fold_into(model: Model, source: nn.Module, factors: Tensor, done: RoundedLayer) -> Tensor:
    """Divide the source's outputs by the factors, and return the factors as its stored type has rounded them."""
    if isinstance(source, Matrix):
        rounded = done.weights[source]
        scales = (rounded.scales / factors[:, None]).to(rounded.scales.dtype)
        done.weights[source] = replace(rounded, scales=scales)
        done.num_folds += 1
        return factors
    if (name := model.weight_name(source)) is None:
        return torch.ones_like(factors)
    stored = model.files.read(name).to(factors.device)
    folded = (stored / factors).to(stored.dtype)
    done.tensors[name] = folded = folded.where(folded.isfinite() & (folded != 0), stored)
    done.num_folds += 1
    return (stored.float() / folded.float()).nan_to_num_(1)
