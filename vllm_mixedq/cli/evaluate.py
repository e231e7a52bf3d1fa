"""`mixedq eval`: its arguments, and its run."""

import argparse
import json

from vllm_mixedq.cli import arguments
from vllm_mixedq.cli.evaluation_text import render
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.data.sample_size import EVAL_SAMPLES
from vllm_mixedq.planner.data.sources import data_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    arguments.add_model(parser, many=True)
    recipe_help = "a file, a weight name, or an inline mapping; repeat it to compare several"
    add("--recipe", dest="recipes", metavar="R", action="append", help=recipe_help)
    add("--base", metavar="MODEL", help="what to compare with; by default MODEL as it is stored")
    add("--baseline", metavar="R", help="a recipe for the base, as a row for scale, or none; int4_g128 among several")
    add("--by-layer", action="store_true", help="estimate the KL that each layer causes")
    arguments.add_target(parser, or_gpu=True)
    arguments.add_samples(parser, "evaluate", EVAL_SAMPLES, many=True)
    add("--update-card", action="store_true", help="write the result into the model card of MODEL, an export")
    arguments.add_json(parser)


def evaluate(options: argparse.Namespace) -> int:
    """Measure how far recipes or quantized checkpoints are from their base model: KL, perplexity and true bits."""
    with quiet_libraries():
        from vllm_mixedq.planner.evaluation import compare
        from vllm_mixedq.planner.export.folder import model_card

        if options.update_card:
            if options.recipes or options.base is None or options.models[1:]:
                raise MixedqError("--update-card measures one export as it is stored. Give --base, and no --recipe.")
            model_card.require_card(options.models[0])
        if not options.recipes and not options.models[1:]:
            # As in `evaluate`, a lone model gets the engine's default recipe.
            options.recipes = [None]
        result = compare(**arguments.given(options, "json", "update_card"), say=arguments.say)
    if options.json:
        print(json.dumps((result if result.rows[1:] else result.rows[0]).to_dict(), indent=1))
    else:
        print(*render(result), sep="\n")
    if options.update_card:
        text = ", ".join(map(data_name, options.data)) if options.data else "the base model's own text"
        card = model_card.record_kl(options.models[0], result.rows[0], base=options.base, text=text)
        arguments.say(f"updated {card}")
    return 0
