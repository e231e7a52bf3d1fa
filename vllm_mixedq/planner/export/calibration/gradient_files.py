"""What GPTQ needs of the model's gradients, found in one backward sweep and kept on disk, a file for each layer."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from vllm_mixedq.numerics.gptq import fisher
from vllm_mixedq.numerics.gptq.fisher import FisherBand
from vllm_mixedq.planner.export.folder.resume import file_digest
from vllm_mixedq.planner.model.forward import NonFiniteError
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.planner.model.memory import Offloader, Placement
from vllm_mixedq.planner.model.modules import Matrix
from vllm_mixedq.planner.model.units import Unit
from vllm_mixedq.planner.scoring.gradients import GradientSweep, GradientTrace
from vllm_mixedq.utils.output import write_failure
from vllm_mixedq.utils.progress import with_progress


@contextlib.contextmanager
def scratch_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to write into a MixedqError. torch reports a full disk as its own error, with the real one."""
    try:
        yield
    except (OSError, RuntimeError) as failure:
        cause = failure if isinstance(failure, OSError) else failure.__context__
        raise write_failure(folder, cause if isinstance(cause, OSError) else OSError(str(failure))) from None


@dataclass
class LayerGradients:
    """One decoder layer's statistics. What no gradient reaches has none."""

    importance: dict[str, Tensor] = field(default_factory=dict)
    """By unit, `[samples, tokens]` weights with a mean of one."""
    bands: dict[str, list[FisherBand]] = field(default_factory=dict)
    """By matrix. Experts' down projections all write to one stream, so they share those of their unit."""
    is_finite: bool = True


class GradientFiles:
    """The statistics of the fitted units, in `folder`. `digests` is what a stopped run needs to use them again."""

    def __init__(
        self, model: Model, units: Collection[Unit], tokens: Tensor, folder: Path, *, with_fisher: bool
    ) -> None:
        self._model, self._units, self._tokens, self._folder = model, units, tokens, folder
        self._with_fisher = with_fisher
        self.digests: dict[int, str] = {}

    def of(self, layer_idx: int) -> LayerGradients:
        """Return a layer's statistics. If they are missing or damaged, sweep back to it from the model's end."""
        if not self._units_in(layer_idx):
            return LayerGradients()
        if not self._is_saved(layer_idx):
            self._sweep(layer_idx)
        saved = torch.load(self._path(layer_idx), map_location=self._model.device)
        bands = {name: [FisherBand(*band) for band in own] for name, own in saved.pop("bands").items()}
        return LayerGradients(bands=bands, **saved)

    def discard_before(self, layer_idx: int) -> None:
        for earlier in [number for number in self.digests if number < layer_idx]:
            self._path(earlier).unlink(missing_ok=True)
            del self.digests[earlier]

    def _units_in(self, layer_idx: int) -> list[Unit]:
        return [unit for unit in self._model.units_in(layer_idx) if unit in self._units]

    def _path(self, layer_idx: int) -> Path:
        return self._folder / f"gradients-{layer_idx}.pt"

    def _is_saved(self, layer_idx: int) -> bool:
        return self._path(layer_idx).exists() and file_digest(self._path(layer_idx)) == self.digests.get(layer_idx)

    def _sweep(self, lowest: int) -> None:
        model, left = self._model, list(range(lowest, len(self._model.layers)))
        with Offloader(model, Placement("offload", ""), self._folder) as offloader:
            sweep = GradientSweep(model, offloader, self._tokens, with_input_gradients=False)
            sweep.forward(len(model.layers))
            with contextlib.suppress(NonFiniteError):
                for layer_idx in with_progress(left[::-1], "Backpropagating"):
                    sums = _Sums(self._units_in(layer_idx), self._tokens.shape[1], with_fisher=self._with_fisher)
                    with offloader.holding(layer_idx):
                        sweep.backward(layer_idx, consume=sums.add)
                    self._save(left.pop(), sums.result())
        for layer_idx in left:
            self._save(layer_idx, LayerGradients(is_finite=False))

    def _save(self, layer_idx: int, found: LayerGradients) -> None:
        bands = {name: [tuple(band) for band in own] for name, own in found.bands.items()}
        with scratch_errors(self._folder), self._path(layer_idx).open("wb") as file:
            torch.save(vars(found) | {"bands": bands}, file)
        self.digests[layer_idx] = file_digest(self._path(layer_idx))


class _Sums:
    """Adds up one layer's statistics, a batch at a time."""

    def __init__(self, units: Collection[Unit], seq_length: int, *, with_fisher: bool) -> None:
        self._units, self._seq_length, self._with_fisher = units, seq_length, with_fisher
        self._importance: dict[str, list[Tensor]] = defaultdict(list)
        self._grams: dict[str, list[Tensor]] = {}
        self._num_tokens: Counter[str] = Counter()

    @torch.no_grad()
    def add(self, traces: Mapping[Matrix, GradientTrace], num_samples: int) -> None:
        num_tokens = num_samples * self._seq_length
        for unit in self._units:
            # A matrix that Transformers cuts apart runs once for each piece, with a gradient for that piece's rows.
            calls = {matrix: traces[matrix].gradients for matrix in unit.matrices if matrix in traces}
            gradients = {
                m: functools.reduce(torch.add, (g for g in own if g.shape == own[0].shape)) for m, own in calls.items()
            }
            if unit.num_experts:
                if gradients and self._with_fisher and unit.name.endswith("down_proj"):
                    # A token is there once for each of its experts, with nearly the same direction.
                    routed = torch.cat(list(gradients.values()))
                    routed = routed[:: max(1, len(routed) // num_tokens)].float()
                    self._add_gram(unit.name, fisher.steadied(routed, fisher.token_importance(routed)))
            elif gradients and all(len(gradient) == num_tokens for gradient in gradients.values()):
                importance = fisher.token_importance(torch.cat(list(gradients.values()), 1).float())
                self._importance[unit.name].append(importance.view(num_samples, -1))
                for matrix, gradient in gradients.items() if self._with_fisher else ():
                    self._add_gram(matrix.name, fisher.steadied(gradient.float(), importance))

    def _add_gram(self, name: str, gradient: Tensor) -> None:
        grams = fisher.band_grams(gradient)
        self._grams[name] = list(map(Tensor.add_, self._grams[name], grams)) if name in self._grams else grams
        self._num_tokens[name] += len(gradient)

    def result(self) -> LayerGradients:
        # The ridge on a Fisher matrix is far larger than bfloat16's rounding.
        bands = {
            name: [FisherBand(gram.bfloat16(), self._num_tokens[name]) for gram in grams]
            for name, grams in self._grams.items()
        }
        return LayerGradients({name: torch.cat(parts) for name, parts in self._importance.items()}, bands)
