"""`mixedq doctor`: check every kernel that this machine has, on every family of schemes."""

import itertools
import os
import platform
from collections.abc import Iterator
from dataclasses import replace

import torch
from vllm.platforms import current_platform

from vllm_mixedq.engine.kernels.selector import KernelSelector, local_target, local_torch_device
from vllm_mixedq.kernels.autotune import runner
from vllm_mixedq.kernels.autotune.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.autotune.expert_case import GroupedCase
from vllm_mixedq.kernels.autotune.mixed_case import MixedCase, MixedPart
from vllm_mixedq.kernels.autotune.table import default_folder, device_name, library_versions
from vllm_mixedq.kernels.autotune.toolchain import toolchain_versions
from vllm_mixedq.kernels.autotune.trial import Trial, TrialJob
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.schemes.elements import Scale
from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.kernel_support import OWN_KERNELS, REFERENCE, GemmSpec, why_not
from vllm_mixedq.schemes.named import NAMED_SCHEMES
from vllm_mixedq.schemes.names import name_of, parse_input, parse_weight
from vllm_mixedq.schemes.targets import CPU, Target, gpu

# Each weight is checked with input `none` too.
_SCHEMES = {
    "fp8_block": "fp8_g128",
    "fp8_channel": "fp8_token",
    "fp8_tensor": "fp8_static",
    "int8_channel": "int8_token",
    "int4_g128": "fp8_token",
    "int3_g64_zp": "int8_token",
    **{named.name: named.name for named in NAMED_SCHEMES},
}
_SHAPE, _BATCH_SIZES = (512, 1024), (1, 32, 300)
# These are checked as experts and as embeddings too.
_WEIGHTS_OF_EVERY_LAYER = ("fp8_block", "fp8_channel", "int4_g128", "int3_g64_zp", "mxfp4", "nvfp4")
_NUM_EXPERTS, _TOP_K = 4, 2
_MIXED_WEIGHTS = (
    "int2_g64",
    "int3_g128",
    "int4_g32_zp",
    "int5_g64",
    "int6_g128_zp",
    "int7_g64",
    "int8_g128",
    "mxfp4",
    "nvfp4",
    "fp8_block",
)
_MIXED_PART_ROWS = 128
# A kernel that runs only when pinned may be as slow as Triton's interpreter.
_PINNED_ONLY_SHAPE, _PINNED_ONLY_BATCH_SIZES = (40, 256), (1,)
# Only settings that bear on kernels, so that a report gives nothing else away.
_VARIABLES = (
    "MIXEDQ_HOST",
    "VLLM_DISABLED_KERNELS",
    "VLLM_BATCH_INVARIANT",
    "VLLM_USE_DEEP_GEMM",
    "CUDA_VISIBLE_DEVICES",
)


