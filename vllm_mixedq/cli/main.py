"""The `mixedq` command. A user's mistake exits 2 with one message.

It uses argparse and imports each command's code only when that runs: `explain --layer` must answer at once.
"""

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from vllm_mixedq import __version__
from vllm_mixedq.cli import arguments, evaluate, plan, quantize
from vllm_mixedq.cli.quiet import quiet_libraries
from vllm_mixedq.errors import MixedqError, did_you_mean, quoted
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
    arguments.add_deployment(parser)
    layer_help = "resolve only this name; repeat it for more"
    parser.add_argument("--layer", dest="layers", metavar="NAME", action="append", help=layer_help)
    arguments.add_json(parser)


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("mixedq", description="Give every layer of a model its own precision in vLLM.")
    parser.add_argument("--version", action="version", version=f"mixedq {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, run, add_arguments in (
        ("explain", explain, _add_explain_arguments),
        ("tune", tune, _add_tune_arguments),
        ("doctor", doctor, None),
        ("plan", plan.plan, plan.add_plan_arguments),
        ("quantize", quantize.quantize, quantize.add_arguments),
        ("eval", evaluate.evaluate, evaluate.add_arguments),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        if add_arguments is not None:
            add_arguments(command)
    if words and not words[0].startswith("-"):
        if words[0] not in commands.choices:
            hint = did_you_mean(words[0], commands.choices)
            parser.error(f"unknown command {quoted(words[0])}.{hint} The commands are {', '.join(commands.choices)}.")
        _refuse_unknown_flags(commands.choices[words[0]], words[1:])
    return parser.parse_args(words)


def _refuse_unknown_flags(command: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Name each mistyped flag. argparse would first complain that the right one is missing."""
    known = command._option_string_actions  # argparse has no public list of them
    flags = [word.partition("=")[0] for word in itertools.takewhile("--".__ne__, words)]
    # A short flag may be joined to its value, as in `-oFILE`.
    unknown = [
        flag for flag in flags if re.fullmatch(r"--?[A-Za-z][\w-]*", flag) and known.keys().isdisjoint({flag, flag[:2]})
    ]
    if unknown and {"-h", "--help"}.isdisjoint(flags):
        # The dashes alone would make any two short flags look alike.
        names = [flag[2:] for flag in known if flag.startswith("--")]
        hints = (did_you_mean(flag.lstrip("-").lower(), names).replace(" '", " '--") for flag in unknown)
        command.error(
            " ".join(f"unknown flag {quoted(flag)}.{hint}" for flag, hint in zip(unknown, hints, strict=True))
        )


def main() -> NoReturn:
    options = _parse(sys.argv[1:])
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
