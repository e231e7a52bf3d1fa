"""The `mixedq` command. A user's mistake exits 2 with one message.

It uses argparse and imports each command's code only when that runs: `explain --layer` must answer at once.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from typing import NoReturn, TypeVar

from vllm_mixedq import __version__
from vllm_mixedq.cli import plan, quantize
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import MixedqError

T = TypeVar("T")

_INTERRUPTED = 130


def explain(options: argparse.Namespace) -> int:
    """Say what each layer will run as, and why, with no GPU and no weights."""
    from vllm_mixedq.cli.explain_text import render
    from vllm_mixedq.engine import explain as api

    with quiet_libraries():
        explanation = api.explain(
            options.model,
            options.recipe,
            target=options.target,
            tp=options.tp,
            layers=options.layer,
            trust_remote_code=options.trust_remote_code,
        )
    print(json.dumps(explanation.to_dict(), indent=1) if options.json else render(explanation))
    return 0


def tune(options: argparse.Namespace) -> int:
    """Search launch configurations for the model's layer shapes on this machine. It resumes if it is stopped."""
    with quiet_libraries():
        from vllm_mixedq.engine.tune import tuner_for

        tuner = tuner_for(options.model, options.recipe, options.tp, options.trust_remote_code)
        from vllm_mixedq.cli.kernel_text import failures, render_outcomes

        results = list(_with_progress(tuner.run(), len(tuner.jobs), "Timing kernels"))
    if not tuner.table.can_write:
        raise MixedqError(
            f"the timings could not be saved in {tuner.table.folder}. Set VLLM_CACHE_ROOT, and try again."
        )
    outcomes = list(tuner.outcomes())
    lines = render_outcomes(outcomes) if outcomes else ["No layer has a kernel that can be tuned on this machine."]
    print(*lines, *failures(results), sep="\n")
    print(f"{len(results)} new trials. The engine reads them from {tuner.table.folder}")
    return 0


def doctor(options: argparse.Namespace) -> int:
    """Check every kernel on this machine, and print a report for a bug ticket. It exits 1 if a check fails."""
    with quiet_libraries():
        from vllm_mixedq.cli.kernel_text import failures, render_checkup
        from vllm_mixedq.engine.doctor import Doctor

        examiner = Doctor()
        results = list(_with_progress(examiner.run(), len(examiner.jobs), "Checking kernels"))
    print(*render_checkup(examiner.facts(), results), sep="\n")
    return 1 if failures(results) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mixedq", description="Give every layer of a model its own precision in vLLM.")
    parser.add_argument("--version", action="version", version=f"mixedq {__version__}")
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    model.add_argument("--recipe", metavar="R", help="a file, a weight name, or an inline mapping")
    model.add_argument("--tp", metavar="N", type=int, default=1, help="the tensor-parallel size")
    model.add_argument("--trust-remote-code", action="store_true", help="let the model's own Python code run")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for run, parents in ((explain, [model]), (tune, [model]), (doctor, [])):
        text = run.__doc__
        command = commands.add_parser(run.__name__, parents=parents, help=text, description=text, allow_abbrev=False)
        command.set_defaults(run=run)
    for name, run, add_arguments in (
        ("plan", plan.plan, plan.add_plan_arguments),
        ("quantize", quantize.quantize, quantize.add_arguments),
        ("eval", plan.evaluate, plan.add_eval_arguments),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        add_arguments(command)
    add = commands.choices["explain"].add_argument
    add("--target", metavar="sm80", help="cpu, or sm75 to sm121; by default the recipe's, or this machine")
    add("--layer", metavar="NAME", action="append", default=[], help="resolve only this name; repeat it for more")
    add("--json", action="store_true", help="print JSON")
    return parser


def _with_progress(items: Iterable[T], total: int, label: str) -> Iterable[T]:
    from tqdm import tqdm

    return tqdm(items, label, total, unit="trial", disable=not total, mininterval=0.1 if sys.stderr.isatty() else 10)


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
