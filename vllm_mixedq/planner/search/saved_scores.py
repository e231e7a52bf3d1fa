"""Find a model's saved scores, and compute those that they lack."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.errors import MixedqError, printable, quoted
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.sources import DataSource, data_name
from vllm_mixedq.planner.model.costs.estimate import RunEstimate
from vllm_mixedq.planner.model.source import file_hashes, fingerprint
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.scoring.scores import (
    WRONG_FILE_FIX,
    ScoreRequests,
    Scores,
    ScoringSettings,
    cached_path,
    load_scores,
)
from vllm_mixedq.utils import extras, output

if TYPE_CHECKING:
    from vllm_mixedq.planner.model.layerwise import Model


@dataclass
class Scorer:
    """Finds saved scores, and opens the model only for those that are missing."""

    files: ModelFiles
    settings: ScoringSettings
    data: DataSource | None
    mode: str
    """The value of `--memory`."""
    say: Callable[[str], None]
    also_accepted: Collection[ScoringSettings] = ()
    """Other settings that the user's file may have, since they are the default for another rounding."""
    _path: Path | None = None
    _is_path_taken: bool = False

    @functools.cached_property
    def _model(self) -> "Model":
        extras.require("accelerate")
        from vllm_mixedq.planner.scoring.run import open_model

        return open_model(self.files)

    def open(self, path: Path | None, force: bool) -> Scores:
        """Return the saved scores, or else empty ones.

        A file that the user names is refused if it does not fit, or with `force` is renamed once there are new scores.
        Our own cache is just written again.
        """
        fresh = fingerprint.content_fingerprint(self.files), fingerprint.copy_fingerprint(self.files)
        self._path = path or cached_path(fresh[0], self.settings)
        try:
            if os.path.exists(self._path):
                return self._require_same_settings(self._require_same_model(load_scores(self._path), set(fresh)))
        except MixedqError:
            if path is not None and not force:
                raise
            self._is_path_taken = path is not None
        if path is not None:
            output.require_writable(path, force)
        else:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._empty(*fresh)

    def peek(self, path: Path | None) -> Scores:
        """Return the scores that `open` would, or empty ones where finding them would take reading the weights."""
        if self.files.has_weights and file_hashes.are_known(self.files.weight_files):
            own = fingerprint.content_fingerprint(self.files)
            with contextlib.suppress(MixedqError):
                saved = load_scores(path or cached_path(own, self.settings))
                if own in (saved.fingerprint, saved.copy_fingerprint):
                    return self._require_same_settings(saved)
        return self._empty("", "")

    def _empty(self, content_fingerprint: str, copy_fingerprint: str) -> Scores:
        return Scores(
            model=self.files.source,
            fingerprint=content_fingerprint,
            copy_fingerprint=copy_fingerprint,
            settings=self.settings,
            text=data_name(self.data) if self.data else "the model's own text",
            outline=self._model.outline(),
        )

    def _require_same_model(self, saved: Scores, fingerprints: set[str]) -> Scores:
        if fingerprints & {saved.fingerprint, saved.copy_fingerprint}:
            return saved
        key = f"{saved.fingerprint} {os.path.realpath(str(self._path))}"
        is_sampled = saved.copy_fingerprint is None and (
            saved.fingerprint == fingerprint.sampled_weights_fingerprint(self.files)
        )
        if not (is_sampled and fingerprint.claim(key, self.files)):
            raise MixedqError(
                f"{printable(str(self._path))} holds the scores of another model, {quoted(saved.model)}: its weights, "
                f"configs, tokenizer or code differ from those now in {quoted(self.files.source)}. {WRONG_FILE_FIX}"
            )
        # Release 0.1.0, which wrote this file, left out of the outline MTP layers, and which layers are transposed.
        config = read_json(self.files.folder / "config.json")
        if config.get("num_nextn_predict_layers") or any("mtp" in n or ".c_attn." in n for n in self.files.tensors):
            saved.outline = self._model.outline()
        return saved

    def _require_same_settings(self, saved: Scores) -> Scores:
        if saved.settings not in (self.settings, *self.also_accepted):
            raise MixedqError(
                f"{printable(str(self._path))} was scored another way: by {printable(str(saved))}. Give the same "
                "--data, --blend, --num-calibration-samples, --max-seq-length and --strategy, or another --scores, "
                "or --force to score again."
            )
        saved.model = self.files.source
        return saved

    def estimate(self, scores: Scores, requests: ScoreRequests, after: RunEstimate | None = None) -> RunEstimate:
        """Return the time and memory that `complete` will take, with those of the run `after` it."""
        from vllm_mixedq.planner.scoring.estimate import estimate_plan

        size, missing = (
            SampleSize(scores.settings.num_samples, scores.settings.seq_length),
            scores.missing(requests),
        )
        own = estimate_plan(self._model, missing, size, mode=self.mode, has_data=self.data is not None, data=self.data)
        return own if after is None else own.with_optional(after, "measuring the plan (--no-measure skips it)")

    def complete(self, scores: Scores, requests: ScoreRequests, after: RunEstimate | None = None) -> None:
        """Score whatever is requested and not yet saved. The estimate that it announces includes `after`."""
        missing = scores.missing(requests)
        for line in self.estimate(scores, requests, after).lines() if missing or after else ():
            self.say(line)
        if not missing:
            self.say(f"using the scores in {printable(str(self._path))}")
            return
        from vllm_mixedq.planner.scoring.run import score

        score(
            self._model,
            scores,
            missing,
            data=self.data,
            mode=self.mode,
            path=self._path,
            save_scores=self._save,
            say=self.say,
            least_samples=min((settings.num_samples for settings in self.also_accepted), default=None),
        )

    def _save(self, scores: Scores) -> None:
        assert self._path is not None
        if self._is_path_taken and os.path.isfile(self._path):
            kept = output.unused_name(self._path)
            try:
                self._path.rename(kept)
            except OSError as failure:
                raise output.write_failure(kept, failure) from None
            name = printable(str(self._path))
            self.say(f"warning: {name} did not hold scores for this plan, and is kept as {printable(kept.name)}.")
        self._is_path_taken = False
        scores.save(self._path)
