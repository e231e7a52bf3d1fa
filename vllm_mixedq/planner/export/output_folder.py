"""Write a checkpoint's folder so that a kill or a full disk leaves nothing that looks complete."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.export import replacement
from vllm_mixedq.planner.export.replacement import CONFIG
from vllm_mixedq.utils.formatting import cause_of
from vllm_mixedq.utils.output import write_failure

SHARD_BYTES = 2 << 30
COMPANIONS = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "*_tokens*.json"),
    *("chat_template*", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)
"""What a model needs beside its config and weights, and its licence."""

_STAGING = ".mixedq-partial"


def check_output(output: Path, source: Path, force: bool) -> None:
    """Raise if the folder `output` may not be written. Call it before the work, so that none is lost."""
    name = printable(str(output))
    with _write_errors(output):
        if os.path.lexists(output) and not output.is_dir():
            raise MixedqError(f"{name} is a file, and the output is a folder. Give another path.")
        if not output.exists():
            return
        if output.samefile(source):
            raise MixedqError(f"{name} is the model that is being read. Give another folder as the output.")
        for path in source.iterdir():
            if any(link.parent.samefile(output) for link in _links_from(path)):
                raise MixedqError(
                    f"{printable(str(path))}, in the model that is being read, links into {name}. "
                    "Give another folder as the output."
                )
        if not force and any(entry.name != _STAGING for entry in output.iterdir()):
            raise MixedqError(f"{name} already exists. Give another folder, or pass --force to replace its model.")


def _links_from(path: Path) -> Iterator[Path]:
    """Yield each path that a link to a file leads through. In the hub's cache, a model's files are links themselves."""
    while path.is_symlink() and path.is_file():
        path = path.parent / path.readlink()
        yield path


@contextlib.contextmanager
def _write_errors(output: Path) -> Iterator[None]:
    """Turn a failure to write into a MixedqError that gives the fix."""
    try:
        yield
    except (OSError, SafetensorError) as failure:
        raise write_failure(output, failure) from None


class OutputFolder:
    """A checkpoint being written. Its files gather in a hidden folder, until `finish` moves them."""

    def __init__(self, output: Path, expected_bytes: int, *, force: bool = False) -> None:
        self._output = output
        self._force = force
        self._expected_bytes = expected_bytes
        self._staging = output / _STAGING if output.exists() else output.with_name(f".{output.name}{_STAGING}")
        self._is_finished = False
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []
        self.total_bytes = 0
        self.warnings: list[str] = []

    def __enter__(self) -> "OutputFolder":
        with _write_errors(self._output), contextlib.ExitStack() as cleanup:
            self._staging.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._staging, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MixedqError(f"another run is writing {printable(str(self._output))}. Wait for it.") from None
            except OSError:
                pass  # Some network file systems have no locks.
            cleanup.callback(self._discard_unfinished)
            for left_by_a_killed_run in self._staging.iterdir():
                left_by_a_killed_run.unlink()
            if (free := shutil.disk_usage(self._staging).free) < self._expected_bytes:
                raise OSError(errno.ENOSPC, f"it needs {self._expected_bytes >> 20} MiB, and {free >> 20} are free")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _discard_unfinished(self) -> None:
        if not self._is_finished:
            shutil.rmtree(self._staging, ignore_errors=True)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors, all to one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._write_shard()
        # Copies, since safetensors refuses tensors that share memory.
        self._pending |= {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
        self.total_bytes += size

    def write(self, name: str, text: str) -> None:
        with _write_errors(self._output):
            (self._staging / name).write_text(text, encoding="utf-8")

    def copy(self, path: Path) -> None:
        with _write_errors(self._output):
            shutil.copyfile(path, self._staging / path.name)

    def finish(self, config: Mapping[str, object]) -> None:
        """Write the last shard, the index and the config, and move everything into place."""
        self._write_shard()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        with _write_errors(self._output):
            for number, names in enumerate(self._shards, 1):
                file = "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
                (self._staging / f"{number}.partial").rename(self._staging / file)
                weight_map |= dict.fromkeys(names, file)
            if count > 1 or self._has_other_safetensors():
                index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
                self.write("model.safetensors.index.json", json.dumps(index, indent=1, sort_keys=True) + "\n")
            self.write(CONFIG, json.dumps(config, indent=2) + "\n")
            mode = (self._staging / CONFIG).stat().st_mode
            for path in self._staging.iterdir():
                path.chmod(mode)  # safetensors writes files that only their owner can read
                with path.open("rb") as written:
                    os.fsync(written.fileno())
        self._is_finished = True
        self._publish()

    def _has_other_safetensors(self) -> bool:
        """Return whether the output holds files, such as an adapter, that vLLM would load if there were no index."""
        present = set(self._output.glob("*.safetensors"))
        return bool(present and present - replacement.weight_files(self._output))

    def _write_shard(self) -> None:
        self._shards.append(list(self._pending))
        with _write_errors(self._output):
            save_file(self._pending, self._staging / f"{len(self._shards)}.partial", {"format": "pt"})
        self._pending, self._pending_bytes = {}, 0

    def _publish(self) -> None:
        """Move the finished model into place. If that fails, it stays on disk and the error says where."""
        finished = self._staging
        try:
            # The next run clears the staging folder.
            finished = finished.rename(finished.with_name(f"mixedq-finished-{uuid.uuid4().hex[:8]}"))
            if not self._output.exists():
                finished.rename(self._output)
                return
            if self._force or not replacement.in_the_way(self._output, os.listdir(finished)):
                self.warnings += replacement.replace_model(self._output, finished)
                return
            cause = "a model's files were put there during the run"
        except OSError as failure:
            cause = cause_of(failure)
        raise MixedqError(
            f"cannot move the model into {printable(str(self._output))}: {cause}. "
            f"It is finished, in {printable(str(finished))}. Move that folder to where you want it."
        )
