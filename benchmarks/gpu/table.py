"""The report's closing table, in under 100 lines."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from benchmarks.gpu.journal import FAULTS, LEFT_OUT, PASSED, UNTRIED, Record, is_our_failure
from benchmarks.gpu.plan import NEVER_TIMED, OURS, UNQUANTIZED
from vllm_mixedq.errors import printable
from vllm_mixedq.utils.formatting import format_table

MOST_LINES, _WIDTH = 99, 150
_MOST_DECODE_TOKENS = 16


def render(records: list[Record], not_reached: Mapping[str, int]) -> str:
    """`not_reached` has each stage that was asked for, and how many of its tasks have no result."""
    passed: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record["status"] == PASSED:
            passed[record["stage"]].append(record)
    roofs = passed["roofs"][0] if passed["roofs"] else None
    lines = [
        *map(_machine, passed["machine"]),
        *_counts(records, not_reached),
        *_binaries(records),
        *([_roofs(roofs)] if roofs else []),
        *map(_planner, passed["planner"]),
        *_timings(passed["dense"] + passed["experts"], roofs),
    ]
    failures = [f"FAILED: {_fault(record)}" for record in records if is_our_failure(record)]
    left_out = list(_left_out(records, names_the_unused="dense" in not_reached))
    room = MOST_LINES - len(lines) - 1
    left_out = _at_most(left_out, max(room - len(failures), room // 2))
    lines += [*left_out, *_at_most(failures, room - len(left_out)), _verdict(len(failures), not_reached)]
    return "\n".join(printable(line)[:_WIDTH] for line in lines)


def _machine(record: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items() if version)
    return f"{record['gpu'] or 'No GPU'}, {record['mode']}: {versions}"


def _counts(records: list[Record], not_reached: Mapping[str, int]) -> Iterator[str]:
    for stage, waiting in not_reached.items():
        statuses = Counter(
            "failed" if is_our_failure(record) else PASSED if record["status"] == PASSED else LEFT_OUT
            for record in records
            if record["stage"] == stage and record["status"] != UNTRIED
        )
        counts = statuses + Counter({"not finished": waiting})
        yield f"{stage:9}{', '.join(f'{count} {status}' for status, count in counts.items()) or 'nothing to do'}"


def _binaries(records: list[Record]) -> Iterator[str]:
    if binaries := [binary for record in records for binary in record.get("binaries", ())]:
        spilling = sum(binary["stack_bytes"] > 0 for binary in binaries)
        registers = max(binary["registers"] for binary in binaries)
        yield f"Compiled {len(binaries)} Triton kernels, with up to {registers} registers; {spilling} of them spill."


def _roofs(roofs: Record) -> str:
    fp8 = f", FP8 {roofs['fp8_tflops']:.4g} TFLOPS" if "fp8_tflops" in roofs else ""
    return f"Roofs: copy {roofs['copy_gb_per_s']:.4g} GB/s, 16 bits {roofs['16_bit_tflops']:.4g} TFLOPS{fp8}"


def _planner(record: Record) -> str:
    seconds = ", ".join(f"{name} {record['command_seconds'][name]:g} s" for name in ("plan", "quantize", "eval"))
    return f"Planner: {seconds}; KL {record['kl']:.3g} at {record['bits']:.2f} bits, {record['int4_kl']:.3g} for int4"


def _timings(records: list[Record], roofs: Record | None) -> Iterator[str]:
    if not records:
        return
    rows: dict[tuple[str, str, str], dict[int, Record]] = defaultdict(dict)
    for record in records:
        weight = "" if record["kernel"] == UNQUANTIZED else record["weight"]
        rows[record["shape"], weight, record["kernel"]][record["tokens"]] = record
    batches = sorted({record["tokens"] for record in records})
    shapes = list(dict.fromkeys(shape for shape, _, _ in rows))
    table = [["shape", "weight", "kernel", *(f"M={tokens}" for tokens in batches)]]
    for (shape, weight, kernel), cells in sorted(rows.items(), key=lambda row: (shapes.index(row[0][0]), row[0][1])):
        name = f"vLLM's {next(iter(cells.values()))['ran']}" if kernel == "stock" else kernel
        table.append([shape, weight, name, *(_cell(cells.get(tokens), roofs) for tokens in batches)])
    yield "Microseconds on cold weights" + (", and the share of the roofline:" if roofs else ":")
    yield from format_table(table, num_right_aligned=len(batches))
    for label, is_decode in ((f"Up to {_MOST_DECODE_TOKENS} tokens", True), ("Larger batches", False)):
        own = [record for record in records if (record["tokens"] <= _MOST_DECODE_TOKENS) == is_decode]
        if speeds := [f"{speed:.2f}x {baseline}" for baseline, speed in _speeds(own).items()]:
            yield f"{label}, our faster kernel's speed as a geometric mean: {', '.join(speeds)}"


def _cell(record: Record | None, roofs: Record | None) -> str:
    if record is None:
        return "-"
    if roofs is None:
        return f"{record['microseconds']:.1f}"
    rate = roofs.get("fp8_tflops" if record["is_fp8"] else "16_bit_tflops", roofs["16_bit_tflops"])
    floor = max(record["bytes"] / roofs["copy_gb_per_s"] / 1e3, record["flops"] / rate / 1e6)
    return f"{record['microseconds']:.1f} {floor / record['microseconds']:4.0%}"


def _speeds(records: list[Record]) -> dict[str, float]:
    """Return our speed over each baseline's, across the layers and batch sizes that both ran."""
    ours: dict[tuple[str, int, str], list[float]] = defaultdict(list)
    for record in records:
        if record["kernel"] in OURS:
            ours[record["shape"], record["tokens"], record["weight"]].append(record["microseconds"])
    ratios = defaultdict(list)
    for baseline in (record for record in records if record["is_baseline"]):
        for (shape, tokens, weight), times in ours.items():
            is_same_weight = baseline["kernel"] == UNQUANTIZED or baseline["weight"] == weight
            if is_same_weight and (baseline["shape"], baseline["tokens"]) == (shape, tokens):
                ratios[baseline["kernel"]].append(baseline["microseconds"] / min(times))
    return {kernel: statistics.geometric_mean(values) for kernel, values in ratios.items()}


