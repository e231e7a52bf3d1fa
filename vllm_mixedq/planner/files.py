"""A checkpoint's folder, and its tensors one at a time. Only reading one imports torch."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from vllm_mixedq.errors import CheckpointError, printable, quoted
from vllm_mixedq.recipes.checkpoint import Checkpoint
from vllm_mixedq.recipes.headers import TensorInfo
from vllm_mixedq.recipes.model_files import open_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLES_OF_A_TENSOR, _SAMPLE_BYTES = 2, 4096
# Opening a file parses its whole header, and an open one keeps the pages that were read.
_MOST_MAPPED_BYTES = 16 << 20
_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_UNWANTED = ["*/*", "consolidated*"]


class Files:
    """`source` is a folder or a hub id, which is downloaded if it is not cached."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.path.expanduser(source)
        self.checkpoint: Checkpoint = open_checkpoint(self.source, fetch_headers=False)
        self.folder = Path(self.source)
        if not self.folder.is_dir():
            self.folder = _hub_folder(self.source, is_cached=bool(self.checkpoint.tensors))
            self.checkpoint = open_checkpoint(str(self.folder), fetch_headers=False)
        self.tensors: dict[str, TensorInfo] = {
            f"{module}.{leaf}" if module else leaf: info
            for module, leaves in self.checkpoint.tensors.modules.items()
            for leaf, info in leaves.items()
        }
        self._kept: dict[str, Tensor] | None = None
        self._open: dict[str, Any] = {}
        self._mapped_bytes = 0
        if not self.tensors:
            raise CheckpointError(
                f"{quoted(self.source)} has no safetensors files. Download its weights, or save them in that format."
            )

    def read(self, name: str, index: Any = None) -> Tensor:
        """Return a copy of a tensor or of `tensor[index]`. Little stays mapped, so memory is what is held."""
        if self._kept is None:
            return self._from_disk(name, index)
        if name not in self._kept:
            self._kept[name] = self._from_disk(name, None)
        return (self._kept[name] if index is None else self._kept[name][index]).clone()

    def _from_disk(self, name: str, index: Any) -> Tensor:
        file_name = self.tensors[name].file
        if file_name not in self._open:
            self._open[file_name] = safe_open(self.folder / file_name, "pt")
        file = self._open[file_name]
        tensor = (file.get_tensor(name) if index is None else file.get_slice(name)[index]).clone()
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open, self._mapped_bytes = {}, 0
        return tensor

    @contextlib.contextmanager
    def kept_in_memory(self) -> Iterator[None]:
        """Meanwhile, each tensor is read from disk only once."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def read_module(self, module: str) -> dict[str, Tensor]:
        """Return a module's tensors by their names within it."""
        return {leaf: self.read(f"{module}.{leaf}") for leaf in self.checkpoint.tensors.modules[module]}

    def fingerprint(self) -> str:
        """Hash the config and samples of every tensor, so that a copy is the same model and a fine-tune is not."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in sorted({self.folder / info.file for info in self.tensors.values()}):
            with path.open("rb", buffering=0) as file:
                header = file.read(int.from_bytes(file.read(8), "little"))
                digest.update(header)
                spans = [entry["data_offsets"] for name, entry in json.loads(header).items() if name != "__metadata__"]
                for first, last in spans:
                    for start in range(first, last, max(_SAMPLE_BYTES, (last - first) // _SAMPLES_OF_A_TENSOR)):
                        digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, 8 + len(header) + start))
        return digest.hexdigest()[:24]

    @property
    def total_bytes(self) -> int:
        return sum((self.folder / file).stat().st_size for file in {info.file for info in self.tensors.values()})


def _hub_folder(model: str, is_cached: bool) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    if is_cached:
        return Path(str(try_to_load_from_cache(model, "config.json"))).parent
    try:
        return Path(snapshot_download(model, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except (errors.HfHubHTTPError, OSError) as failure:
        cause = printable(str(failure).strip().partition("\n")[0])
        raise CheckpointError(f"the weights of {quoted(model)} could not be downloaded ({cause}). Try again.") from None
