"""The tensors that a run has written so far, kept so that a run that is stopped goes on from its last whole step."""

import contextlib
import hashlib
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vllm_mixedq.utils.output import atomic_write

SHARD_BYTES = 2 << 30
# Smaller parts are joined into one shard. That holds them in memory, so large ones stay as they are.
JOINED_BYTES = 256 << 20
_RECORD = "progress.pt"


class _Part(NamedTuple):
    """A safetensors file of some of a step's tensors."""

    file: str
    names: list[str]
    size: int
    digest: str


class Progress:
    """A run's work in `folder`. `key` stands for everything that the result depends on.

    The finished shards go to `folder / "model"`. Failures to write raise OSError or SafetensorError.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key
        self.model_folder = folder / "model"
        self.scratch_folder = folder / "scratch"
        """For files that later steps read. A run that goes on finds them, and must check them itself."""
        self.steps_done = 0
        self.state: dict[str, Any] = {}
        """What the last step saved for the next."""
        self._parts: list[_Part] = []
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self.was_discarded = (folder / _RECORD).exists() and not self._resume()
        """Whether an earlier run's work was there, and was damaged or for other inputs."""
        self._remove_unrecorded()

    @property
    def total_bytes(self) -> int:
        return sum(part.size for part in self._parts)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors, all to one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending_bytes + size > SHARD_BYTES:
            self._write_part()
        # Copies, since safetensors refuses tensors that share memory.
        self._pending |= {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size

    def end_step(self, state: Mapping[str, Any]) -> None:
        """Record one more step as done. `state` holds tensors and plain values."""
        self._write_part()
        parts = [tuple(part) for part in self._parts]
        record = {"key": self._key, "steps_done": self.steps_done + 1, "parts": parts, "state": dict(state)}
        with atomic_write(self._folder / _RECORD) as partial, partial.open("wb") as file:
            try:
                torch.save(record, file)
            except RuntimeError as failure:  # torch reports a full disk as its own error, with the real one as context
                raise failure.__context__ or failure from None
        self.steps_done += 1
        self.state = {}

    def make_shards(self) -> dict[str, str]:
        """Turn the parts into shards, and return each tensor's file. This too can be stopped and run again."""
        shards = self._shards()
        for shard, parts in shards.items():
            paths = [self._folder / part.file for part in parts]
            if not shard.exists() and len(paths) == 1:
                paths[0].rename(shard)
            elif not shard.exists():
                _save({name: tensor for path in paths for name, tensor in load_file(path).items()}, shard)
            for path in paths:
                path.unlink(missing_ok=True)
        return {name: shard.name for shard, parts in shards.items() for part in parts for name in part.names}

    def _shards(self) -> dict[Path, list[_Part]]:
        groups: list[list[_Part]] = []
        for part in self._parts:
            if not groups or sum(other.size for other in groups[-1]) + part.size > min(SHARD_BYTES, JOINED_BYTES):
                groups.append([])
            groups[-1].append(part)
        names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
        names = ["model.safetensors"] if len(groups) == 1 else names
        return {self.model_folder / name: group for name, group in zip(names, groups, strict=True)}

    def _write_part(self) -> None:
        if self._pending:
            path = self._folder / f"{len(self._parts) + 1}.partial"
            _save(self._pending, path)
            self._parts.append(_Part(path.name, list(self._pending), self._pending_bytes, file_digest(path)))
            self._pending, self._pending_bytes = {}, 0

    def _resume(self) -> bool:
        """Take up the recorded work, if it is this run's and all of it is whole."""
        with contextlib.suppress(OSError, RuntimeError, EOFError, KeyError, TypeError, pickle.UnpicklingError):
            record = torch.load(self._folder / _RECORD, map_location="cpu", weights_only=True)
            if record["key"] == self._key:
                self._parts = [_Part(*part) for part in record["parts"]]
                left = (part for shard, parts in self._shards().items() if not shard.exists() for part in parts)
                if all(file_digest(self._folder / part.file) == part.digest for part in left):
                    self.steps_done, self.state = record["steps_done"], record["state"]
                    return True
        self._parts = []
        return False

    def _remove_unrecorded(self) -> None:
        kept = {self.model_folder, *self._shards(), *(self._folder / part.file for part in self._parts)}
        kept |= {self._folder / _RECORD, self.scratch_folder} if self.steps_done else set()
        self.model_folder.mkdir(exist_ok=True)
        for path in {*self._folder.iterdir(), *self.model_folder.iterdir()} - kept:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.scratch_folder.mkdir(exist_ok=True)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    with atomic_write(path) as partial:
        save_file(tensors, partial, {"format": "pt"})


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
