"""The flags that several commands share. Each is named as the Python API's argument is, and the API has its default."""

import argparse
import sys
from typing import Any

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.data.sample_size import DEFAULT_BLEND, SampleSize
from vllm_mixedq.schemes.deployment import DEFAULT_UTILIZATION
from vllm_mixedq.utils.spellings import DEFAULT_TP_SIZE

_RECIPE_HELP = "a file, a weight name, or an inline mapping"
_TARGET_HELP = "cpu, sm75 to sm121, or a card; by default the recipe's, or this machine"


def add_model(parser: argparse.ArgumentParser, *, many: bool = False) -> None:
    add = parser.add_argument
    add("models" if many else "model", metavar="MODEL", nargs="+" if many else None, help="a hub id or a folder")
    add("--revision", metavar="REV", help="a hub model's branch, tag or commit")
    add("--trust-remote-code", action="store_true", help="let the model's own Python code run")


def add_recipe(parser: argparse.ArgumentParser, help: str = _RECIPE_HELP, *, required: bool = False) -> None:
    parser.add_argument("--recipe", metavar="R", required=required, help=help)


def add_target(parser: argparse.ArgumentParser, help: str = _TARGET_HELP, *, or_gpu: bool = False) -> None:
    """`or_gpu` makes --gpu another spelling, for a command that takes no deployment."""
    parser.add_argument("--target", *(["--gpu"] if or_gpu else []), metavar="sm80", help=help)


def add_deployment(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", metavar="CARD", help="a card such as rtx4090, or sm89:24GiB or cpu:8GiB; alone, the same as --target")
    _add_count(parser, "--context", "--max-model-len", "tokens of each request, prompt and answer together")
    add("--users", metavar="N", type=int, help="requests of that length that are served at once (default 1)")
    add("--expert-parallel", action="store_true", default=None, help="give each rank whole experts")
    utilization_help = f"the part of the card that vLLM may use (default {DEFAULT_UTILIZATION}; 1 on a CPU)"
    add("--gpu-memory-utilization", metavar="SHARE", type=float, help=utilization_help)
    add("--overhead", metavar="SIZE", help="activations, CUDA graphs and the runtime on one rank; by default assumed")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_tensor_parallel_size(parser: argparse.ArgumentParser) -> None:
    _add_count(parser, "--tensor-parallel-size", "--tp", "ranks that share each layer", DEFAULT_TP_SIZE)


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only estimate the time and memory; it needs no -o")
    parser.add_argument("--json", action="store_true", help="print a dry run's result as JSON")


def require_output(options: argparse.Namespace) -> None:
    """Raise if a command that has --dry-run lacks what a real run needs, or has what only a dry run takes."""
    if not options.dry_run and options.output is None:
        raise MixedqError("give -o, to say where the result goes, or --dry-run.")
    if not options.dry_run and options.json:
        raise MixedqError("--json prints the result of --dry-run. Add that, or drop it.")


def say(text: str) -> None:
    """Print a note or a warning."""
    print(printable(text), file=sys.stderr)


def add_samples(parser: argparse.ArgumentParser, verb: str, default: SampleSize, *, many: bool = False) -> None:
    data_help = "a file, a folder, or a hub data set as owner/name[:config][:split]; by default the model's own text"
    data_help += "; repeat it for a row of each" if many else ""
    parser.add_argument("--data", metavar="DATA", action="append" if many else "store", help=data_help)
    _add_count(parser, "--num-calibration-samples", "--windows", f"samples of text to {verb} on", default.num_samples)
    _add_count(parser, "--max-seq-length", "--length", "tokens in each sample", default.seq_length)


def add_blend(parser: argparse.ArgumentParser) -> None:
    help = f"take this share of the samples from the model's own text, beside --data ({DEFAULT_BLEND} if none is given)"
    parser.add_argument("--blend", metavar="SHARE", type=float, nargs="?", const=DEFAULT_BLEND, help=help)


def _add_count(parser: argparse.ArgumentParser, flag: str, alias: str, help: str, default: int | None = None) -> None:
    """Add an integer flag and its alias. Each keeps its own value, so that the API can refuse two that disagree."""
    parser.add_argument(flag, metavar="N", type=int, help=help if default is None else f"{help} (default {default})")
    parser.add_argument(alias, metavar="N", type=int, help=f"the same as {flag}")


def given(options: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """Return the flags that were given, as keyword arguments for the API."""
    return {
        name: value for name, value in vars(options).items() if value is not None and name not in ("run", *left_out)
    }
