"""What `tune` and `doctor` print."""

from collections import Counter
from collections.abc import Iterable

from vllm_mixedq.engine.summary import format_table
from vllm_mixedq.errors import printable
from vllm_mixedq.kernels.cpu import FORMS
from vllm_mixedq.kernels.race.candidates import Candidate
from vllm_mixedq.kernels.race.trial import Job, Trial
from vllm_mixedq.kernels.race.tuning import Outcome
from vllm_mixedq.schemes.kernels import NATIVE_CPU


def _name(candidate: Candidate) -> str:
    if candidate.kernel == NATIVE_CPU and candidate.config:
        return f"cpu ({FORMS[candidate.config[0]]})"
    return candidate.name


def failures(results: Iterable[tuple[Job, Trial]]) -> list[str]:
    return [
        f"{trial.verdict.upper()}: {_name(job.candidate)} on {job.case}: {printable(trial.detail)}"
        for job, trial in results
        if trial.verdict != "passed"
    ]


def render_outcomes(outcomes: Iterable[Outcome]) -> list[str]:
    rows = [("layer shape", "tokens", "runs on", "default", "measured", "speedup")]
    for outcome in outcomes:
        speedup = f"{outcome.default_time.microseconds / outcome.time.microseconds:.2f}x"
        kernels = _name(outcome.winner), _name(outcome.default)
        rows.append((str(outcome.case), str(outcome.num_tokens), *kernels, str(outcome.time), speedup))
    return format_table(rows, num_right_aligned=2)


def render_checkup(facts: dict[str, str], results: list[tuple[Job, Trial]]) -> list[str]:
    tried = Counter(_name(job.candidate) for job, _ in results)
    passed = Counter(_name(job.candidate) for job, trial in results if trial.verdict == "passed")
    counts = [(name, f"{passed[name]} of {count}") for name, count in tried.items()]
    return [
        *map(printable, format_table(list(facts.items()), num_right_aligned=0)),
        "",
        *format_table([("kernel", "checks passed"), *counts], num_right_aligned=1),
        "",
        *(failures(results) or ["Every kernel agrees with the reference."]),
    ]
