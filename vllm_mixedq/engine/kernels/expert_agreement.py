"""Make the ranks that exchange tokens agree on each MoE layer's kernel, since the kernel decides what is sent.

Ranks with equal cases share a choice anyway. But a rank can hold fewer experts than its peers, or other schemes.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from vllm_mixedq.kernels.autotune.candidates import OwnKernel
from vllm_mixedq.kernels.autotune.case import TuningCase
from vllm_mixedq.kernels.autotune.choice import DispatchTable
from vllm_mixedq.kernels.autotune.expert_case import ExpertsCase
from vllm_mixedq.schemes.kernel_support import TRITON

KernelRequest = TypeVar("KernelRequest", bound=tuple[TuningCase, str | None])

# Any choice that is not stock's hands the layer to the kernels that were chosen for its stacks.
_OUR_KERNELS = DispatchTable.only(OwnKernel(TRITON))


def agreed_choices(
    ranks: Sequence[Mapping[str, Sequence[KernelRequest]]],
    choices: Mapping[KernelRequest, DispatchTable],
    defaults: Mapping[KernelRequest, DispatchTable],
) -> dict[KernelRequest, DispatchTable]:
    """Return the choices, with a layer whose ranks differ put on its default kernel, or failing that on ours.

    `ranks` has each rank's requests by layer, and `defaults` the first candidate of each that passed its check.
    """
    agreed = dict(choices)
    names = dict.fromkeys(name for layers in ranks for name in layers)
    layer_requests = [[_whole_layer_request(layers.get(name, ())) for layers in ranks] for name in names]

    def wire_format(request: KernelRequest | None) -> Hashable:
        if request is None or not (candidate := agreed[request].candidate_for(1)).is_stock:
            return None
        assert isinstance(request[0], ExpertsCase)
        return candidate.name, request[0].gate_up.case.input

    fallbacks: tuple[Callable[[KernelRequest], DispatchTable], ...] = (
        lambda one: defaults.get(one, _OUR_KERNELS),
        lambda _: _OUR_KERNELS,
    )
    for fallback in fallbacks:
        # Layers share cases, so a change for one can make another disagree.
        while changes := {
            request: fallback(request)
            for layer in layer_requests
            if len(set(map(wire_format, layer))) > 1
            for request in filter(None, layer)
            if agreed[request] != fallback(request)
        }:
            agreed |= changes
    return agreed


def _whole_layer_request(requests: Sequence[KernelRequest]) -> KernelRequest | None:
    return next((request for request in requests if isinstance(request[0], ExpertsCase)), None)
