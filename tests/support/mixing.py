"""Kernels that mix and are candidates on a CPU, so that one launch can be tested with real values."""

import contextlib
from dataclasses import replace
from unittest import mock

from vllm_mixedq.kernels import machine, ops
from vllm_mixedq.kernels.cpu.kernel import CpuKernel
from vllm_mixedq.kernels.reference import multiply_part_by_part
from vllm_mixedq.schemes import kernel_support
from vllm_mixedq.schemes.kernel_support import KERNEL_SPECS


class MixingCpuKernel(CpuKernel):
    """The CPU kernel with a `multiply_mixed`, which has the named fault, and counts its calls."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.num_calls = fault, 0

    def multiply_mixed(self, operands):
        self.num_calls += 1
        first, *others = operands.parts
        if self.fault == "swaps_parts":
            others[-1], first = others[-1]._replace(weight=first.weight), first._replace(weight=others[-1].weight)
        if self.fault == "ignores_expert_indices":
            first = first._replace(expert_indices=first.expert_indices.flip(0))
        if self.fault == "writes_everywhere":
            operands.out.fill_(1)
        bias = None if self.fault == "drops_bias" else operands.bias
        multiply_part_by_part(self, operands._replace(parts=(first, *others), bias=bias))


@contextlib.contextmanager
def cpu_kernel_that_mixes(fault=None):
    """Yield a `MixingCpuKernel` that stands in for `cpu`."""
    kernel = MixingCpuKernel(fault)
    with (
        mock.patch.dict(KERNEL_SPECS, cpu=replace(KERNEL_SPECS["cpu"], mixes=True)),
        mock.patch.dict(ops._KERNELS, cpu=kernel),
    ):
        yield kernel


@contextlib.contextmanager
def as_cuda(kernel, **fields):
    """Let `kernel` be this machine's `cuda` kernel, with no library. `fields` are changes to its `KernelSpec`."""
    specs = KERNEL_SPECS | {"cuda": replace(KERNEL_SPECS["cuda"], library=None, **fields)}
    with (
        mock.patch.dict(KERNEL_SPECS, specs),
        mock.patch.object(kernel_support, "OWN_KERNELS", tuple(specs.values())),
        mock.patch.object(machine, "OWN_KERNELS", tuple(specs.values())),
        mock.patch.dict(ops._KERNELS, cuda=kernel),
    ):
        yield


def in_one_launch(model):
    """Return the names of the layers that run that way, read off what multiplies."""
    found = set()
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        runners = getattr(method, "projections", None) or [getattr(method, "split", None)]
        found |= {method.plans[n].layer.name for n, runner in enumerate(runners) if runner and runner.together}
    return found


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_parameters() if tensor.numel()}
