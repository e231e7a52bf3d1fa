"""The files that a model has beside its config and weights, by kind, as patterns for their paths in its folder."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.*.json", "*.model", "tokenizer*.model.v*", "*.tiktoken", "*.spm", "tekken*.json"),
    *("vocab.json", "vocab.txt", "*.vocab"),
)
"""A tokenizer needs one of these."""
TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
GENERATION_CONFIG = "generation_config.json"
QUANTIZATION = ("quant_config.json", "quantize_config.json", "quantization_config.json", "hf_quant_config.json")
"""Where some tools describe the weights, in place of config.json."""
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
MODULES = "modules.json"
SENTENCE_TRANSFORMERS = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
HEADS = (
    *("sparse_linear.pt", "colbert_linear.pt", "mask_embedding.pt"),
    *("joint_head.safetensors", "joint_head_config.json", "readout.safetensors", "decision_config.json"),
)
"""Small parts of some models, which vLLM loads from files of their own."""

_NAME_CODE = ("config.json", "tokenizer_config.json", *PROCESSORS)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)


def matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    """Return the files in `folder` that match a pattern. Hidden ones, such as macOS leaves, are no model's."""
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return {path for path in found if path.is_file() and not path.name.startswith(".")}


def module_folders(folder: Path) -> dict[str, str]:
    """Return the sub-folders that sentence-transformers' modules.json lists, each with its module's class name.

    A path that leaves `folder` is not one of them.
    """
    modules = _json_or_none(folder / MODULES)
    if isinstance(modules, dict):
        modules = modules.get("modules")
    found = {}
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and isinstance(module.get("path"), str):
            path = PurePosixPath(module["path"])
            if path.parts and not path.is_absolute() and ".." not in path.parts and module["path"].isprintable():
                found[str(path)] = str(module.get("type")).rpartition(".")[2]
    return found


def entry_points(folder: Path) -> set[str]:
    """Return the files of the model's own code that its configs name, whether or not they are there."""
    classes: list[Any] = []
    for name in _NAME_CODE:
        config = _json_or_none(folder / name)
        named = config.get("auto_map") if isinstance(config, dict) else None
        for value in named.values() if isinstance(named, dict) else [named]:
            classes += value if isinstance(value, list) else [value]
    # "org/repo--module.Class" is another repository's code.
    modules = {name.rpartition(".")[0] for name in classes if isinstance(name, str) and re.fullmatch(r"[\w.]+", name)}
    return {f"{module.replace('.', '/')}.py" for module in modules if module and not module.startswith(".")}


def remote_code(folder: Path) -> set[str]:
    """Return `entry_points`, and every file that a relative import in the code could mean. Some will not exist."""
    found: set[str] = set()
    unread = entry_points(folder)
    while unread:
        found |= unread
        unread = {imported for name in unread for imported in _imports(folder, name)} - found
    return found


def _imports(folder: Path, name: str) -> Iterator[str]:
    try:
        code = (folder / name).read_text("utf-8", "replace")
    except OSError:
        return
    package = PurePosixPath(name).parent.parts
    for dots, module, members in _RELATIVE_IMPORT.findall(code):
        if (depth := len(package) + 1 - len(dots)) >= 0:
            for member in re.findall(r"\w+", members) or ["__init__"]:
                parts = [*package[:depth], *filter(None, module.split(".")), member]
                for length in range(1, len(parts) + 1):
                    yield from (f"{'/'.join(parts[:length])}{ending}" for ending in (".py", "/__init__.py"))


def _json_or_none(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
