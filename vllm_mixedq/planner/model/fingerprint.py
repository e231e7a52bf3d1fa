"""The fingerprints that key a model's cached scores and text.

Both hash evenly spaced samples of the files, so a copy of a model shares its caches and a fine-tune in its place does
not. They differ in what they cover: text also depends on the tokenizer. Changing either orphans every user's cache.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from vllm_mixedq.planner.model.files import ModelFiles

_SAMPLE_BYTES = 4096
_SAMPLES_PER_TENSOR = 2
_SAMPLES_PER_FILE = 64
_TEXT_DEPENDS_ON = ("*.safetensors", "*.bin", "config.json", "tokenizer*", "chat_template*")


def weights_fingerprint(files: ModelFiles) -> str:
    """Return a hash of the config, the safetensors headers and samples of every tensor."""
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


def text_fingerprint(files: ModelFiles, version: int) -> str:
    """Return a hash of a hub model's commit, or of samples of a folder's weights, config and tokenizer."""
    if files.commit is not None:
        return hashlib.sha256(f"{version} {files.source} {files.commit}".encode()).hexdigest()[:24]
    digest = hashlib.sha256(str(version).encode())
    for pattern in _TEXT_DEPENDS_ON:
        for path in sorted(filter(Path.is_file, files.folder.glob(pattern))):
            with path.open("rb", buffering=0) as file:
                digest.update(b"".join(_samples(file, 0, path.stat().st_size, _SAMPLES_PER_FILE)))
    return digest.hexdigest()[:24]


def _samples(file: BinaryIO, start: int, stop: int, count: int) -> Iterator[bytes]:
    for offset in range(start, stop, max(_SAMPLE_BYTES, (stop - start) // count)):
        yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)
