"""The samples of an evaluation, and their KL by kind of text, by position and at its worst."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.errors import printable, quoted
from vllm_mixedq.planner.data.prompts import held_out_kind
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import DataError, DataSource, data_name
from vllm_mixedq.planner.data.tokens import load_tokenizer
from vllm_mixedq.planner.evaluation.results import Subset, WorstToken
from vllm_mixedq.planner.model.layerwise import Model

FIRST_BAND = 512
_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class EvaluationText:
    """`[samples, tokens]` ids, and the kind of each sample.

    Its methods take a model's `[samples, tokens - 1]` KL, and as `first` that of the row to divide by.
    """

    tokens: Tensor
    kinds: list[str]
    tokenizer: Any

    @staticmethod
    def load(
        base: Model, sources: Sequence[DataSource], size: SampleSize, say: Callable[[str], None]
    ) -> "EvaluationText":
        """Take `size` from each source, or with none from the text that the base model writes for evaluation."""
        if sources:
            kinds = [name for name in _distinct_names(sources) for _ in range(size.num_samples)]
            tokens = torch.cat([load_samples(base, source, size, say=say) for source in sources])
        else:
            tokens = load_samples(base, None, size, held_out=True, say=say)
            kinds = [held_out_kind(sample_idx) for sample_idx in range(len(tokens))]
        return EvaluationText(tokens, kinds, load_tokenizer(base.files))

    def overall(self, kl: Tensor, first: Tensor | None) -> Subset:
        return _subset(kl, first, slice(None))

    def by_kind(self, kl: Tensor, first: Tensor | None) -> dict[str, Subset]:
        return {
            kind: _subset(kl, first, torch.tensor([own == kind for own in self.kinds]))
            for kind in dict.fromkeys(self.kinds)
        }

    def by_position(self, kl: Tensor, first: Tensor | None) -> dict[str, Subset]:
        """Return bands that double in width, by the position of the token that is predicted."""
        length = self.tokens.shape[1]
        # A remainder of under half a band joins the band before it.
        edges = list(
            itertools.takewhile(lambda edge: 1.5 * edge <= length, (FIRST_BAND << n for n in itertools.count()))
        )
        bands = itertools.pairwise([1, *edges, length] if edges else [])
        return {f"{start}-{stop - 1}": _subset(kl, first, (..., slice(start - 1, stop - 1))) for start, stop in bands}

    def worst(self, kl: Tensor) -> WorstToken:
        sample, before = divmod(int(kl.argmax()), kl.shape[1])
        position, ids = before + 1, self.tokens[sample].tolist()
        token, context = (
            printable(self.tokenizer.decode(part))
            for part in (ids[position : position + 1], ids[max(0, position - _CONTEXT_TOKENS) : position])
        )
        return WorstToken(kl[sample, before].item(), self.kinds[sample], sample, position, token, context)


def _subset(kl: Tensor, first: Tensor | None, index: Any) -> Subset:
    def windows(values: Tensor) -> list[float]:
        return values[index].double().mean(1).tolist()

    return Subset.of(windows(kl), None if first is None else windows(first))


def _distinct_names(sources: Sequence[DataSource]) -> list[str]:
    """Return each source's short name, or its whole path where two would be alike."""
    paths, names = [os.fspath(source) for source in sources], [data_name(source) for source in sources]
    if repeated := next((path for path in paths if paths.count(path) > 1), None):
        raise DataError(f"--data names {quoted(repeated)} twice, which would count its samples twice. Give it once.")
    return [name if names.count(name) == 1 else path for name, path in zip(names, paths, strict=True)]
