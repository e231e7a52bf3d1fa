"""The machine that a model is explained for."""

from vllm_mixedq.kernels.machine import detect_target, machine_for
from vllm_mixedq.schemes.kernel_support import Machine
from vllm_mixedq.schemes.targets import Target


def machine_of(target: Target | None) -> Machine:
    """Return this machine if it is the target or none is given, and else a machine of that target."""
    here = detect_target()
    return machine_for(here, None, in_engine=True) if target in (None, here) else Machine(target, target, {}, True)
