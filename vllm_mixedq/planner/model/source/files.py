"""A checkpoint's folder, and its tensors one at a time. Only reading one imports torch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from vllm_mixedq.checkpoints.checkpoint import Checkpoint
from vllm_mixedq.checkpoints.headers import TensorInfo
from vllm_mixedq.checkpoints.model_files import headers_from_hub, open_checkpoint
from vllm_mixedq.errors import CheckpointError, printable, quoted
from vllm_mixedq.utils.formatting import cause_of

if TYPE_CHECKING:
    from torch import Tensor

# Opening a file parses its whole header, and an open one keeps the pages that were read.
_MAX_MAPPED_BYTES = 16 << 20
_DOWNLOADED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_NOT_DOWNLOADED = ["*/*", "consolidated*"]


class ModelFiles:
    """A model's files, with the settings that every reader of them needs.

    `source` is a folder, or a hub id whose `revision` is downloaded if it is not cached. With `headers_only` it is not,
    and `has_weights` is then false.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        headers_only: bool = False,
    ) -> None:
        self.source = os.path.expanduser(source)
        self.trust_remote_code = trust_remote_code
        self.checkpoint: Checkpoint = open_checkpoint(self.source, fetch_headers=False, revision=revision)
        self.folder = Path(self.source)
        self.commit: str | None = None
        """The commit that a hub model's revision resolved to. A folder has none."""
        self.has_weights = self.folder.is_dir() or bool(self.checkpoint.tensors) or not headers_only
        if not self.has_weights:
            self.folder, self.checkpoint = headers_from_hub(self.source, revision)
            if trust_remote_code:
                _download(self.source, revision, ["*.py"])
        elif not self.folder.is_dir():
            self.folder = _hub_folder(self.source, revision, is_cached=bool(self.checkpoint.tensors))
            self.commit = self.folder.name
            self.checkpoint = open_checkpoint(str(self.folder), fetch_headers=False)
        self.tensors: dict[str, TensorInfo] = {
            f"{module}.{leaf}" if module else leaf: info
            for module, leaves in self.checkpoint.tensors.modules.items()
            for leaf, info in leaves.items()
        }
        self._kept: dict[str, Tensor] | None = None
        self._open: dict[str, Any] = {}
        self._mapped_bytes = 0
        shards = sorted({info.file for info in self.tensors.values()}) if self.has_weights else []
        self._versions = {name: self._version_of(name) for name in shards}
        if not self.tensors:
            raise CheckpointError(
                f"{quoted(self.source)} has no safetensors files. Download its weights, or save them in that format."
            )

    def read(self, name: str, index: Any = None) -> Tensor:
        """Return a copy of a tensor or of `tensor[index]`. Little stays mapped, so dropping it frees its memory."""
        if self._kept is None:
            return self._from_disk(name, index)
        if name not in self._kept:
            self._kept[name] = self._from_disk(name, None)
        return (self._kept[name] if index is None else self._kept[name][index]).clone()

    def _from_disk(self, name: str, index: Any) -> Tensor:
        file_name = self.tensors[name].file
        # Reading a mapped file that has been truncated would kill the process.
        if self._version_of(file_name) != self._versions[file_name]:
            raise self._changed(file_name, "it was truncated or written to")
        try:
            if file_name not in self._open:
                self._open[file_name] = safe_open(self.folder / file_name, "pt")
            file = self._open[file_name]
        except (OSError, SafetensorError) as failure:
            raise self._changed(file_name, cause_of(failure)) from None
        tensor = (file.get_tensor(name) if index is None else file.get_slice(name)[index]).clone()
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open, self._mapped_bytes = {}, 0
        return tensor

    def _version_of(self, file_name: str) -> tuple[int, int]:
        """Return a shard's size and the time of its last write."""
        try:
            status = (self.folder / file_name).stat()
        except OSError as failure:
            raise self._changed(file_name, cause_of(failure)) from None
        return status.st_size, status.st_mtime_ns

    def _changed(self, file_name: str, cause: str) -> CheckpointError:
        path = printable(str(self.folder / file_name))
        return CheckpointError(f"{path} changed during this run: {cause}. Restore the file, and run again.")

    @contextlib.contextmanager
    def kept_in_memory(self) -> Iterator[None]:
        """Cache the tensors that are read, until the block ends."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def read_module(self, module: str) -> dict[str, Tensor]:
        """Return a module's tensors by their names within it."""
        return {leaf: self.read(f"{module}.{leaf}") for leaf in self.checkpoint.tensors.modules[module]}

    @property
    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in self._versions]

    @property
    def total_bytes(self) -> int:
        return sum(info.nbytes for info in self.tensors.values())


def _hub_folder(model: str, revision: str | None, *, is_cached: bool) -> Path:
    """Return a hub model's snapshot folder, downloading it unless its weights are cached."""
    from huggingface_hub import try_to_load_from_cache

    if is_cached:
        return Path(str(try_to_load_from_cache(model, "config.json", revision=revision))).parent
    return _download(model, revision, _DOWNLOADED)


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=_NOT_DOWNLOADED)
        )
    except Exception as failure:  # network errors are those of whichever HTTP client the hub library uses
        cause = cause_of(failure)
        raise CheckpointError(f"the files of {quoted(model)} could not be downloaded ({cause}). Try again.") from None
