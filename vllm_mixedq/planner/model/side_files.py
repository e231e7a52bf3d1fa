"""The files that a model has beside its config and weights, by kind, as patterns for their paths in its folder."""

from collections.abc import Iterable
from pathlib import Path

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.*.json", "*.model", "tokenizer*.model.v*", "*.tiktoken", "*.spm", "tekken*.json"),
    *("vocab.json", "vocab.txt", "*.vocab"),
)
"""A tokenizer needs one of these."""
TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
GENERATION_CONFIG = "generation_config.json"
CODE = "*.py"
QUANTIZATION = ("quant_config.json", "quantize_config.json", "quantization_config.json", "hf_quant_config.json")
"""Where some tools describe the weights, in place of config.json."""


def matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    """Return the files in `folder` that match a pattern. Hidden ones, such as macOS leaves, are no model's."""
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return {path for path in found if path.is_file() and not path.name.startswith(".")}
