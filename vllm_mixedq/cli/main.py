"""The `mixedq` command. A user's mistake exits 2 with one message.

It uses argparse and imports each command's code only when that runs: `explain --layer` must answer at once.
"""

import argparse
import json
import os
import sys
from typing import NoReturn

from vllm_mixedq import __version__
from vllm_mixedq.cli import arguments, plan, quantize
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import MixedqError
from vllm_mixedq.utils.progress import with_progress
from vllm_mixedq.utils.spellings import tp_size

_INTERRUPTED = 130


def explain(options: argparse.Namespace) -> int:
    """Say what each layer will run as, and why, with no GPU and no weights."""
    from vllm_mixedq.cli.explain_text import render
    from vllm_mixedq.engine.tools import explain as api

    with quiet_libraries():
        explanation = api.explain(**arguments.given(options, "json"))
    print(json.dumps(explanation.to_dict(), indent=1) if options.json else render(explanation))
    return 0


def tune(options: argparse.Namespace) -> int:
    """Search launch configurations for the model's layer shapes on this machine. It resumes if it is stopped."""
    tp = tp_size(tensor_parallel_size=options.tensor_parallel_size, tp=options.tp)
    with quiet_libraries():
        from vllm_mixedq.engine.tools.tune import tuner_for

        tuner = tuner_for(
            options.model, options.recipe, tp=tp, trust_remote_code=options.trust_remote_code, revision=options.revision
        )
        from vllm_mixedq.cli.kernel_text import failures, render_outcomes

        results = list(with_progress(tuner.run(), "Timing kernels", "trial", total=tuner.max_trials, delay=0))
    if not tuner.table.can_write:
        raise MixedqError(
            f"the timings could not be saved in {tuner.table.folder}. Set VLLM_CACHE_ROOT, and try again."
        )
    outcomes = list(tuner.results())
    lines = render_outcomes(outcomes) if outcomes else ["No layer has a kernel that can be tuned on this machine."]
    print(*lines, *failures(results), sep="\n")
    print(f"{len(results)} new trials. The engine reads them from {tuner.table.folder}")
    return 0


def doctor(options: argparse.Namespace) -> int:
    """Check every kernel on this machine, and print a report for a bug ticket. It exits 1 if a check fails."""
    with quiet_libraries():
        from vllm_mixedq.cli.kernel_text import failures, render_checkup
        from vllm_mixedq.engine.tools.doctor import Doctor

        examiner = Doctor()
        results = list(with_progress(examiner.run(), "Checking kernels", "trial", total=len(examiner.jobs), delay=0))
    print(*render_checkup(examiner.facts(), results), sep="\n")
    return 1 if failures(results) else 0


def _add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_recipe(parser)
    arguments.add_tensor_parallel_size(parser)


def _add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    _add_tune_arguments(parser)
    arguments.add_target(parser)
    layer_help = "resolve only this name; repeat it for more"
    parser.add_argument("--layer", dest="layers", metavar="NAME", action="append", help=layer_help)
    arguments.add_json(parser)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mixedq", description="Give every layer of a model its own precision in vLLM.")
    parser.add_argument("--version", action="version", version=f"mixedq {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, run, add_arguments in (
        ("explain", explain, _add_explain_arguments),
        ("tune", tune, _add_tune_arguments),
        ("doctor", doctor, None),
        ("plan", plan.plan, plan.add_plan_arguments),
        ("quantize", quantize.quantize, quantize.add_arguments),
        ("eval", plan.evaluate, plan.add_eval_arguments),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        if add_arguments is not None:
            add_arguments(command)
    return parser


def main() -> NoReturn:
    options = _parser().parse_args()
    try:
        code = options.run(options)
        sys.stdout.flush()
    except MixedqError as mistake:
        print(f"error: {mistake}", file=sys.stderr)
        code = 2
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 0
    sys.exit(code)
