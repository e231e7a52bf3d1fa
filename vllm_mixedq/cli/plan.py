"""`mixedq plan` and `mixedq eval`."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_mixedq.cli import arguments
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.data.sample_size import EVAL_SAMPLES, PLAN_SAMPLES
from vllm_mixedq.planner.data.sources import data_name
from vllm_mixedq.utils import output
from vllm_mixedq.utils.formatting import format_bytes, format_table

if TYPE_CHECKING:
    from vllm_mixedq.planner.evaluation import Evaluation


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
    add("--menu", metavar="A,B", help="the weight schemes to choose from; by default 3 to 8 bits, FP8 and none")
    add("--rounding", metavar="rtn|clip|mse|gptq", help="the rounding that will ship; by default the recipe's, or rtn")
    arguments.add_target(parser)
    add("--portable", action="store_true", help="choose only what stock vLLM loads after `mixedq quantize`")
    arguments.add_tensor_parallel_size(parser)
    add("--requantize", action="store_true", help="let the quantized layers of a partly quantized model get fewer bits")
    add("--strategy", metavar="kl", help="or, with no data: snr, iqe, their _relative forms, k_quant_down or _mixed")
    arguments.add_samples(parser, "calibrate", PLAN_SAMPLES)
    add("--memory", metavar="auto", help="or full, multi_gpu, low_memory or offload, which give the same scores")
    add("--scores", metavar="FILE", help="where the scores are kept; by default in the cache")
    add("--plot", metavar="FILE", help="draw the plan as .png, .svg or .pdf")
    add("--force", action="store_true", help="replace files that exist")
    arguments.add_dry_run(parser)


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_model(parser)
    arguments.add_recipe(parser)
    add("--base", metavar="MODEL", help="what to compare with; by default MODEL as it is stored")
    arguments.add_target(parser, or_gpu=True)
    arguments.add_samples(parser, "evaluate", EVAL_SAMPLES)
    add("--update-card", action="store_true", help="write the result into the model card of MODEL, an export")
    arguments.add_json(parser)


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


def evaluate(options: argparse.Namespace) -> int:
    """Measure a recipe's or a quantized checkpoint's KL from the base model, its perplexity and its true bits."""
    with quiet_libraries():
        from vllm_mixedq.planner import evaluation
        from vllm_mixedq.planner.export.folder import model_card

        if options.update_card:
            if options.recipe is not None or options.base is None:
                raise MixedqError("--update-card measures an export as it is stored. Give --base, and no --recipe.")
            model_card.require_card(options.model)
        result = evaluation.evaluate(**arguments.given(options, "json", "update_card"), say=arguments.say)
    _print_evaluation(result, options.json)
    if options.update_card:
        text = "the base model's own text" if options.data is None else data_name(options.data)
        arguments.say(f"updated {model_card.record_kl(options.model, result, base=options.base, text=text)}")
    return 0


def _print_evaluation(result: "Evaluation", is_json: bool) -> None:
    if is_json:
        print(json.dumps(result.to_dict(), indent=1))
        return
    error = "" if result.kl_se is None else f" +- {result.kl_se:.2g}"
    rows = [
        ("KL", f"{result.kl:.4g}{error}, over {result.tokens:,} tokens, on {result.target}"),
        ("top-1", f"{result.top1:.1%} the same as the base"),
        ("perplexity", f"{result.ppl:.3f}, and {result.base_ppl:.3f} for the base"),
        ("bits", f"{result.bits:.3f} a weight, and {format_bytes(result.total_bytes)} in all"),
    ]
    if result.kv_cache != "none":
        rows.append(("KV cache", result.kv_cache if isinstance(result.kv_cache, str) else json.dumps(result.kv_cache)))
    print(*format_table(rows, num_right_aligned=0), sep="\n")


def _require_distinct(options: argparse.Namespace) -> None:
    """Raise if two flags name one file. --recipe is exempt: the plan keeps its rules, and so may replace it."""
    flags: dict[str, str] = {}
    for flag in ("data", "scores", "plot", "output"):
        if (path := getattr(options, flag)) is not None:
            other = flags.setdefault(os.path.realpath(os.path.expanduser(path)), flag)
            if other != flag:
                raise MixedqError(f"--{other} and --{flag} are both {printable(path)}. Give each a file of its own.")
