"""`mixedq quantize`: its arguments, and its report."""

import argparse
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping

from vllm_mixedq.cli import arguments
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import printable
from vllm_mixedq.planner.export.effort import EFFORTS, NORMAL
from vllm_mixedq.schemes.schema import ROUNDINGS
from vllm_mixedq.utils.formatting import format_bytes
from vllm_mixedq.utils.spellings import tp_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_model(parser)
    arguments.add_recipe(parser, required=True)
    add("-o", "--output", metavar="FOLDER", help="where the checkpoint goes; the same command resumes a stopped run")
    add("--rounding", choices=ROUNDINGS, help="gptq is best, and needs text; by default the recipe's")
    counts = ", ".join(str(effort.num_samples) for effort in EFFORTS.values())
    add("--effort", choices=EFFORTS, help=f"gptq: more time for less KL, on {counts} samples (default normal)")
    arguments.add_samples(parser, "calibrate", NORMAL.samples)
    arguments.add_blend(parser)
    arguments.add_target(parser, "store this target's fallbacks; by default each GPU falls back at load", or_gpu=True)
    arguments.add_tensor_parallel_size(parser)
    add("--kv-scales", action="store_true", help="calibrate scales for an FP8 KV cache")
    add(
        "--fold",
        action="store_true",
        help="gptq: AWQ-style smoothing, folded into norms; the base's LoRAs no longer fit",
    )
    add("--force", action="store_true", help="replace the model in FOLDER")
    arguments.add_dry_run(parser)


def quantize(options: argparse.Namespace) -> int:
    """Quantize a model as a recipe says, and write it as a compressed-tensors checkpoint."""
    arguments.require_output(options)
    with quiet_libraries():
        from vllm_mixedq.planner.export import run as export

        result = export.quantize(
            **arguments.given(options, "json", "output"), output=options.output or "", say=arguments.say
        )
    size = f"{result.bits:.3f} bits a weight, {format_bytes(result.total_bytes, unit='MiB')}"
    assert result.estimate is not None
    if options.json:
        fields = {"bits": result.bits, "weight_bytes": result.total_bytes, "warnings": result.warnings}
        verdicts = {"stock_refuses": result.stock_refuses, "transformers_refuses": result.transformers_refuses}
        print(json.dumps(fields | verdicts | {"run": result.estimate.to_dict()}, indent=1))
        return 0
    if options.dry_run:
        print(*map(printable, result.estimate.lines()), f"It would write {size}.", sep="\n")
    else:
        print(f"Wrote {printable(str(result.folder))}: {size}.")
    tp = tp_size(tensor_parallel_size=options.tensor_parallel_size, tp=options.tp)
    stock, flags = ("Stock vLLM", "") if tp == 1 else (f"Stock vLLM on {tp} ranks", f" --tensor-parallel-size {tp}")
    for loader, refusals in ((stock, result.stock_refuses), ("Transformers", result.transformers_refuses)):
        print(*_refusal_lines(loader, refusals), sep="\n")
    if result.stock_refuses:
        print(f"`mixedq plan --portable{flags}` avoids the schemes that stock vLLM refuses.")
    if not options.dry_run:
        flags += " --trust-remote-code" if options.trust_remote_code else ""
        print(f"Serve it with: vllm serve {printable(shlex.quote(str(result.folder)))} --quantization mixedq{flags}")
    return 0


def _refusal_lines(loader: str, refusals: Mapping[str, str]) -> Iterator[str]:
    if not refusals:
        yield f"{loader} takes every layer."
        return
    yield f"{loader} cannot load these layers:"
    layers: dict[str, list[str]] = defaultdict(list)
    for name, reason in refusals.items():
        layers[reason].append(name)
    for reason, names in layers.items():
        yield f"  {reason}:"
        yield from (f"    {printable(name)}" for name in _condensed(names))


def _condensed(names: list[str]) -> Iterator[str]:
    """Join names that differ only in their layer's number."""
    numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name):
            numbers[match[1], match[3]].append(match[2])
        else:
            yield name
    for (before, after), own in numbers.items():
        yield f"{before}{own[0]}{after}" if len(own) == 1 else f"{before}{{{','.join(own)}}}{after}"
