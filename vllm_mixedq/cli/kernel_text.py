"""What `tune` and `doctor` print."""

from collections import Counter
from collections.abc import Iterable

from vllm_mixedq.errors import printable
from vllm_mixedq.kernels.autotune.trial import Trial, TrialJob
from vllm_mixedq.kernels.autotune.tuning import TuningResult
from vllm_mixedq.utils.formatting import format_table


def failures(results: Iterable[tuple[TrialJob, Trial]]) -> list[str]:
    """Return a line for each trial that did not pass."""
    return [
        f"{trial.verdict.upper()}: {job.candidate.label} on {job.case}: {printable(trial.detail)}"
        for job, trial in results
        if trial.verdict != "passed"
    ]


def render_outcomes(results: Iterable[TuningResult]) -> list[str]:
    """Return `tune`'s table: the winner and its speedup for each layer shape and batch size."""
    rows = [("layer shape", "tokens", "runs on", "default", "measured", "speedup")]
    for result in results:
        speedup = f"{result.default_time.microseconds / result.time.microseconds:.2f}x"
        rows.append(
            (
                str(result.case),
                str(result.num_tokens),
                result.winner.label,
                result.default.label,
                str(result.time),
                speedup,
            )
        )
    return format_table(rows, num_right_aligned=2)


def render_checkup(facts: dict[str, str], results: list[tuple[TrialJob, Trial]]) -> list[str]:
    """Return `doctor`'s report: the machine, the checks that each kernel passed, and the failures."""
    tried = Counter(job.candidate.label for job, _ in results)
    passed = Counter(job.candidate.label for job, trial in results if trial.verdict == "passed")
    counts = [(name, f"{passed[name]} of {count}") for name, count in tried.items()]
    return [
        *map(printable, format_table(list(facts.items()), num_right_aligned=0)),
        "",
        *format_table([("kernel", "checks passed"), *counts], num_right_aligned=1),
        "",
        *(failures(results) or ["Every kernel agrees with the reference."]),
    ]
