"""Measure a row's KL on each kind of text, against passes of the base model that are kept on disk."""

import argparse
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.evaluation.divergence import at_the_head
from vllm_mixedq.planner.model import sizes
from vllm_mixedq.planner.model.forward import last_hidden_states
from vllm_mixedq.planner.model.layerwise import Model
from vllm_mixedq.recipes.parsing import load_recipe
from vllm_mixedq.schemes.targets import CPU
from vllm_mixedq.utils.output import atomic_write

from .rows import Row
from .steps import locked, read_record, write_record


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class Judge:
    """Does what `mixedq eval` does, for rows that are finished at different times."""

    def __init__(self, options: argparse.Namespace, texts: dict[str, Path]) -> None:
        self.options, self.texts = options, texts
        self._samples: dict[tuple[bool, str], Tensor] = {}

    def judge(self, row: Row, source: str, made: dict[str, Any]) -> None:
        """Add to the row's record each kind of text that it lacks, or has for other samples."""
        path, base = self.options.work / f"{row.name}.judged.json", Model(source)
        record = {"texts": {}} | read_record(path)
        samples = {kind: self._samples_of(row, base, kind) for kind in row.kinds if kind in self.texts}
        keys = {kind: digest(source.encode() + str(tokens.tolist()).encode()) for kind, tokens in samples.items()}
        kinds = [kind for kind, key in keys.items() if record["texts"].get(kind, {}).get("samples") != key]
        if not kinds:
            return
        model = Model(self.options.work / made["checkpoint"] if "checkpoint" in made else source)
        if "recipe" in made:
            model.plans = model.resolve(model.resolver(load_recipe(self.options.work / made["recipe"]), CPU))
        # A rival's checkpoint is dequantized, so only its own script knows its size.
        record["bits"] = made.get("bits") or sizes.bits_per_weight(model, model.plans)
        states = _states(model, {kind: samples[kind] for kind in kinds}, f"Running {row.name}")
        for kind in kinds:
            base_hidden = self._base_states(base, samples[kind], keys[kind])
            found = at_the_head(base, model, tokens=samples[kind], base_hidden=base_hidden, hidden=states[kind])
            record["texts"][kind] = {"samples": keys[kind], "kl_windows": found.kl_windows()}
        write_record(path, record)

    def _samples_of(self, row: Row, base: Model, kind: str) -> Tensor:
        if (row.is_moe, kind) not in self._samples:
            count, length = self.options.held_out_shape
            count = count if kind == "prose" else max(2, count // (4 if row.is_moe else 2))
            self._samples[row.is_moe, kind] = load_samples(base, self.texts[kind], SampleSize(count, length))
        return self._samples[row.is_moe, kind]

    def _base_states(self, base: Model, tokens: Tensor, key: str) -> Tensor:
        path = self.options.work / f"base-{key}.pt"
        with locked(path.with_suffix(".lock")):
            if not path.exists():
                with atomic_write(path) as partial:
                    torch.save(last_hidden_states(base, tokens, "Running the base model"), partial)
        return torch.load(path)


def _states(model: Model, samples: dict[str, Tensor], label: str) -> dict[str, Tensor]:
    """Return the last hidden states of every kind, from one pass that decodes each weight once."""
    hidden = last_hidden_states(model, torch.cat(list(samples.values())), label)
    return dict(zip(samples, hidden.split([len(tokens) for tokens in samples.values()]), strict=True))
