"""Score a model's units a decoder layer at a time. A run that is stopped resumes at the layer that it was on."""

import contextlib
import functools
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.data.sample_size import SampleSize
from vllm_mixedq.planner.data.samples import load_samples
from vllm_mixedq.planner.data.sources import DataError, DataSource
from vllm_mixedq.planner.model import memory
from vllm_mixedq.planner.model.layerwise import Model, default_device
from vllm_mixedq.planner.model.precision import fast_dtype
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.planner.scoring import data_free, inside, sensitivity
from vllm_mixedq.planner.scoring.estimate import scoring_needs
from vllm_mixedq.planner.scoring.gradients import GradientSweep
from vllm_mixedq.planner.scoring.scores import (
    FORMAT_VERSION,
    KL,
    CacheChange,
    Change,
    Found,
    InputChange,
    ScoreRequests,
    Scores,
    cache_unit,
    is_for_gptq,
    is_inside,
)
from vllm_mixedq.planner.scoring.vocabulary import embedding_damage, head_damage
from vllm_mixedq.utils import output
from vllm_mixedq.utils.cache import json_digest
from vllm_mixedq.utils.progress import progress_bar, with_progress

SECONDS_BETWEEN_SAVES = 15.0


def open_model(files: ModelFiles) -> Model:
    """Open a model for scoring: in bfloat16 where the GPU is fast at it, and otherwise in float32."""
    device = default_device()
    return Model(files, fast_dtype(device) if device.type == "cuda" else torch.float32, device)


def score(
    model: Model,
    scores: Scores,
    requests: ScoreRequests,
    *,
    data: DataSource | None,
    mode: str,
    path: Path | None,
    save_scores: Callable[[Scores], None],
    say: Callable[[str], None],
    least_samples: int | None = None,
) -> None:
    """Compute the scores in `requests`, add them to `scores`, and call `save_scores`, which writes `path`.

    Scores that are still empty take `least_samples` samples if the data is too short for their own number.
    """
    resume = _ResumeFile(path, scores, requests, say)
    if scores.settings.strategy == KL:
        tokens = _samples(model, data, scores, least_samples, say)
        size = SampleSize(scores.settings.num_samples, scores.settings.seq_length)
        needs, free = scoring_needs(model, requests, size), memory.free_memory(model.device)
        placement = memory.choose_placement(mode, needs, free, model.device.type)
        say(f"memory: {placement.mode} ({placement.why})")
        try:
            for length, asked in _by_length(requests).items():
                own = resume if length is None else _ResumeFile(None, scores, asked, say)
                # GPTQ is scored on more text, and as it is run.
                for_gptq, plainly = is_for_gptq(asked), contextlib.nullcontext()
                with (
                    model.multiplying_quickly() if for_gptq else plainly,
                    inside.quantized(model, is_for_gptq=for_gptq) if is_inside(asked) else plainly,
                    memory.Offloader(model, placement, path.parent if path else None) as offloader,
                ):
                    scores.add(_by_gradients(model, offloader, tokens[:, :length], asked, own))
        except torch.OutOfMemoryError:
            fix = "Use a smaller --num-calibration-samples"
            if placement.mode != "offload":
                fix += " or --memory offload"
            raise MixedqError(f"the device ran out of memory in the mode {placement.mode}. {fix}.") from None
    else:
        scores.add(_by_weights(model, requests, scores.settings.strategy))
    try:
        save_scores(scores)
    except MixedqError as failure:
        say(f"warning: the scores are not saved: {failure}")
    else:
        resume.remove()


def _samples(
    model: Model, data: DataSource | None, scores: Scores, least_samples: int | None, say: Callable[[str], None]
) -> Tensor:
    load = functools.partial(load_samples, model, data, say=say, warn=lambda text: say(f"warning: {text}"))
    size = SampleSize(scores.settings.num_samples, scores.settings.seq_length)
    try:
        return load(size)
    except DataError:
        if data is None or scores.sensitivity or least_samples in (None, size.num_samples):
            raise
    assert least_samples is not None
    tokens = load(size._replace(num_samples=least_samples))
    say(f"warning: the data is too short for {size}, so the scores are from {least_samples} samples.")
    scores.settings = scores.settings._replace(num_samples=least_samples)
    return tokens


def _by_length(requests: ScoreRequests) -> dict[int | None, ScoreRequests]:
    """Return the requests by how many tokens of each sample they are scored on. None is all of them."""
    groups: dict[int | None, dict[str, list[Change]]] = defaultdict(lambda: defaultdict(list))
    for unit, changes in requests.items():
        for change in changes:
            groups[change.length if isinstance(change, CacheChange) else None][unit].append(change)
    return {length: dict(group) for length, group in groups.items()}


