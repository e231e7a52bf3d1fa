"""Find a model's saved scores, and compute those that they lack."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.data.sources import DataSource, data_name
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.planner.model.fingerprint import sampled_weights_fingerprint
from vllm_mixedq.planner.scoring.scores import (
    Scores,
    ScoringSettings,
    cached_path,
    load_scores,
)
from vllm_mixedq.planner.search.problem import AllocationProblem
from vllm_mixedq.utils import extras, output

if TYPE_CHECKING:
    from vllm_mixedq.planner.model.layerwise import Model


@dataclass
class Scorer:
    """Finds saved scores, and opens the model only for those that are missing."""

    files: ModelFiles
    settings: ScoringSettings
    data: DataSource | None
    say: Callable[[str], None]
    _path: Path | None = None

    @functools.cached_property
    def _model(self) -> "Model":
        extras.require("accelerate")
        from vllm_mixedq.planner.scoring.run import open_model

        return open_model(self.files)

    def open(self, path: Path | None, force: bool) -> Scores:
        """Return the saved scores, or else empty ones.

        A file that the user names is refused if it does not fit. Our own cache is just written again.
        """
        source, fingerprint = self.files.source, sampled_weights_fingerprint(self.files)
        self._path = path or cached_path(fingerprint, self.settings)
        try:
            if os.path.exists(self._path):
                return self._require_same_settings(load_scores(self._path, source, fingerprint))
        except MixedqError:
            if path is not None and not force:
                raise
        if path is not None:
            output.require_writable(path, force)
        else:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
        text = data_name(self.data) if self.data else "the model's own text"
        return Scores(
            model=source, fingerprint=fingerprint, settings=self.settings, text=text, outline=self._model.outline()
        )

    def _require_same_settings(self, saved: Scores) -> Scores:
        if saved.settings != self.settings:
            raise MixedqError(
                f"{printable(str(self._path))} was scored another way: by {printable(str(saved))}. Give the same "
                "--data, --num-calibration-samples, --max-seq-length and --strategy, or another --scores, "
                "or --force to score again."
            )
        saved.model = self.files.source
        return saved

    def complete(self, problem: AllocationProblem, memory: str) -> None:
        """Score whatever the problem needs and the saved scores lack."""
        missing = problem.scores.missing(problem.requests())
        if not missing:
            self.say(f"using the scores in {printable(str(self._path))}")
            return
        from vllm_mixedq.planner.scoring.run import score

        score(self._model, problem.scores, missing, data=self.data, mode=memory, path=self._path, say=self.say)
