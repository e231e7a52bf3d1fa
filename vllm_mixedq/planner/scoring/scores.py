"""Each unit's sensitivity to each scheme, and the file that keeps it for the next budget. It needs no torch."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vllm_mixedq.documents.files import read_text
from vllm_mixedq.errors import MixedqError, printable, quoted
from vllm_mixedq.planner.model.outline import Outline
from vllm_mixedq.recipes.plans import ShardPlan
from vllm_mixedq.schemes.names import name_of
from vllm_mixedq.schemes.schema import ActivationScheme, WeightScheme
from vllm_mixedq.utils import output
from vllm_mixedq.utils.cache import cache_folder, json_digest

FORMAT_VERSION = 1
"""Raise it when the layout or the estimators change."""

KL = "kl"
STRATEGIES = (KL, "snr", "snr_relative", "iqe", "iqe_relative", "k_quant_down", "k_quant_mixed")

WRONG_FILE_FIX = "Give --scores another path, or --force to score again and keep that file under another name."

_INSIDE = " inside"
_MAX_FILE_BYTES = 512 << 20
# The file's names for the fields of `ScoringSettings`.
_SETTINGS_KEYS = ("strategy", "data", "windows", "length")


class WeightChange(NamedTuple):
    """Quantizing a unit's weights. Its text is its key in a file of scores."""

    scheme: WeightScheme
    rounding: str
    is_inside: bool = False
    """Whether it is scored with the rest of the model quantized."""

    def __str__(self) -> str:
        # The key "gptq" is release 0.1.0's, whose scores predict a GPTQ that did not round against the model's loss.
        rounding = "gptq-fisher" if self.rounding == "gptq" else self.rounding
        return f"{name_of(self.scheme)} {rounding}{_INSIDE if self.is_inside else ''}"


class InputChange(NamedTuple):
    """Quantizing a unit's activations. Its text is its key in a file of scores."""

    scheme: ActivationScheme
    hadamard_block: int

    def __str__(self) -> str:
        rotation = f" hadamard {self.hadamard_block}" if self.hadamard_block > 1 else ""
        return f"input {name_of(self.scheme)}{rotation}"


class CacheChange(NamedTuple):
    """Quantizing a layer's KV cache. Its text is its key in a file of scores."""

    type: str
    length: int | None = None
    """Set where it is scored on only the first tokens of each sample."""

    def __str__(self) -> str:
        return self.type + (f" at {self.length} tokens" if self.length else "")


def cache_unit(layer_idx: int) -> str:
    """Return the name under which a decoder layer's KV cache is scored."""
    return f"kv_cache.{layer_idx}"


Change = WeightChange | InputChange | CacheChange
ScoreRequests = Mapping[str, Sequence[Change]]
"""The changes that are to be scored, by unit."""
Sensitivities = dict[str, dict[str, float]]
"""The score of each change, by unit and then by the change's name."""
Found = dict[str, Mapping[str, float | list[float]]]
"""New scores, by unit and change. A list has the score of each of the unit's parts."""


def is_inside(requests: ScoreRequests) -> bool:
    """Say whether these requests are scored inside a quantized model. Such requests come alone."""
    return any(isinstance(c, WeightChange) and c.is_inside for changes in requests.values() for c in changes)


def is_for_gptq(requests: ScoreRequests) -> bool:
    return any(isinstance(c, WeightChange) and c.rounding == "gptq" for changes in requests.values() for c in changes)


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


class ScoringSettings(NamedTuple):
    """All that scores depend on, beside the model. `data` is a digest of the text's file."""

    strategy: str
    data: str | None = None
    num_samples: int = 0
    seq_length: int = 0

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_SETTINGS_KEYS, self, strict=True))

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "ScoringSettings":
        return ScoringSettings._make(saved[key] for key in _SETTINGS_KEYS)


