"""Replace the model in a folder that may also hold the user's own files."""

import contextlib
import filecmp
import os
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_mixedq.checkpoints.model_files import read_json
from vllm_mixedq.errors import CheckpointError, printable
from vllm_mixedq.planner.export.folder import model_card
from vllm_mixedq.planner.model.source import side_files
from vllm_mixedq.utils.output import unused_name

CONFIG = "config.json"
RECIPE_FILE = "mixedq_recipe.yaml"

# vLLM prefers any `consolidated*.safetensors` to every other file of weights.
_WEIGHTS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin|consolidated.*\.safetensors"
    r"|(model\.safetensors|pytorch_model\.bin|consolidated\.safetensors)\.index\.json"
)
# Loaders find these by name, so an old model's would be mixed with the new one's.
_FOUND_BY_NAME = (
    *(CONFIG, RECIPE_FILE, "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *(*side_files.PROCESSORS, *side_files.QUANTIZATION, *side_files.HEADS),
)
_FOUND_BY_PATTERN = ("additional_chat_templates/*.jinja", "tokenizer.model.v[0-9]*", *side_files.SENTENCE_TRANSFORMERS)
_IN_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")


def weight_files(folder: Path) -> set[Path]:
    """Return the shards of the model in `folder`, and their index."""
    entries = {path.name: path for path in folder.iterdir() if not path.is_dir()}
    names = set(filter(_WEIGHTS.fullmatch, entries))
    for index in [name for name in names if name.endswith(".index.json")]:
        # A damaged model can be replaced too.
        with contextlib.suppress(CheckpointError):
            if isinstance(weight_map := read_json(folder / index).get("weight_map"), dict):
                names |= {file for file in map(str, weight_map.values()) if file.endswith((".safetensors", ".bin"))}
    return {entries[name] for name in names & entries.keys()}


def loaded_files(folder: Path) -> set[Path]:
    """Return the files in `folder` that a loader would take as part of a model."""
    weights = weight_files(folder)
    named = [folder / name for name in (*_FOUND_BY_NAME, *side_files.remote_code(folder))]
    named += [path for pattern in _FOUND_BY_PATTERN for path in folder.glob(pattern)]
    # A Transformer in a sub-folder is a model of its own, and may be the one that is being read.
    modules = [path for path, kind in side_files.module_folders(folder).items() if kind != "Transformer"]
    named += [folder / module / name for module in modules for name in _IN_A_MODULE]
    if any(path.name.startswith("consolidated") for path in weights):
        named.append(folder / "params.json")
    return weights | {_own_entry(folder, path) for path in named if os.path.lexists(path) and not path.is_dir()}


def in_the_way(folder: Path, names: Iterable[str]) -> set[Path]:
    """Return what must leave `folder` before a model whose files have these relative paths goes in."""
    taken = {_own_entry(folder, folder / name) for name in names}
    leaving = loaded_files(folder) | set(filter(os.path.lexists, taken))
    return {path for path in leaving if leaving.isdisjoint(path.parents)}


def _own_entry(folder: Path, path: Path) -> Path:
    """Return `path`, or the link or file that stands where one of its folders should. We never reach through a link."""
    parents = (folder / parent for parent in reversed(path.relative_to(folder).parents[:-1]))
    return next((parent for parent in parents if parent.is_symlink() or parent.is_file()), path)


def replace_model(folder: Path, new_model: Path) -> list[str]:
    """Move the files of `new_model` into `folder`, delete the model that was there, and return any warnings.

    A file that is in the way and is not plainly the old model's is renamed, but the user's README keeps its name. After
    an OSError, both folders are as they were.
    """
    arriving = {path: path.relative_to(new_model).as_posix() for path in new_model.rglob("*") if not path.is_dir()}
    old_model = loaded_files(folder) if weight_files(folder) else set()
    old_cards = {path for name in model_card.NAMES if model_card.is_ours(path := folder / name)}
    old_model |= set(filter(model_card.is_unedited, old_cards))
    replaced = folder / f"mixedq-replaced-{uuid.uuid4().hex[:8]}"
    moves, warnings = [], []
    readme, card = folder / model_card.README, new_model / model_card.README
    if card in arriving and os.path.lexists(readme) and readme not in old_cards:
        arriving[card] = model_card.BESIDE_A_README
        warnings.append(f"{printable(str(readme))} is kept, and the model card is {model_card.BESIDE_A_README}.")
    # The config leaves first and arrives last, so a mix of the two models never loads.
    leaving = sorted(
        in_the_way(folder, arriving.values()) | old_cards, key=lambda path: (path != folder / CONFIG, path)
    )
    for old in leaving:
        if old in old_model or _is_copy(old, new_model / old.relative_to(folder)):
            moves.append((old, replaced / old.relative_to(folder)))
        else:
            kept = unused_name(old)
            moves.append((old, kept))
            warnings.append(f"{printable(str(old))} was in the way, and is kept as {printable(kept.name)}.")
    moves += [(new, folder / arriving[new]) for new in sorted(arriving, key=lambda path: arriving[path] == CONFIG)]
    with _signals_deferred():
        _move_all_or_none(moves)
        shutil.rmtree(replaced, ignore_errors=True)
        shutil.rmtree(new_model, ignore_errors=True)
        for parent in (folder / parent for old in leaving for parent in old.relative_to(folder).parents[:-1]):
            with contextlib.suppress(OSError):  # it holds the new model's files, or the user's
                parent.rmdir()
    if replaced.exists():
        warnings.append(f"the old model could not be deleted. It is in {printable(str(replaced))}.")
    return warnings


def _is_copy(old: Path, new: Path) -> bool:
    return old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)


def _move_all_or_none(moves: Iterable[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            for parent in reversed(destination.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Deliver Ctrl-C, a hang-up or SIGTERM only once the block has ended."""
    # A signal mask would cover this thread alone, and torch has others. Only the main thread may set handlers.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    try:
        with contextlib.ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                previous = signal.signal(number, lambda caught, _: received.append(caught))
                restore.callback(signal.signal, number, previous)
            yield
    finally:
        for caught in received:
            signal.raise_signal(caught)
