"""Make a layer of experts that leaves vLLM's kernel run on the kernel that beat it.

The race is over the whole layer, but each projection's kernel is chosen on its own, and could stay on one that lost.
"""

from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase
from vllm_mixedq.kernels.autotune.selection import Selection


def with_stacks_on_the_winner(selection: Selection) -> dict[TuningCase, DispatchTable]:
    """Return the selection's choices, with each layer's winner in place of any other kernel for its projections."""
    choices = dict(selection.choices)
    for case, default in selection.defaults.items():
        winner = choices[case].candidate_for(1)
        if not isinstance(case, ExpertsCase) or winner.is_stock or not default.candidate_for(1).is_stock:
            continue
        # Only the winner is known to match stock at every batch size.
        behind = [
            half
            for half in (case.gate_up, case.down)
            if half in selection.defaults and winner.kernel not in {one.kernel for _, one in choices[half].ranges}
        ]
        if all(winner in selection.passed[half] for half in behind):
            choices |= dict.fromkeys(behind, DispatchTable.only(winner))
        else:
            choices[case] = default
    return choices
