"""Accuracy per bit: KL from the base model for our exports, the last release's, and three rivals', on the same samples.

Each row is kept in --work as it finishes, so a stopped run resumes, and several processes can share the rows. The
tables and --save hold every row that is there. `quality/texts.py` builds the folder for --texts.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from common import SMOLLM2, figure, save
from quality import plot, tables
from quality.judging import Judge, digest
from quality.making import Maker, use_fast_float32
from quality.rows import ROWS, Row, select
from quality.steps import locked, read_record, write_record

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner.evaluation.results import standard_error

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def existing(text: str) -> Path:
    # Not `resolve`: a virtual environment's Python is a link, and must be run by its own name.
    if not (path := Path(text).absolute()).exists():
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return path


def model_name(text: str) -> str:
    return str(Path(text).absolute()) if Path(text).is_dir() else text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The rows are {', '.join(ROWS)}.")
    add, shape = parser.add_argument, {"nargs": 2, "type": int, "metavar": ("SAMPLES", "LENGTH")}
    add("--rows", nargs="*", help="names or shell patterns, or none to only report; by default all that can run")
    add("--again", action="store_true", help="discard what is kept of --rows, as after a change to the code")
    add("--work", type=lambda text: Path(text).absolute(), required=True, help="for checkpoints and finished rows")
    add("--save", type=Path, help="write the results here as JSON, and a plot beside it")
    add("--model", type=model_name, default=SMOLLM2)
    add("--moe-model", type=model_name, default=GRANITE)
    add("--calibration", type=existing, required=True, help="prose to calibrate on")
    add("--prose", type=existing, required=True, help="held-out prose")
    add("--texts", type=existing, help="a folder with manuals.txt, code.txt and language.txt")
    add("--chat", type=existing, default=Path(__file__).parent / "texts/chat.jsonl", help="held-out chats")
    add("--calibration-shape", **shape, help="by default each command's own, and 128 256 for the rivals")
    add("--held-out-shape", **shape, default=[16, 512], help="for prose; others get half as many, or an MoE a quarter")
    add("--release", type=existing, help="a checkout of the release to compare with")
    add("--rivals-python", type=existing, help="a Python that has llmcompressor, auto-round and gguf")
    add("--llama", type=existing, help="the folder of llama-imatrix and llama-quantize")
    add("--autoround-batch-size", type=int, default=8)
    add("--modelopt", metavar="plan-{bits}.json", help="ModelOpt's plans: JSON objects from layer names to schemes")
    options = parser.parse_args()
    if options.again and not options.rows:
        parser.error("--again needs the --rows to discard.")
    return options


def held_out_texts(options: argparse.Namespace) -> dict[str, Path]:
    texts = {"prose": options.prose, "chat": options.chat}
    for kind in ("manuals", "code", "language") if options.texts else ():
        texts[kind] = options.texts / f"{kind}.txt"
        if not texts[kind].exists():
            raise SystemExit(f"{texts[kind]} does not exist. Build it with benchmarks/quality/texts.py.")
    return texts


def claim_work(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that every row depends on, and refuse a folder whose rows were made with others."""
    settings = {name: getattr(options, name) for name in ("model", "moe_model", "calibration_shape")}
    settings["calibration"] = digest(options.calibration.read_bytes())
    options.work.mkdir(parents=True, exist_ok=True)
    kept = read_record(options.work / "settings.json") or settings
    if changed := [name for name in settings if kept[name] != settings[name]]:
        raise SystemExit(f"{options.work} was made with another --{changed[0].replace('_', '-')}. Give a new --work.")
    write_record(options.work / "settings.json", settings)
    return settings


def wanted_rows(options: argparse.Namespace, maker: Maker) -> list[Row]:
    rows = []
    for row in ROWS.values() if options.rows is None else select(options.rows):
        if (flag := maker.missing_flag(row)) is None:
            rows.append(row)
        elif options.rows is None:
            print(f"{row.name} is left out: it needs {flag}.", file=sys.stderr)
        else:
            raise SystemExit(f"{row.name} needs {flag}.")
    return rows


def finish(row: Row, options: argparse.Namespace, maker: Maker, judge: Judge) -> None:
    """Make and judge a row, unless another process is at it."""
    with locked(options.work / f"{row.name}.row.lock", wait=False) as is_ours:
        if not is_ours:
            print(f"{row.name} is left to the process that has begun it.", file=sys.stderr)
            return
        if options.again:
            maker.forget(row)
        path = options.work / f"{row.name}.made.json"
        if not path.exists():
            write_record(path, maker.make(row))
        judge.judge(row, maker.model_of(row), read_record(path))


def result_of(row: Row, maker: Maker) -> tables.Result | None:
    made, judged = (read_record(maker.work / f"{row.name}.{stage}.json") for stage in ("made", "judged"))
    if not judged:
        return None
    for text in judged["texts"].values():
        kls = text["kl_windows"] = [float(f"{kl:.5g}") for kl in text["kl_windows"]]
        text |= {"kl": float(f"{statistics.fmean(kls):.5g}"), "kl_se": float(f"{standard_error(kls):.3g}")}
    facts = {key: value for key, value in made.items() if key not in ("checkpoint", "recipe")}
    return {"row": row.name, "label": row.label, "model": maker.model_of(row), **facts, **judged}


def main() -> None:
    options = parse_options()
    texts, maker = held_out_texts(options), Maker(options)
    rows, settings = wanted_rows(options, maker), claim_work(options)
    use_fast_float32()
    judge = Judge(options, texts)
    for row in rows:
        finish(row, options, maker, judge)
    results = [result for row in ROWS.values() if (result := result_of(row, maker))]
    print(tables.markdown(results))
    sources = read_record(options.texts / "sources.json") if options.texts else {}
    about = {
        kind: {
            "sha256": digest(path.read_bytes()),
            "from": " ".join(sources.get(path.name, {}).get("files", [path.name])),
        }
        for kind, path in texts.items()
    }
    save(options.save, results, **settings, held_out_shape=options.held_out_shape, texts=about)
    if pyplot := figure(options.save):
        plot.draw(pyplot, results, options.save.with_suffix(".png"))


if __name__ == "__main__":
    try:
        main()
    except MixedqError as mistake:
        raise SystemExit(f"error: {mistake}") from None