@dataclass(kw_only=True)
class Scores:
    """A model's sensitivities, with what they were computed from."""

    model: str
    fingerprint: str
    copy_fingerprint: str | None = None
    """The fingerprint of a copy of the model in a folder, which differs from a hub model's own."""
    settings: ScoringSettings
    text: str
    """The calibration text, in words."""
    outline: Outline
    sensitivity: Sensitivities = field(default_factory=dict)
    """Under the `kl` strategy each is a predicted KL in nats a token, and those of different units add up."""

    part_shares: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """Each part's share of a score in `sensitivity`, for the units that have parts. Release 0.1.0 saved none."""
    has_parts: bool = True
    """False for a file as release 0.1.0 left it."""

    def __str__(self) -> str:
        if self.settings.strategy != KL:
            return f"{self.settings.strategy}, with no data"
        return f"gradients on {self.settings.num_samples} x {self.settings.seq_length} tokens of {self.text}"

    def missing(self, requests: ScoreRequests) -> ScoreRequests:
        """Return the requests that have not been scored."""
        absent = {
            unit: [c for c in asked if str(c) not in self.sensitivity.get(unit, ())] for unit, asked in requests.items()
        }
        return {unit: changes for unit, changes in absent.items() if changes}

    def of(self, unit: str, changes: Mapping[Change, float]) -> float:
        """Return a unit's sensitivity to several changes, each weighted by the share of the unit that it touches."""
        return sum(share * self.sensitivity[unit][str(change)] for change, share in changes.items())

    def of_parts(self, unit: str, changes: Iterable[Change], count: int) -> np.ndarray | None:
        """Return the sensitivity of each of a unit's `count` parts, or None if only their sum was saved."""
        total = np.zeros(count)
        for name in map(str, changes):
            shares = np.array(self.part_shares.get(unit, {}).get(name, ()))
            if len(shares) != count:
                return None
            total += self.sensitivity[unit][name] * shares / (shares.sum() or 1)
        return total

    def add(self, found: Found) -> None:
        """Take in new scores. A unit's is the sum of its parts'. One from `inside.py` may raise the usual one."""
        self.has_parts = True
        for unit, scores in found.items():
            worse = {
                name.removesuffix(_INSIDE): self._worse(unit, name.removesuffix(_INSIDE), score)
                for name, score in scores.items()
                if name.endswith(_INSIDE)
            }
            for name, score in {**scores, **worse}.items():
                total = sum(score) if isinstance(score, list) else score
                self.sensitivity.setdefault(unit, {})[name] = total
                if isinstance(score, list) and len(score) > 1:
                    # A large MoE model has a million of these, and further digits are noise.
                    shares = [float(f"{part / (total or 1):.3g}") for part in score]
                    self.part_shares.setdefault(unit, {})[name] = shares

    def _worse(self, unit: str, name: str, other: float | list[float]) -> list[float]:
        """Return, for each part, the larger of a saved score and another."""
        others = np.atleast_1d(other)
        shares = np.array(self.part_shares.get(unit, {}).get(name, others))
        return np.maximum(self.sensitivity[unit][name] * shares / (shares.sum() or 1), others).tolist()

    def dumps(self) -> str:
        fields = {
            "model": self.model,
            "fingerprint": self.fingerprint,
            "copy_fingerprint": self.copy_fingerprint,
            "method": self.settings.to_json(),
            "text": self.text,
            "outline": self.outline.to_json(),
            "damage": self.sensitivity,
            "part_shares": self.part_shares,
        }
        return json.dumps({"version": FORMAT_VERSION, "checksum": json_digest(fields)} | fields)

    def save(self, path: Path) -> None:
        with output.replacing(path) as partial:
            partial.write_text(self.dumps(), "utf-8")


def load_scores(path: Path) -> Scores:
    """Read a file of scores, and raise unless it is whole."""
    name, fix = printable(str(path)), WRONG_FILE_FIX
    text = read_text(path, _MAX_FILE_BYTES, MixedqError)
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError):
        raise MixedqError(f"{name} is damaged, or is not a file of scores. {fix}") from None
    if not isinstance(saved, dict) or not {"version", "checksum", "damage"} <= saved.keys():
        raise MixedqError(f"{name} is not a file of scores. {fix}")
    if (version := saved.pop("version")) != FORMAT_VERSION:
        raise MixedqError(f"{name} has scores of version {quoted(version)}, and this is {FORMAT_VERSION}. {fix}")
    try:
        shares = saved.get("part_shares", {})
        numbers = [list(unit.values()) for unit in saved["damage"].values()]
        numbers += [parts for unit in shares.values() for parts in unit.values()]
        if saved.pop("checksum") != json_digest(saved) or not all(map(_are_valid, numbers)):
            raise ValueError
        return Scores(
            model=saved["model"],
            fingerprint=saved["fingerprint"],
            copy_fingerprint=saved.get("copy_fingerprint"),
            settings=ScoringSettings.from_json(saved["method"]),
            text=saved["text"],
            outline=Outline.from_json(saved["outline"]),
            sensitivity=saved["damage"],
            part_shares=shares,
            has_parts="part_shares" in saved,
        )
    except (ValueError, TypeError, KeyError, AttributeError):
        raise MixedqError(f"{name} is damaged, or was edited. {fix}") from None


def _are_valid(scores: Sequence[float]) -> bool:
    return min(scores, default=0) >= 0 and math.isfinite(sum(scores))


def cached_path(fingerprint: str, settings: ScoringSettings) -> Path:
    """Return where a model's scores are kept when the user names no file."""
    return cache_folder("scores") / f"{json_digest([FORMAT_VERSION, fingerprint, *settings])}.json"