def _left_out(records: list[Record], names_the_unused: bool) -> Iterator[str]:
    """Yield a line for each kernel and reason. A baseline's faults share one."""
    reasons: dict[tuple[str, str], None] = {}
    faults = defaultdict(list)
    for record in records:
        if record["status"] in FAULTS and record.get("is_baseline"):
            faults[record["kernel"]].append(record)
        elif record["status"] in (LEFT_OUT, UNTRIED):
            is_one_of_many = record["stage"] in ("check", "sanitize")
            reasons[record.get("kernel", record["stage" if is_one_of_many else "name"]), record["detail"]] = None
    yield from (f"Left out {len(each)} times, first as {_fault(each[0])}" for each in faults.values())
    unused = NEVER_TIMED.items() if names_the_unused else ()
    yield from (f"Left out {name}: {reason}" for name, reason in sorted([*reasons, *unused]))


def _fault(record: Record) -> str:
    return f"{record['name'].rpartition('/')[2]}: {record['status']}: {record['detail']}"


def _at_most(lines: list[str], count: int) -> list[str]:
    if len(lines) <= count:
        return lines
    return [*lines[: count - 1], f"... and {len(lines) - count + 1} more, in results.jsonl"]


def _verdict(num_failures: int, not_reached: Mapping[str, int]) -> str:
    verdict = f"{num_failures} failed." if num_failures else "Nothing failed."
    waiting = sum(not_reached.values())
    return verdict + (f" {waiting} tasks did not finish; --resume runs them." if waiting else "")
