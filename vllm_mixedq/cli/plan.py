"""`mixedq plan`."""

import argparse
import json
import os
from pathlib import Path

from vllm_mixedq.cli import arguments
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.data.sample_size import PLAN_SAMPLES
from vllm_mixedq.utils import output


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_model(parser)
    add("-o", "--output", metavar="FILE", help="where to write the recipe")
    budget = parser.add_mutually_exclusive_group().add_argument
    budget("--bits", metavar="B", type=float, help="stored bits a weight, scales included")
    budget("--size", metavar="20GiB", help="the size of all the model's weights")
    budget("--max-kl", metavar="X", type=float, help="the smallest plan whose predicted KL is at most this")
    budget("--speedup", metavar="X", type=float, help="of the linear layers' decoding, over 16 bits")
    arguments.add_deployment(parser)
    arguments.add_recipe(parser, "a recipe to start from; its rules are locked")
    add("--menu", metavar="A,B", help="the weight schemes to choose from; by default 2 to 8 bits, FP8 and none")
    add("--rounding", metavar="rtn|clip|mse|gptq", help="the rounding that will ship; by default the recipe's, or rtn")
    arguments.add_target(parser)
    add("--portable", action="store_true", help="choose only what stock vLLM loads after `mixedq quantize`")
    arguments.add_tensor_parallel_size(parser)
    add("--requantize", action="store_true", help="let the quantized layers of a partly quantized model get fewer bits")
    add("--strategy", metavar="kl", help="or, with no data: snr, iqe, their _relative forms, k_quant_down or _mixed")
    arguments.add_samples(parser, "calibrate", PLAN_SAMPLES)
    arguments.add_blend(parser)
    add("--memory", metavar="auto", help="or full, multi_gpu, low_memory or offload, which give the same scores")
    measure_help = "measure the plan on held-out text, beside the best uniform scheme; by default after any scoring"
    add("--measure", action=argparse.BooleanOptionalAction, help=measure_help)
    add("--scores", metavar="FILE", help="where the scores are kept; by default in the cache")
    add("--plot", metavar="FILE", help="draw the plan as .png, .svg or .pdf")
    add("--force", action="store_true", help="replace files that exist")
    arguments.add_dry_run(parser)


def plan(options: argparse.Namespace) -> int:
    """Find the recipe with the least predicted KL for a card and its users, or for a size, quality or speed."""
    from vllm_mixedq.planner.search import run as planning

    arguments.require_output(options)
    flags = arguments.given(options, "output", "plot", "json", "dry_run")
    if options.dry_run:
        with quiet_libraries():
            estimate = planning.plan(**flags, say=arguments.say, dry_run=True)
        print(json.dumps(estimate.to_dict(), indent=1) if options.json else "\n".join(map(printable, estimate.lines())))
        return 0
    path, picture = Path(options.output).expanduser(), options.plot
    _require_distinct(options)
    output.require_writable(path, options.force)
    if picture is not None:
        from vllm_mixedq.planner.search.plot import require_drawable

        require_drawable(Path(picture).expanduser(), options.force)
    with quiet_libraries():
        result = planning.plan(**flags, say=arguments.say, dry_run=False)
    result.save(path, force=options.force)
    if picture is not None:
        result.plot(picture, force=options.force)
    print(*map(printable, [*result.summary, f"wrote {path}" + (f" and {picture}" if picture else "")]), sep="\n")
    if options.context or options.max_model_len:
        print(f"Serve it with: {printable(result.serve_command(path))}")
    return 0


def _require_distinct(options: argparse.Namespace) -> None:
    """Raise if two flags name one file. --recipe is exempt: the plan keeps its rules, and so may replace it."""
    flags: dict[str, str] = {}
    for flag in ("data", "scores", "plot", "output"):
        if (path := getattr(options, flag)) is not None:
            other = flags.setdefault(os.path.realpath(os.path.expanduser(path)), flag)
            if other != flag:
                raise MixedqError(f"--{other} and --{flag} are both {printable(path)}. Give each a file of its own.")