class Doctor:
    """Describes this machine, and checks its kernels in a child process."""

    def __init__(self) -> None:
        self._device = local_torch_device()
        self._machine = machine_for(local_target(), None, in_engine=True)
        self._dtype = torch.bfloat16 if torch.bfloat16 in current_platform.supported_dtypes else torch.float16
        self.jobs = [*self._candidate_jobs(), *self._one_launch_jobs(), *self._pinned_only_jobs()]

    def facts(self) -> dict[str, str]:
        """Return the device, the versions and the settings that a bug report needs."""
        facts = {
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "device": device_name(self._device),
            "vLLM platform": type(current_platform).__name__,
            **toolchain_versions(),
            **library_versions(),
            "timing tables": str(default_folder()).replace(os.path.expanduser("~"), "~", 1),
        }
        facts |= {f"{kernel} kernel": f"not available: {reason}" for kernel, reason in self._machine.missing.items()}
        return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def run(self) -> Iterator[tuple[TrialJob, Trial]]:
        return runner.run_isolated(self.jobs, self._device)

    def _weight_only_case(self, name: str, target: Target, shape: tuple[int, int]) -> GemmCase:
        weight, (rows, cols) = parse_weight(name), shape
        assert weight is not None
        return GemmCase(
            weight=weight,
            input=None,
            target=target,
            dtype=self._dtype,
            rows=rows,
            cols=cols,
            block=weight.block_shape(rows, cols),
            num_global_scales=int(weight.global_scale),
        )

    def _cases(self, target: Target, shape: tuple[int, int]) -> Iterator[GemmCase]:
        for weight_name, input_name in _SCHEMES.items():
            case, input = self._weight_only_case(weight_name, target, shape), parse_input(input_name)
            weight = case.weight
            assert input is not None
            yield case
            # A bias, and a checkpoint's float16 scales, make other binaries.
            scale_dtype = torch.float16 if weight.scale is Scale.HALF else None
            case = replace(case, has_bias=True, scale_dtype=scale_dtype)
            if not why_not_native(weight, input, target):
                yield replace(case, input=input, has_input_scale=input.static or input.global_scale)
            elif scale_dtype:
                yield case

    def _candidate_jobs(self) -> Iterator[TrialJob]:
        """Yield a check of each kernel that the engine would autotune, in each of its variants."""
        selector = KernelSelector(self._machine)
        dense = list(self._cases(self._machine.target, _SHAPE))
        chosen = [case for case in dense if name_of(case.weight) in _WEIGHTS_OF_EVERY_LAYER]
        grouped = [GroupedCase(case=case, num_experts=_NUM_EXPERTS, top_k=_TOP_K, is_down=True) for case in chosen]
        looked_up = [replace(case, is_looked_up=True) for case in chosen if not case.has_bias]
        for case in (*dense, *grouped, *looked_up):
            listed = selector.candidates(case, None)
            for candidate in dict.fromkeys(variant for one in listed for variant in _variants_of(one)):
                yield TrialJob(case, candidate, _BATCH_SIZES, is_timed=False)

    def _one_launch_jobs(self) -> Iterator[TrialJob]:
        """Yield a check of a linear layer, and of experts, with every width in one launch."""
        selector, shape = KernelSelector(self._machine), (_MIXED_PART_ROWS, _SHAPE[1])
        cases = [self._weight_only_case(name, self._machine.target, shape) for name in _MIXED_WEIGHTS]
        shards = [MixedPart(case, number * case.rows) for number, case in enumerate(cases)]
        stacks = [MixedPart(GroupedCase(case, 1, 1, is_down=True), 0, (number,)) for number, case in enumerate(cases)]
        for layer in (
            MixedCase(parts=tuple(shards), rows=len(cases) * _MIXED_PART_ROWS),
            MixedCase(parts=tuple(stacks), rows=_MIXED_PART_ROWS, num_experts=len(cases), top_k=_TOP_K),
        ):
            kernels = {part: selector.mixing_kernel(part.case, None) for part in layer.parts}
            for name in dict.fromkeys(filter(None, kernels.values())):
                parts = tuple(part for part in layer.parts if kernels[part] == name)
                yield TrialJob(replace(layer, parts=parts), OwnKernel(name), _BATCH_SIZES, is_timed=False)

    def _pinned_only_jobs(self) -> Iterator[TrialJob]:
        """Yield a small check of each kernel that runs here only when a recipe pins it."""
        machine = self._machine
        if machine.device == CPU:
            machine = replace(machine, target=gpu(100))  # which has every input type that is checked
        names = [spec.name for spec in OWN_KERNELS if spec.priority(machine.device) is None and spec.name != REFERENCE]
        for name, case in itertools.product(names, self._cases(machine.target, _PINNED_ONLY_SHAPE)):
            if not why_not(name, GemmSpec(weight=case.weight, input=case.input, cols=case.cols), machine):
                for candidate in _variants_of(OwnKernel(name)):
                    yield TrialJob(case, candidate, _PINNED_ONLY_BATCH_SIZES, is_timed=False)


def _variants_of(candidate: Candidate) -> list[Candidate]:
    """Return a candidate for each of its kernel's variants, or else the candidate itself."""
    configs = {} if candidate.is_stock else kernel_named(candidate.kernel).variants()
    return [OwnKernel(candidate.kernel, config) for config in configs] or [candidate]
