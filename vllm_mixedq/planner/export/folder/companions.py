"""The files that go with an export, beside its config and weights: all that it needs to serve, and its licence.

They are chosen by name, since a model's folder may also hold training state or private files, and exports get
published.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vllm_mixedq.checkpoints.headers import read_headers
from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.errors import CheckpointError, printable, quoted
from vllm_mixedq.planner.export.folder.model_card import README
from vllm_mixedq.planner.model.source import side_files
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.utils.formatting import cause_of

LICENCES = ("*licen[cs]e*", "licen[cs]es/*", "notice*", "*_notice*", "copying*", "*use[-_]policy*", "*usage[-_]policy*")
_WANTED = (
    *(*side_files.TOKENIZER, *side_files.CHAT_TEMPLATES, *side_files.SENTENCE_TRANSFORMERS, *LICENCES),
    *("tokenizer*", "vocab.*", "*_tokens*.json", "chat_template*", "*_config.json", "*.py"),
)
# The export's config replaces these, or they would make a loader take other weights.
_NEVER = (
    *("config.json", "params.json", "adapter_*", "*quant*config.json", "*.index.json", "*~", "mixedq*", "readme*"),
    *("model.*", "model-*", "consolidated*", "pytorch_model*", "tf_model*", "flax_model*", "*.gguf", "*.onnx*"),
    *("optimizer*", "scheduler.*", "scaler.*", "rng_state*", "training_*", "trainer_*"),
)
_TENSORS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.npz", "*.npy")
# vLLM loads Kimi-Audio's encoder from here.
_OTHER_FOLDERS = ("whisper-large-v3",)
_GIT_LFS_START = b"version https://git-lfs"


@dataclass(frozen=True)
class Companions:
    """The result of `companion_files`."""

    paths: dict[str, Path]
    """Each file's path in the export, with forward slashes, and where it is now."""
    warnings: list[str]

    @property
    def licence_files(self) -> list[str]:
        return [name for name in self.paths if _matches(name, LICENCES)]


def companion_files(files: ModelFiles) -> Companions:
    """Return the files to copy, and raise if one is damaged. A hub model's are fetched, with its model card."""
    source = _Source(files)
    source.fetch([README])
    chosen: set[str] = set()
    # A file can name others, so this goes on until a round adds none.
    while new := _choose(source) - chosen:
        source.fetch(new)
        chosen |= new
    paths = {name: files.folder / name for name in sorted(chosen - source.unfetched)}
    for path in paths.values():
        _require_whole(path)
    return Companions(paths, [*source.warnings(), *_gaps(source, paths)])


class _Source:
    """The names of a model's files, of which a hub model's need not be in the cache yet."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.folder = files.folder
        self.unfetched: set[str] = set()
        self._failure: Exception | None = None
        names = _local_names(self.folder)
        if files.commit is not None:
            from huggingface_hub import HfApi

            try:
                names |= set(HfApi().list_repo_files(files.source, revision=files.commit))
            except Exception as failure:  # network errors are those of whichever HTTP client the hub library uses
                self._failure = failure
        self.names = {name for name in names if "/." not in f"/{name}" and "__pycache__" not in name}

    def fetch(self, names: Iterable[str]) -> None:
        if self.files.commit is None:
            return
        from huggingface_hub import hf_hub_download

        for name in sorted(self.names.intersection(names)):
            if not (self.folder / name).exists():
                try:
                    hf_hub_download(self.files.source, name, revision=self.files.commit)
                except Exception as failure:
                    self._failure = failure
                    self.unfetched.add(name)

    def warnings(self) -> list[str]:
        if self._failure is None:
            return []
        model, cause = quoted(self.files.source), cause_of(self._failure)
        if self.unfetched:
            lacking = f"The export lacks {_listed(self.unfetched)}"
        else:
            usual = {
                "a chat template": ("tokenizer_config.json", *side_files.CHAT_TEMPLATES),
                side_files.GENERATION_CONFIG: (side_files.GENERATION_CONFIG,),
                "a licence file": LICENCES,
                "the model card that names the licence": (README.lower(),),
            }
            absent = [what for what, patterns in usual.items() if not _any_matches(self.names, patterns)]
            lacking = "Only the files in the cache go with the export"
            lacking += f", and it lacks {', '.join(absent)}" if absent else ""
        return [f"the files of {model} could not be fetched from the hub ({cause}). {lacking}."]


def _local_names(folder: Path) -> set[str]:
    """Return the files at the top of `folder` and in the model's sub-folders. Others may be large, and are not read."""
    entries = list(folder.iterdir())
    known = [folder / sub for sub in ("additional_chat_templates", *side_files.module_folders(folder), *_OTHER_FOLDERS)]
    known += [entry for entry in entries if _matches(f"{entry.name}/", LICENCES)]
    entries += [path for sub in known if os.path.isdir(sub) for path in sub.rglob("*")]
    entries += filter(os.path.isfile, (folder / name for name in side_files.remote_code(folder)))
    # A broken link is listed, so that it is reported.
    return {path.relative_to(folder).as_posix() for path in entries if path.is_file() or not path.exists()}


