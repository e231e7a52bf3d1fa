"""Round a group of matrices by GPTQ, given its statistics, and put the result into the running layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq.fisher import RowBlock, num_turns, row_blocks
from vllm_mixedq.numerics.gptq.hessian import FactoredHessian
from vllm_mixedq.numerics.gptq.solver import Search, gptq
from vllm_mixedq.numerics.weights import QuantizedWeight, dequantize
from vllm_mixedq.planner.export.calibration.gradient_files import LayerGradients
from vllm_mixedq.planner.export.calibration.statistics import InputSums
from vllm_mixedq.planner.export.effort import Effort
from vllm_mixedq.planner.export.rounding import InputGroup, RoundedLayer, Trouble, round_group, round_plainly
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.units import MatrixPlans
from vllm_mixedq.schemes.schema import WeightScheme

Turns = Sequence[Sequence[RowBlock]]


class GroupRounder:
    """Rounds the groups of one decoder layer, and adds them to `done`."""

    def __init__(
        self, model: Model, plans: MatrixPlans, gradients: LayerGradients, effort: Effort, done: RoundedLayer
    ) -> None:
        self.model, self.plans, self.gradients, self.done = model, plans, gradients, done
        self._effort = effort

    def read(self, group: InputGroup) -> Tensor:
        """Return the group's matrices as they are on disk, joined, in float32."""
        return torch.cat([self.model.read(matrix) for matrix in group]).float()

    def round_plainly(self, group: InputGroup) -> None:
        round_plainly(self.model, group, self.plans, self.done)
        self._install(group, None)

    def accepts(self, group: InputGroup, sums: InputSums) -> bool:
        """Say whether GPTQ can use these sums, and note what is wrong with them. If not, round the group plainly."""
        if not sums.is_finite:
            self.done.note(Trouble.HESSIAN_NOT_FINITE, group)
            self.round_plainly(group)
            return False
        if sums.is_singular:
            self.done.note(Trouble.HESSIAN_SINGULAR, group)
        if not self.gradients.is_finite:
            self.done.note(Trouble.NO_FISHER, group)
        return True

    def turns(self, names: Sequence[str], group: InputGroup) -> Turns:
        """Return the turns in which to round the rows of the group, from the Fisher matrices of these names."""
        if not all(name in self.gradients.bands for name in names):
            return ()
        bands = [band for name in names for band in self.gradients.bands[name]]
        if all(band.is_usable for band in bands):
            count = max(num_turns(len(band.gram), band.num_tokens, self._effort.num_row_blocks) for band in bands)
            return row_blocks(bands, count) if count > 1 else ()
        self.done.note(Trouble.NO_FISHER, group)
        return ()

    def round(
        self,
        group: InputGroup,
        weight: Tensor,
        hessian: Tensor,
        *,
        factored: FactoredHessian | None = None,
        turns: Turns | None = None,
        factors: Tensor | None = None,
    ) -> None:
        """Round the group's joined `weight`. If it was multiplied by `factors`, the running layer gets it without."""
        # Kernels for 8-bit inputs may assume that scales are positive.
        signed = all(self.plans[matrix][0].input is None for matrix in group)
        search, factored = (
            Search(self._effort.num_candidates, self._effort.descent_rounds),
            factored or FactoredHessian(hessian),
        )

        def method(members: InputGroup, values: Tensor, scheme: WeightScheme) -> QuantizedWeight:
            own = self.turns([matrix.name for matrix in members], members) if turns is None else turns
            return gptq(values, scheme, hessian, factored=factored, turns=own, search=search, signed_scales=signed)

        self.done.add(round_group(group, weight.split([matrix.rows for matrix in group]), self.plans, method))
        self._install(group, factors)

    def _install(self, group: InputGroup, factors: Tensor | None) -> None:
        for matrix in group:
            values = dequantize(self.done.weights[matrix])
            matrix.weight = (values if factors is None else values.div_(factors)).to(matrix.weight.dtype)
