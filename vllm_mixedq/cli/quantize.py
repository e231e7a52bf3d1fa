"""`mixedq quantize`: its arguments, and its report."""

import argparse
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

from vllm_mixedq.cli import arguments
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import printable
from vllm_mixedq.planner.data.sample_size import QUANTIZE_SAMPLES
from vllm_mixedq.utils.formatting import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_model(parser)
    arguments.add_recipe(parser, required=True)
    add("-o", "--output", metavar="FOLDER", required=True, help="where the checkpoint goes")
    add("--rounding", choices=("rtn", "clip", "gptq"), help="gptq is best, and needs text; by default the recipe's")
    arguments.add_samples(parser, "calibrate", QUANTIZE_SAMPLES)
    arguments.add_target(parser, "store this target's fallbacks; by default each GPU falls back at load")
    add("--kv-scales", action="store_true", help="calibrate scales for an FP8 KV cache")
    add(
        "--fold",
        action="store_true",
        help="gptq: AWQ-style smoothing, folded into norms; the base's LoRAs no longer fit",
    )
    add("--force", action="store_true", help="replace the model in FOLDER")


def quantize(options: argparse.Namespace) -> int:
    """Quantize a model as a recipe says, and write it as a compressed-tensors checkpoint."""
    with quiet_libraries():
        from vllm_mixedq.planner.export import run as export

        result = export.quantize(**arguments.given(options))
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    folder = printable(str(result.folder))
    print(f"Wrote {folder}: {result.bits:.3f} bits a weight, {format_bytes(result.total_bytes, unit='MiB')}.")
    for loader, refusals in (("Stock vLLM", result.stock_refuses), ("Transformers", result.transformers_refuses)):
        print(*_refusal_lines(loader, refusals), sep="\n")
    if result.stock_refuses:
        print("`mixedq plan --portable` avoids what stock vLLM refuses.")
    print(f"Serve it with: vllm serve {printable(shlex.quote(str(result.folder)))} --quantization mixedq")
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
