"""What does quantizing a layer's input cost, in time and in memory, for each way of scaling it?

On a CPU, Triton is interpreted: its row shows that the benchmark runs, and says nothing about speed.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gemm_cases
import torch
from common import figure, peak_bytes, print_row, save
from torch import Tensor

from benchmarks.gpu import cuda_library
from vllm_mixedq.kernels.autotune.table import device_name
from vllm_mixedq.kernels.autotune.timing import Stopwatch, method_for
from vllm_mixedq.kernels.machine import missing_kernels
from vllm_mixedq.kernels.ops import kernel_named
from vllm_mixedq.kernels.triton.launch.kernel import plan_input_quantization, run
from vllm_mixedq.schemes import schema

OURS = {"static": schema.FP8_STATIC, "per-token": schema.FP8_TOKEN, "per-group": schema.FP8_G128}
FORMS = ("static", "per-tensor", "per-token", "per-group")


def in_pytorch(x: Tensor, stored: Tensor, form: str) -> tuple[Tensor, Tensor]:
    values = x.float().view({"per-token": x.shape, "per-group": (-1, 128)}.get(form, (1, -1)))
    scales = stored if form == "static" else values.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
    return (values / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(x.shape), scales


def in_triton(x: Tensor, scheme: schema.ActivationScheme, stored: Tensor | None) -> tuple[Tensor, Tensor]:
    codes, scales, launch = plan_input_quantization(x, scheme, stored)
    run(launch, x.device)
    return codes, scales


def in_vllm(x: Tensor, stored: Tensor, form: str) -> tuple[Tensor, Tensor]:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    if form == "per-group":
        return per_token_group_quant_fp8(x, 128, use_ue8m0=False)
    return _custom_ops.scaled_fp8_quant(
        x, stored if form == "static" else None, use_per_token_if_dynamic=form == "per-token"
    )


def cuda_kernel() -> Any:
    """Return our CUDA kernel, built now if none is installed, or None."""
    if "cuda" not in missing_kernels(gemm_cases.TARGET):
        return kernel_named("cuda")
    if reason := cuda_library.why_no_compiler(gemm_cases.TARGET.sm):
        gemm_cases.say_left_out("cuda", reason)
        return None
    return cuda_library.built_kernel(gemm_cases.TARGET.sm)


def implementations(x: Tensor, backend: str) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    stored, is_gpu = x.new_full((1,), 0.01, dtype=torch.float32), x.is_cuda
    yield "16-bit", "copy", lambda: (x.clone(),)
    for form in FORMS:
        torch.compiler.reset()
        compiled = torch.compile(in_pytorch, backend=backend, dynamic=False, fullgraph=True)
        yield form, "eager", functools.partial(in_pytorch, x, stored, form)
        yield form, "compiled", functools.partial(compiled, x, stored, form)
        if is_gpu and importlib.util.find_spec("vllm"):
            yield form, "vllm", functools.partial(in_vllm, x, stored, form)
        if form in OURS:
            arguments = x, OURS[form], stored if form == "static" else None
            yield form, "triton" if is_gpu else "triton, interpreted", functools.partial(in_triton, *arguments)
            if kernel := is_gpu and cuda_kernel():
                yield form, "cuda", functools.partial(kernel.quantize_input, *arguments)


def measure(tokens: int, cols: int, backend: str, traces: Path | None) -> Iterator[dict[str, Any]]:
    x, stopwatch, times = (
        torch.randn(tokens, cols, dtype=gemm_cases.DTYPE, device=gemm_cases.DEVICE),
        Stopwatch(gemm_cases.DEVICE),
        {},
    )
    for form, name, call in implementations(x, backend):
        output_bytes = sum(tensor.untyped_storage().nbytes() for tensor in call())
        times[form, name] = taken = stopwatch.time([call], min_graph_calls=1).microseconds
        bandwidth = (x.nbytes + output_bytes) / taken
        if traces:
            with torch.profiler.profile(record_shapes=True) as profile:
                call()
            traces.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(traces / f"{form}-{name.partition(',')[0]}-{tokens}x{cols}.json"))
        compiled = times.get((form, "compiled"))
        yield {
            "shape": [tokens, cols],
            "form": form,
            "implementation": name,
            "microseconds": round(taken, 2),
            "gb_per_s": round(bandwidth / 1e3, 3),
            "share_of_copy_bandwidth": round(bandwidth / (2 * x.nbytes / times["16-bit", "copy"]), 3),
            "over_compiled": compiled and round(compiled / taken, 3),
            "temporaries_over_input": round(max(0, peak_bytes(call, x.device) - output_bytes) / x.nbytes, 2),
        }


def plot(rows: list[dict[str, Any]], path: Path | None) -> None:
    if (pyplot := figure(path)) is None or path is None:
        return
    _, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for key in dict.fromkeys((row["form"], row["implementation"]) for row in rows):
        own = [row for row in rows if (row["form"], row["implementation"]) == key]
        axes.plot([row["shape"][0] for row in own], [row["gb_per_s"] for row in own], marker="o", label=", ".join(key))
    axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel="GB/s", title=device_name(gemm_cases.DEVICE))
    axes.legend(fontsize="x-small", ncols=2)
    pyplot.savefig(path.with_suffix(".png"), dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 1024, 8192] if gemm_cases.TARGET.sm else [4])
    parser.add_argument("--cols", type=int, default=7168, help="a multiple of 128")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    parser.add_argument("--traces", type=Path, help="a folder for profiler traces")
    parser.add_argument("--save", type=Path, help="a JSON file; the plot goes beside it")
    arguments = parser.parse_args()
    if 0 < gemm_cases.TARGET.sm < 89:
        parser.error("this GPU has no FP8 type, so it never quantizes inputs to it")
    rows = []
    for tokens in arguments.batches:
        for row in measure(tokens, arguments.cols, arguments.backend, arguments.traces):
            print_row(row)
            rows.append(row)
            save(arguments.save, rows, device=device_name(gemm_cases.DEVICE), method=method_for(gemm_cases.DEVICE))
    plot(rows, arguments.save)


if __name__ == "__main__":
    main()
