"""Score a model's units a decoder layer at a time. A run that is stopped resumes at the layer that it was on."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.planner import data_free, memory, output, sensitivity
from vllm_mixedq.planner.evaluation import windows_for
from vllm_mixedq.planner.gradients import Sweep
from vllm_mixedq.planner.model import Model, default_device
from vllm_mixedq.planner.progress import with_progress
from vllm_mixedq.planner.scores import FORMAT_VERSION, KL, InputChange, Requests, Scores, digest

SECONDS_BETWEEN_SAVES = 15.0

Damage = dict[str, dict[str, float]]


def open_model(source: str, trust_remote_code: bool) -> Model:
    """Gradients need no more than bfloat16, but only accelerators are sure to be quick at it."""
    device = default_device()
    is_quick = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return Model(source, torch.bfloat16 if is_quick else torch.float32, device, trust_remote_code)


def score(
    model: Model,
    scores: Scores,
    requests: Requests,
    data: Path | None,
    mode: str,
    path: Path | None,
    say: Callable[[str], None],
) -> None:
    """Add to `scores`, and save them in `path`."""
    progress = _Progress(path, scores, requests, say)
    if scores.method.strategy == KL:
        tokens = windows_for(model, data, scores.method.windows, scores.method.length)
        needs, free = memory.needs_of(model, tokens.numel()), memory.free_memory(model.device)
        layout = memory.choose_layout(mode, needs, free, model.device.type)
        say(f"memory: {layout.mode} ({layout.why})")
        try:
            with memory.Keeper(model, layout, path.parent if path else None) as keeper:
                damage = _by_gradients(model, keeper, tokens, requests, progress)
        except torch.OutOfMemoryError:
            fix = "Use fewer --windows" + " or --memory offload" * (layout.mode != "offload")
            raise MixedqError(f"the device ran out of memory in the mode {layout.mode}. {fix}.") from None
    else:
        damage = _by_weights(model, requests, scores.method.strategy)
    for unit, values in damage.items():
        scores.damage.setdefault(unit, {}).update(values)
    progress.finish(scores)


def _by_weights(model: Model, requests: Requests, strategy: str) -> Damage:
    damage: Damage = {}
    for block in with_progress(range(len(model.layers)), "Scoring"):
        if units := [unit for unit in model.units_in(block) if unit.name in requests]:
            with model.loaded(block):
                damage |= {u.name: data_free.rank(u, requests[u.name], strategy, len(model.layers)) for u in units}
    return damage


def _by_gradients(
    model: Model, keeper: memory.Keeper, tokens: Tensor, requests: Requests, progress: "_Progress"
) -> Damage:
    has_inputs = any(isinstance(change, InputChange) for changes in requests.values() for change in changes)
    sweep = Sweep(model, keeper, tokens, has_inputs)
    blocks_left, sweep.gradient, damage = progress.load() or (len(model.layers), None, {})
    sweep.forward(blocks_left)
    lowest = min(unit.block or 0 for unit in model.units if unit.name in requests)
    for block in with_progress(range(blocks_left - 1, lowest - 1, -1), "Scoring"):
        with keeper.holding(block):
            traces = sweep.backward(block)
            for unit in model.units_in(block):
                if unit.name in requests:
                    shape = tokens.shape[0], tokens.shape[1]
                    damage[unit.name] = sensitivity.predict(unit, traces, requests[unit.name], shape)
            del traces
        assert sweep.gradient is not None
        progress.save(block, sweep.gradient, damage)
    return damage


class _Progress:
    """The state of an unfinished run, beside where its scores will be. Failing to save it loses no plan."""

    def __init__(self, path: Path | None, scores: Scores, requests: Requests, say: Callable[[str], None]) -> None:
        self._scores_path = path
        self._path = path.with_name(f"{path.name}.resume") if path else None
        asked = {unit: sorted(map(str, changes)) for unit, changes in requests.items()}
        self._run = digest([FORMAT_VERSION, scores.fingerprint, scores.method, asked])
        self._say = say
        self._saved_at = time.monotonic()

    def load(self) -> tuple[int, Tensor, Damage] | None:
        """What another run left, or what is damaged, is as good as absent."""
        with contextlib.suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
            with safe_open(str(self._path), "pt") as file:
                state = json.loads(file.metadata()["state"])
                gradient = file.get_tensor("gradient").clone()
            if state["run"] == self._run:
                self._say(f"resuming, with {state['blocks_left']} decoder layers left")
                return state["blocks_left"], gradient, state["damage"]
        return None

    def save(self, blocks_left: int, gradient: Tensor, damage: Damage) -> None:
        if self._path is None or time.monotonic() - self._saved_at < SECONDS_BETWEEN_SAVES:
            return
        state = json.dumps({"run": self._run, "blocks_left": blocks_left, "damage": damage})
        try:
            with output.replacing(self._path) as partial:
                partial.write_bytes(save({"gradient": gradient.cpu().contiguous()}, {"state": state}))
        except MixedqError as failure:
            self._say(f"warning: this run cannot be resumed: {failure}")
            self._path = None
        self._saved_at = time.monotonic()

    def finish(self, scores: Scores) -> None:
        try:
            if self._scores_path is not None:
                scores.save(self._scores_path)
        except MixedqError as failure:
            self._say(f"warning: the scores are not saved: {failure}")
        else:
            if self._path is not None:
                self._path.unlink(missing_ok=True)
