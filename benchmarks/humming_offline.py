"""Compile Humming's kernel with no card, and count its instructions as ours are counted."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from benchmarks.gpu import humming_baseline
from vllm_mixedq.kernels.autotune.case import GemmCase
from vllm_mixedq.kernels.triton import sass
from vllm_mixedq.kernels.triton.launch.devices import shared_memory_limit, typical_multiprocessors

# Each SM's card: its name, KiB of L1, MiB of L2, GB/s, and 16-bit TFLOPS.
CARDS = {80: ("NVIDIA A100-SXM4-80GB", 192, 40, 2039.0, 312), 90: ("NVIDIA H100 80GB HBM3", 228, 50, 3350.0, 990)}
# With a tile of 8 tokens, the weight is the 16 x 16 operand of each `mma.sync`, and is used once.
_WEIGHTS_PER_LANE_AND_MMA = 8


@contextlib.contextmanager
def pretend_card(sm: int) -> Iterator[None]:
    """Answer Humming's questions about the device."""
    import humming.device

    name, l1_kib, l2_mib, bandwidth, tflops = CARDS[sm]
    facts = SimpleNamespace(
        index=0,
        name=name,
        is_ppu=False,
        sm_count=typical_multiprocessors(sm),
        sm_version=sm,
        sm_major=sm // 10,
        sm_minor=sm % 10,
        max_threads_per_block=1024,
        max_threads_per_sm=2048,
        max_registers_per_sm=1 << 16,
        max_smem_size=shared_memory_limit(sm),
        default_smem_size=48 << 10,
        l1_cache_size=l1_kib << 10,
        l2_cache_size=l2_mib << 20,
        l2_cache_size_mb=float(l2_mib),
        memory_bandwidth_gbps=bandwidth,
        tensorcore_tops={"float16": tflops, "bfloat16": tflops, "float8e4m3": 2 * tflops, "int8": 2 * tflops},
    )
    extension = SimpleNamespace(_DeviceInfo=lambda index: facts)
    with (
        mock.patch.object(humming.device, "_get_device_info_extension", lambda: extension),
        mock.patch.object(humming.device.DeviceInfo, "_instances", {}),
        mock.patch.object(humming.device.current_device, "_value", None),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, device=lambda index: contextlib.nullcontext()),
    ):
        yield


def instructions_per_weight(case: GemmCase) -> float:
    """Return the count for the kernel that Humming chooses at one token, with 16-bit activations."""
    from humming.kernel.humming import HummingKernel
    from humming.transform import prepare_layer_config
    from humming.tune import get_heuristics_config

    weight_schema, input_schema = humming_baseline.schemas(case)
    with pretend_card(case.target.sm), mock.patch.multiple(HummingKernel, register_kernel=mock.Mock(), _instances={}):
        layer = prepare_layer_config(
            shape_n=case.rows,
            shape_k=case.cols,
            weight_schema=weight_schema,
            input_schema=input_schema,
            num_experts=0,
            torch_dtype=case.dtype,
            device=0,
        )
        tuning = dict(get_heuristics_config(layer, shape_m=1, gemm_type="dense", device=0))
        tuning.pop("num_sms", None)
        kernel = HummingKernel(**json.loads(layer.to_str()) | {"gemm_type": "dense"} | tuning)
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", kernel.kernel_filename]
    loop = sass.main_loop(sass.parse(subprocess.run(command, capture_output=True, check=True, text=True).stdout))
    num_mmas = sum(instruction.opcode.startswith("HMMA.16816") for instruction in loop)
    if tuning["block_shape"][0] != 8 or not num_mmas:
        raise ValueError(f"Humming's kernel for {case} is not 8 tokens on mma.sync, so its weights cannot be counted")
    return len(loop) / (num_mmas * _WEIGHTS_PER_LANE_AND_MMA)