def _choose(source: _Source) -> set[str]:
    """Return the files that are wanted, as far as those that are at hand tell."""
    modules = [path for path, kind in side_files.module_folders(source.folder).items() if kind != "Transformer"]
    folders = tuple(f"{path}/" for path in (*modules, *_OTHER_FOLDERS))
    code = side_files.remote_code(source.folder) & source.names
    # A model's own code may open any file of its folder.
    text = "".join(_text_of(source.folder / name) for name in code)
    chosen = code | {name for name in source.names if name.startswith(folders)}
    for name in _candidates(source):
        is_usual = _matches(name, _WANTED) and not _matches(name, _TENSORS)
        if is_usual or name in side_files.HEADS or f'"{name}"' in text or f"'{name}'" in text:
            chosen.add(name)
    return chosen


def _candidates(source: _Source) -> set[str]:
    weights = {path.name for path in source.files.weight_files}
    return {name for name in source.names - weights if not _matches(name, _NEVER) or _is_code_or_licence(name)}


def _is_code_or_licence(name: str) -> bool:
    """Return whether this is code or a licence. `model.py` and `MODEL-LICENSE` only start as weights do."""
    return _matches(name, ("*.py", *LICENCES)) and not name.endswith("~")


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text("utf-8", "replace")
    return ""


def _require_whole(path: Path) -> None:
    name, fix = printable(str(path)), "Download or copy the file again."
    try:
        with path.open("rb") as file:
            start = file.read(len(_GIT_LFS_START))
        if path.suffix == ".json" and start != _GIT_LFS_START:
            json.loads(path.read_text("utf-8"))
    except OSError as failure:
        raise CheckpointError(f"cannot read {name}: {cause_of(failure)}. {fix}") from None
    except (ValueError, RecursionError) as failure:
        raise CheckpointError(
            f"{name} is truncated, or is not JSON in plain UTF-8 ({cause_of(failure)}), and would go with the export. "
            f"{fix}"
        ) from None
    if start == _GIT_LFS_START:
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if not start and _matches(path.name, side_files.VOCABULARIES):
        raise CheckpointError(f"{name} is empty. {fix}")
    if path.suffix == ".safetensors":
        read_headers([path])


def _gaps(source: _Source, paths: dict[str, Path]) -> Iterable[str]:
    """Yield a warning for each thing that the export will lack."""
    model, add = quoted(source.files.source), "Copy the model's own files into the export."
    if not _any_matches(paths, side_files.VOCABULARIES):
        yield f"no tokenizer was found for {model}, so the export has none. Copy one in, or serve it with --tokenizer."
    config = read_json(source.folder / "config.json")
    if (config.get("vision_config") or config.get("audio_config")) and not _any_matches(paths, side_files.PROCESSORS):
        yield f"no preprocessor_config.json was found for {model}, which needs it for images or audio. {add}"
    if code := side_files.entry_points(source.folder) - paths.keys():
        yield f"the configs of {model} name code that was not found: {_listed(code)}. {add}"
    for path, kind in side_files.module_folders(source.folder).items():
        if kind == "Transformer":
            yield f"modules.json names another model, in {quoted(path)}, which is not copied. Set its `path` to ''."
        elif kind in ("Pooling", "Dense") and f"{path}/config.json" not in paths:
            yield f"modules.json of {model} names the folder {quoted(path)}, which was not found. {add}"
    others = _candidates(source) | {name for name in source.names if name.startswith("adapter_model.")}
    if left := {name for name in others - paths.keys() - source.unfetched if _matches(name, _TENSORS)}:
        yield f"these files of {model} are neither quantized nor copied: {_listed(left)}. Copy any that you need."


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Match in any case. As in a shell, `*` does not cross a slash."""
    return any(name.count("/") == one.count("/") and fnmatchcase(name.lower(), one) for one in patterns)


def _any_matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(_matches(name, patterns) for name in names)


def _listed(names: Iterable[str], limit: int = 8) -> str:
    names = sorted(names)
    return ", ".join(map(quoted, names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")