def _by_weights(model: Model, requests: ScoreRequests, strategy: str) -> Found:
    found: Found = {}
    for layer_idx in with_progress([*range(len(model.layers)), None], "Scoring"):
        if units := [unit for unit in model.units_in(layer_idx) if unit.name in requests]:
            with model.loaded(layer_idx):
                found |= {u.name: data_free.rank(u, requests[u.name], strategy, len(model.layers)) for u in units}
    return found


def _by_gradients(
    model: Model, offloader: memory.Offloader, tokens: Tensor, requests: ScoreRequests, resume: "_ResumeFile"
) -> Found:
    has_inputs = any(isinstance(change, InputChange) for changes in requests.values() for change in changes)
    size = SampleSize(num_samples=tokens.shape[0], seq_length=tokens.shape[1])
    restores = is_inside(requests)
    sweep = GradientSweep(model, offloader, tokens, with_input_gradients=has_inputs)
    layers_left, sweep.gradient, found = resume.load() or (len(model.layers), None, {})
    sweep.forward(layers_left)
    # A run that was resumed has the head's scores already.
    if model.head.name in requests.keys() - found.keys():
        with offloader.holding(None):
            found[model.head.name] = head_damage(model, sweep.last_hidden_states(), requests[model.head.name])
    with_cache = [layer_idx for layer_idx in range(len(model.layers)) if cache_unit(layer_idx) in requests]
    lowest = min([*with_cache, *(unit.layer_idx or 0 for unit in model.units if unit.name in requests)])
    layers = range(layers_left - 1, lowest - 1, -1)
    total = sum(unit.num_weights for layer_idx in layers for unit in model.units_in(layer_idx))
    with progress_bar("Scoring", unit=" weights", total=total, delay=2) as bar:
        for layer_idx in layers:
            with offloader.holding(layer_idx):
                cached: list[tuple[Tensor, Tensor]] = []
                types = requests.get(cache_unit(layer_idx))
                traces = sweep.backward(layer_idx, cached if types else None)
                if restores:
                    inside.restore_weights(model, layer_idx)
                if types:
                    found[cache_unit(layer_idx)] = sensitivity.predict_cache(model, layer_idx, cached, types, size)
                for unit in model.units_in(layer_idx):
                    if unit.name in requests:
                        found[unit.name] = sensitivity.predict(unit, traces, requests[unit.name], size)
                    bar.update(unit.num_weights)
                del traces, cached
            assert sweep.gradient is not None
            if sweep.can_resume:
                resume.save(layer_idx, sweep.gradient, found)
    if changes := requests.get(model.embedding.name):
        assert sweep.gradient is not None
        with offloader.holding(None):
            found[model.embedding.name] = embedding_damage(model, tokens, sweep.gradient, changes)
    return found


class _ResumeFile:
    """The state of an unfinished run, beside where its scores will be. Failing to save it loses no plan."""

    def __init__(self, path: Path | None, scores: Scores, requests: ScoreRequests, say: Callable[[str], None]) -> None:
        self._path = path.with_name(f"{path.name}.resume") if path else None
        asked = {unit: sorted(map(str, changes)) for unit, changes in requests.items()}
        self._run = json_digest([FORMAT_VERSION, scores.fingerprint, scores.settings, asked])
        self._say = say
        self._saved_at = time.monotonic()

    def load(self) -> tuple[int, Tensor, Found] | None:
        """Return the layers left, the gradient and the scores so far, or None if this run has no sound file."""
        with contextlib.suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
            with safe_open(str(self._path), "pt") as file:
                saved, gradient = file.metadata(), file.get_tensor("gradient").clone()
            state = json.loads(saved["state"])
            if state["run"] == self._run:
                # A crash can leave a file at its full size, with zeros for the part that never reached the disk.
                if saved["checksum"] != _checksum(saved["state"], gradient):
                    self._say(f"warning: {printable(str(self._path))} is damaged, so scoring starts again.")
                    return None
                self._say(f"resuming, with {state['blocks_left']} decoder layers left")
                return state["blocks_left"], gradient, state["damage"]
        return None

    def save(self, layers_left: int, gradient: Tensor, found: Found) -> None:
        """Save the state, unless that was done in the last few seconds."""
        if self._path is None or time.monotonic() - self._saved_at < SECONDS_BETWEEN_SAVES:
            return
        state = json.dumps({"run": self._run, "blocks_left": layers_left, "damage": found})
        gradient = gradient.cpu().contiguous()
        try:
            with output.replacing(self._path) as partial:
                partial.write_bytes(
                    save({"gradient": gradient}, {"state": state, "checksum": _checksum(state, gradient)})
                )
        except MixedqError as failure:
            self._say(f"warning: this run cannot be resumed: {failure}")
            self._path = None
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)


def _checksum(state: str, gradient: Tensor) -> str:
    digest = hashlib.sha256(f"{state} {gradient.dtype} {list(gradient.shape)}".encode())
    digest.update(gradient.detach().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
