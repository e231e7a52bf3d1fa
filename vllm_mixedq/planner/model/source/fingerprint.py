"""The fingerprints that key what is cached of a model: its scores, its own text, and an unfinished export.

Changing one orphans every user's cache.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from vllm_mixedq.planner.model.source import side_files
from vllm_mixedq.planner.model.source.file_hashes import file_hashes, is_unedited_blob
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.utils.cache import cache_folder, json_digest
from vllm_mixedq.utils.output import atomic_write

_SETTINGS = (
    *("config.json", side_files.GENERATION_CONFIG),
    *(*side_files.QUANTIZATION, *side_files.TOKENIZER, *side_files.CHAT_TEMPLATES),
)
_SAMPLE_BYTES = 4096
_SAMPLES_PER_TENSOR = 2
_SAMPLES_PER_FILE = 64
_SAMPLED_FOR_TEXT = ("*.safetensors", "*.bin", "config.json", "tokenizer*", "chat_template*")


def content_fingerprint(files: ModelFiles) -> str:
    """Return a hash of every byte of the weights, the configs, the tokenizer, the chat templates and trusted code."""
    if files.commit is None:
        return copy_fingerprint(files)
    # The commit stands for the side files, so that fetching one more of them changes nothing.
    edited = [path for path in _settings_files(files) if not is_unedited_blob(path)]
    return json_digest([files.commit, _hashes(files, edited)])


def copy_fingerprint(files: ModelFiles) -> str:
    """Return the `content_fingerprint` that a copy of the model has in a folder of its own."""
    return json_digest(_hashes(files, _settings_files(files)))


def text_fingerprint(files: ModelFiles, version: int) -> str:
    """Return the name of the folder that caches the model's own text."""
    sampled = _sampled_text_fingerprint(files, version)
    if os.path.isdir(cache_folder("text") / sampled) and claim(sampled, files):
        return sampled
    return json_digest([version, content_fingerprint(files)])


def claim(key: str, files: ModelFiles) -> bool:
    """Return whether what was stored under a sampled fingerprint, and is known by `key`, belongs to this model.

    Release 0.1.0 hashed only samples of the files, which miss most edits. What it stored is therefore taken to belong
    to the first model that asks for it, and from then on to no other.
    """
    path, mine = cache_folder("claims") / json_digest(key), {content_fingerprint(files), copy_fingerprint(files)}
    with contextlib.suppress(OSError):
        return not mine.isdisjoint(path.read_text("ascii", "replace").split())
    # A cache that cannot be written still serves what it holds.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            partial.write_text(" ".join(mine), "ascii")
    return True


def sampled_weights_fingerprint(files: ModelFiles) -> str:
    """Return what release 0.1.0 keyed scores on: the config, the safetensors headers and samples of every tensor."""
    digest = hashlib.sha256((files.folder / "config.json").read_bytes())
    for path in files.weight_files:
        with path.open("rb", buffering=0) as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            digest.update(header)
            data_start = 8 + len(header)
            for name, entry in json.loads(header).items():
                if name != "__metadata__":
                    first, last = entry["data_offsets"]
                    digest.update(b"".join(_samples(file, data_start + first, data_start + last, _SAMPLES_PER_TENSOR)))
    return digest.hexdigest()[:24]


def _settings_files(files: ModelFiles) -> set[Path]:
    code = {files.folder / name for name in side_files.remote_code(files.folder)} if files.trust_remote_code else ()
    return side_files.matching(files.folder, _SETTINGS) | set(filter(os.path.isfile, code))


def _hashes(files: ModelFiles, others: Iterable[Path]) -> dict[str, str]:
    hashes = file_hashes([*files.weight_files, *others])
    return {path.relative_to(files.folder).as_posix(): digest for path, digest in hashes.items()}


def _sampled_text_fingerprint(files: ModelFiles, version: int) -> str:
    """Return what release 0.1.0 keyed text on: a hub model's commit, or samples of a folder's files."""
    if files.commit is not None:
        return hashlib.sha256(f"{version} {files.source} {files.commit}".encode()).hexdigest()[:24]
    digest = hashlib.sha256(str(version).encode())
    for pattern in _SAMPLED_FOR_TEXT:
        for path in sorted(filter(Path.is_file, files.folder.glob(pattern))):
            with path.open("rb", buffering=0) as file:
                digest.update(b"".join(_samples(file, 0, path.stat().st_size, _SAMPLES_PER_FILE)))
    return digest.hexdigest()[:24]


def _samples(file: BinaryIO, start: int, stop: int, count: int) -> Iterator[bytes]:
    for offset in range(start, stop, max(_SAMPLE_BYTES, (stop - start) // count)):
        yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)
