"""`mixedq doctor`: check every kernel that this machine has, on every family of schemes."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace

import torch
from vllm.platforms import current_platform

from vllm_mixedq.engine.kernel_choice import KernelChooser, local_target, local_torch_device
from vllm_mixedq.kernels.machine import machine_for
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.kernels.race import runner
from vllm_mixedq.kernels.race.candidates import Candidate, OwnKernel
from vllm_mixedq.kernels.race.case import Case
from vllm_mixedq.kernels.race.expert_case import GroupedCase
from vllm_mixedq.kernels.race.table import default_folder, device_name, library_versions
from vllm_mixedq.kernels.race.trial import Job, Trial
from vllm_mixedq.schemes.fallback import why_not_native
from vllm_mixedq.schemes.kernels import NATIVE_CPU, TRITON
from vllm_mixedq.schemes.names import parse_input, parse_weight
from vllm_mixedq.schemes.targets import CPU, Target, gpu

# Each weight is checked with input `none` too.
_SCHEMES = {
    "fp8_block": "fp8_g128",
    "fp8_channel": "fp8_token",
    "fp8_tensor": "fp8_static",
    "int8_channel": "int8_token",
    "int4_g128": "fp8_token",
    "int3_g64_zp": "int8_token",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}
_SHAPE, _BATCH_SIZES = (512, 1024), (1, 32, 300)
# The number of experts and of choices, for the first few of the cases.
_EXPERTS, _NUM_GROUPED = (4, 2), 4
_INTERPRETED_SHAPE, _INTERPRETED_BATCH_SIZES = (40, 256), (1,)
# Only settings that bear on kernels, so that a report gives nothing else away.
_VARIABLES = (
    "MIXEDQ_HOST",
    "VLLM_DISABLED_KERNELS",
    "VLLM_BATCH_INVARIANT",
    "VLLM_USE_DEEP_GEMM",
    "CUDA_VISIBLE_DEVICES",
)


class Doctor:
    def __init__(self) -> None:
        self._device = local_torch_device()
        self._machine = machine_for(local_target(), None, in_engine=True)
        self._dtype = torch.bfloat16 if torch.bfloat16 in current_platform.supported_dtypes else torch.float16
        self.jobs = list(self._native_jobs())
        if self._machine.device == CPU:
            interpreted = self._cases(gpu(100), _INTERPRETED_SHAPE)
            self.jobs += [Job(case, OwnKernel(TRITON), _INTERPRETED_BATCH_SIZES, False) for case in interpreted]

    def facts(self) -> dict[str, str]:
        facts = {
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "device": device_name(self._device),
            "vLLM platform": type(current_platform).__name__,
            "driver": _last_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
            "nvcc": _last_line("nvcc", "--version"),
            **library_versions(),
            "timing tables": str(default_folder()).replace(os.path.expanduser("~"), "~", 1),
        }
        facts |= {f"{kernel} kernel": f"not available: {reason}" for kernel, reason in self._machine.missing.items()}
        return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def run(self) -> Iterator[tuple[Job, Trial]]:
        return runner.run_isolated(self.jobs, self._device)

    def _cases(self, target: Target, shape: tuple[int, int]) -> Iterator[Case]:
        for weight_name, input_name in _SCHEMES.items():
            weight, input = parse_weight(weight_name), parse_input(input_name)
            assert weight is not None and input is not None
            case = Case(weight, None, target, self._dtype, *shape, weight.block_shape(*shape))
            yield (case := replace(case, num_global_scales=int(weight.global_scale)))
            if not why_not_native(weight, input, target):
                yield replace(case, input=input, has_input_scale=input.static or input.global_scale)

    def _native_jobs(self) -> Iterator[Job]:
        chooser = KernelChooser(self._machine)
        dense = list(self._cases(self._machine.target, _SHAPE))
        for case in (*dense, *(GroupedCase(one, *_EXPERTS, is_down=True) for one in dense[:_NUM_GROUPED])):
            candidates: list[Candidate] = chooser.candidates(case, None)
            if candidates and candidates[0].kernel == NATIVE_CPU:
                forms = getattr(kernel_named(NATIVE_CPU), "forms", ())
                candidates = [OwnKernel(NATIVE_CPU, (number,)) for number in range(len(forms))]
            yield from (Job(case, candidate, _BATCH_SIZES, is_timed=False) for candidate in candidates)


def _last_line(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return "not found"
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.strip().splitlines()
    except (OSError, subprocess.TimeoutExpired) as failure:
        return type(failure).__name__
    return lines[-1] if lines else "no answer"
