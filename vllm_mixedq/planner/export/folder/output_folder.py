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
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from vllm_mixedq.errors import MixedqError, printable
from vllm_mixedq.planner.export.folder import replacement
from vllm_mixedq.planner.export.folder.replacement import CONFIG
from vllm_mixedq.planner.export.folder.resume import Progress
from vllm_mixedq.utils.formatting import cause_of
from vllm_mixedq.utils.messages import Messages
from vllm_mixedq.utils.output import write_failure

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

    def __init__(self, output: Path, expected_bytes: int, *, key: str, force: bool, messages: Messages) -> None:
        """A run that was stopped is resumed if it had the same `key`."""
        self._output, self._expected_bytes, self._key = output, expected_bytes, key
        self._force, self._messages = force, messages
        beside = output.absolute().parent / f".{output.name}{_STAGING}"
        self._staging = output / _STAGING if output.exists() and not beside.exists() else beside
        self._progress: Progress | None = None

    @property
    def progress(self) -> Progress:
        assert self._progress is not None
        return self._progress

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
            cleanup.callback(self._leave_staging)
            self._progress = progress = Progress(self._staging, self._key)
            if progress.was_discarded:
                self._messages.say("starting again: the work of a stopped run is damaged, or was for other inputs")
            needed = self._expected_bytes - progress.total_bytes
            if (free := shutil.disk_usage(self._staging).free) < needed:
                raise OSError(errno.ENOSPC, f"it needs {needed >> 20} MiB, and {free >> 20} are free")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _leave_staging(self) -> None:
        if self._progress is None:  # It was stopped while it checked an earlier run's work.
            with contextlib.suppress(OSError):
                self._staging.rmdir()
        elif self._progress.steps_done and self._progress.model_folder.exists():
            self._messages.say(
                f"the work so far is kept in {printable(str(self._staging))}. "
                "Run the same command to resume, or delete that folder."
            )
        else:
            shutil.rmtree(self._staging, ignore_errors=True)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors, all to one shard."""
        with _write_errors(self._output):
            self.progress.add(tensors)

    def end_step(self, state: Mapping[str, Any]) -> None:
        """Save what was added, so that a later run resumes from here with `state`."""
        with _write_errors(self._output):
            self.progress.end_step(state)

    def write(self, name: str, text: str) -> None:
        with _write_errors(self._output):
            (self.progress.model_folder / name).write_text(text, encoding="utf-8")

    def copy(self, name: str, path: Path) -> None:
        with _write_errors(self._output):
            destination = self.progress.model_folder / name
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)

    def finish(self, config: Mapping[str, object]) -> None:
        """Write the shards, their index and the config, and move everything into place."""
        folder = self.progress.model_folder
        with _write_errors(self._output):
            weight_map = self.progress.make_shards()
            if len(set(weight_map.values())) > 1 or self._has_other_safetensors():
                index = {"metadata": {"total_size": self.progress.total_bytes}, "weight_map": weight_map}
                self.write("model.safetensors.index.json", json.dumps(index, indent=1, sort_keys=True) + "\n")
            self.write(CONFIG, json.dumps(config, indent=2) + "\n")
            mode = (folder / CONFIG).stat().st_mode
            for path in filter(Path.is_file, folder.rglob("*")):
                path.chmod(mode)  # safetensors writes files that only their owner can read
                with path.open("rb") as written:
                    os.fsync(written.fileno())
        self._publish()

    def _has_other_safetensors(self) -> bool:
        """Return whether the output holds files, such as an adapter, that vLLM would load if there were no index."""
        folders = self._output, self.progress.model_folder
        found = ((folder, set(folder.glob("*.safetensors"))) for folder in folders)
        return any(present - replacement.weight_files(folder) for folder, present in found if present)

    def _publish(self) -> None:
        """Move the finished model into place. If that fails, it stays on disk and the error says where."""
        finished = self.progress.model_folder
        try:
            # The next run clears the staging folder.
            finished = finished.rename(self._staging.with_name(f"mixedq-finished-{uuid.uuid4().hex[:8]}"))
            if not self._output.exists():
                finished.rename(self._output)
                return
            if self._force or not replacement.in_the_way(self._output, os.listdir(finished)):
                self._messages.warn(*replacement.replace_model(self._output, finished))
                return
            cause = "a model's files were put there during the run"
        except OSError as failure:
            cause = cause_of(failure)
        raise MixedqError(
            f"cannot move the model into {printable(str(self._output))}: {cause}. "
            f"It is finished, in {printable(str(finished))}. Move that folder to where you want it."
        )
