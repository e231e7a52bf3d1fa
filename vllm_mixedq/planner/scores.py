"""Each unit's damage under each scheme, and the file that keeps it for the next budget. No torch."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vllm_mixedq.errors import MixedqError, printable, quoted
from vllm_mixedq.planner import output
from vllm_mixedq.planner.outline import Outline
from vllm_mixedq.planner.texts import DataError
from vllm_mixedq.recipes.documents import parse_json, read_text
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import InputScheme, WeightScheme

FORMAT_VERSION = 1
"""Raise it when the layout or the estimators change."""

KL = "kl"
STRATEGIES = (KL, "snr", "snr_relative", "iqe", "iqe_relative", "k_quant_down", "k_quant_mixed")

_MAX_FILE_BYTES = 512 << 20


class WeightChange(NamedTuple):
    scheme: WeightScheme
    rounding: str

    def __str__(self) -> str:
        return f"{name_of(self.scheme)} {self.rounding}"


class InputChange(NamedTuple):
    scheme: InputScheme
    hadamard_block: int

    def __str__(self) -> str:
        return f"input {name_of(self.scheme)}" + f" hadamard {self.hadamard_block}" * (self.hadamard_block > 1)


Change = WeightChange | InputChange
Requests = Mapping[str, Sequence[Change]]
"""What is to be scored, by unit."""


def changes_of(plans: Sequence[ShardPlan], is_gptq: bool) -> dict[Change, float]:
    """Return how these plans differ from the checkpoint, and the share of the unit that each change touches."""
    rows: Counter[Change] = Counter()
    for plan in plans:
        if plan.weight is not None and not plan.is_as_stored:
            rows[WeightChange(plan.weight, "gptq" if is_gptq else plan.rounding)] += plan.shard.rows or 0
        if plan.input is not None:
            rows[InputChange(plan.input, plan.hadamard_block)] += plan.shard.rows or 0
    total = sum(plan.shard.rows or 0 for plan in plans)
    return {change: count / total for change, count in rows.items()}


class Method(NamedTuple):
    """All that scores depend on, beside the model. `data` is a digest of the text's file."""

    strategy: str
    data: str | None = None
    windows: int = 0
    length: int = 0


@dataclass
class Scores:
    model: str
    fingerprint: str
    method: Method
    text: str
    """The calibration text, in words."""
    outline: Outline
    damage: dict[str, dict[str, float]] = field(default_factory=dict)
    """By unit and change. Under the `kl` strategy it is in nats a token, and adds up."""

    def __str__(self) -> str:
        if self.method.strategy != KL:
            return f"{self.method.strategy}, with no data"
        return f"gradients on {self.method.windows} x {self.method.length} tokens of {self.text}"

    def lacking(self, requests: Requests) -> Requests:
        lacks = {
            unit: [c for c in asked if str(c) not in self.damage.get(unit, ())] for unit, asked in requests.items()
        }
        return {unit: changes for unit, changes in lacks.items() if changes}

    def of(self, unit: str, changes: Mapping[Change, float]) -> float:
        return sum(share * self.damage[unit][str(change)] for change, share in changes.items())

    def dumps(self) -> str:
        fields = vars(self) | {"method": self.method._asdict(), "outline": self.outline.to_json()}
        return json.dumps({"version": FORMAT_VERSION, "checksum": digest(fields)} | fields)

    def save(self, path: Path) -> None:
        with output.replacing(path) as partial:
            partial.write_text(self.dumps(), "utf-8")


def load_scores(path: Path, model: str, fingerprint: str) -> Scores:
    name = printable(str(path))
    saved = parse_json(read_text(path, _MAX_FILE_BYTES, MixedqError), name, MixedqError)
    fix = "Give --scores another path, or --force to score again."
    if not isinstance(saved, dict) or not {"version", "checksum", "damage"} <= saved.keys():
        raise MixedqError(f"{name} is not a file of scores. {fix}")
    if (version := saved.pop("version")) != FORMAT_VERSION:
        raise MixedqError(f"{name} has scores of version {quoted(version)}, and this is {FORMAT_VERSION}. {fix}")
    try:
        if saved.pop("checksum") != digest(saved) or not all(map(_are_sizes, saved["damage"].values())):
            raise ValueError
        saved.update(method=Method(**saved["method"]), outline=Outline.from_json(saved["outline"]))
        scores = Scores(**saved)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise MixedqError(f"{name} is damaged, or was edited. {fix}") from None
    if scores.fingerprint != fingerprint:
        raise MixedqError(
            f"{name} holds the scores of another model, {quoted(scores.model)}: "
            f"its config or weights differ from those now in {quoted(model)}. {fix}"
        )
    return scores


def _are_sizes(damage: Mapping[str, float]) -> bool:
    return all(0 <= value < math.inf for value in damage.values())


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def data_digest(path: Path) -> str:
    try:
        if not path.is_file():
            problem = "is not an ordinary file" if path.exists() else "does not exist"
            raise DataError(f"{printable(str(path))} {problem}. Give --data a text, JSON Lines or Parquet file.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except OSError as failure:
        raise DataError(f"cannot read {printable(str(path))}: {failure.strerror}. Check the path.") from None


def cached_path(fingerprint: str, method: Iterable[object]) -> Path:
    """Beside vLLM's own caches."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or f"{cache}/vllm").expanduser()
    return root / "mixedq" / "scores" / f"{digest([FORMAT_VERSION, fingerprint, *method])}.json"
