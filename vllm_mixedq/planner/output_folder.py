"""Write a checkpoint's folder so that a kill or a full disk leaves nothing that looks complete."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_mixedq.errors import MixedqError, printable

SHARD_BYTES = 2 << 30
CONFIG = "config.json"
COMPANIONS = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "*_tokens*.json"),
    *("chat_template*", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)
"""What a model needs beside its config and weights, and its licence."""

_STAGING = ".mixedq-partial"
# With --force these go, since a loader would mix them with the new files. Anything else in the folder stays.
_REPLACED = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*", "*quant*_config.json"),
    *(pattern for pattern in COMPANIONS if pattern not in ("*.py", "*.model", "LICENSE*", "NOTICE*")),
)


def check_output(output: Path, source: Path, force: bool) -> None:
    name = printable(str(output))
    with _as_mistake(output):
        if os.path.lexists(output) and not output.is_dir():
            raise MixedqError(f"{name} is a file, and the output is a folder. Give another path.")
        if not output.exists():
            return
        if output.samefile(source):
            raise MixedqError(f"{name} is the model that is being read. Give another folder as the output.")
        if not force and any(entry.name != _STAGING for entry in output.iterdir()):
            raise MixedqError(f"{name} already exists. Give another folder, or pass --force to replace its model.")


@contextlib.contextmanager
def _as_mistake(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as failure:
        cause = printable(getattr(failure, "strerror", None) or str(failure))
        raise MixedqError(
            f"cannot write {printable(str(output))}: {cause}. Free some space, or give another folder."
        ) from None


class OutputFolder:
    """Files are gathered in a hidden folder that has no config, and are moved into place by `finish`."""

    def __init__(self, output: Path, expected_bytes: int) -> None:
        self._output = output
        self._expected_bytes = expected_bytes
        self._is_new = not output.exists()
        self._staging = output.with_name(f".{output.name}{_STAGING}") if self._is_new else output / _STAGING
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []
        self.total_bytes = 0

    def __enter__(self) -> "OutputFolder":
        with _as_mistake(self._output), contextlib.ExitStack() as cleanup:
            self._staging.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._staging, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MixedqError(f"another run is writing {printable(str(self._output))}. Wait for it.") from None
            except OSError:
                pass  # Some network file systems have no locks.
            cleanup.callback(shutil.rmtree, self._staging, ignore_errors=True)
            for left_by_a_killed_run in self._staging.iterdir():
                left_by_a_killed_run.unlink()
            if (free := shutil.disk_usage(self._staging).free) < self._expected_bytes:
                raise OSError(errno.ENOSPC, f"it needs {self._expected_bytes >> 20} MiB, and {free >> 20} are free")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Tensors that are added together share a file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._write_shard()
        # Copies, since safetensors refuses tensors that share memory.
        self._pending |= {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
        self.total_bytes += size

    def write(self, name: str, text: str) -> None:
        with _as_mistake(self._output):
            (self._staging / name).write_text(text, encoding="utf-8")

    def copy(self, path: Path) -> None:
        with _as_mistake(self._output):
            shutil.copyfile(path, self._staging / path.name)

    def finish(self, config: Mapping[str, object]) -> None:
        self._write_shard()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        with _as_mistake(self._output):
            for number, names in enumerate(self._shards, 1):
                file = "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
                (self._staging / f"{number}.partial").rename(self._staging / file)
                weight_map |= dict.fromkeys(names, file)
            if count > 1:
                index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
                self.write("model.safetensors.index.json", json.dumps(index, indent=1, sort_keys=True) + "\n")
            self.write("config.partial", json.dumps(config, indent=2) + "\n")
            mode = (self._staging / "config.partial").stat().st_mode
            for path in self._staging.iterdir():
                path.chmod(mode)  # safetensors writes files that only their owner can read
                with path.open("rb") as written:
                    os.fsync(written.fileno())
            self._publish()

    def _write_shard(self) -> None:
        self._shards.append(list(self._pending))
        with _as_mistake(self._output):
            save_file(self._pending, self._staging / f"{len(self._shards)}.partial", {"format": "pt"})
        self._pending, self._pending_bytes = {}, 0

    def _publish(self) -> None:
        """The config is the first file to go and the last to come."""
        if self._is_new:
            self._staging.rename(self._output)
        else:
            for pattern in (CONFIG, *_REPLACED):
                for old in self._output.glob(pattern):
                    if not old.is_dir():
                        old.unlink()
            for new in list(self._staging.iterdir()):
                new.replace(self._output / new.name)
        (self._output / "config.partial").replace(self._output / CONFIG)
