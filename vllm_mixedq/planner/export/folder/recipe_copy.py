"""The copy of the recipe that goes in an export."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from vllm_mixedq.documents.files import MAX_FILE_BYTES, read_text
from vllm_mixedq.errors import RecipeError
from vllm_mixedq.recipes.parsing import RecipeSource

# The summary that `plan` starts a recipe with. An edit or a flag can make its size and its KL untrue of the export.
_PLAN_SUMMARY = re.compile(
    r"^# (.*, planned for --|[\d.]+ bits a weight, |scored by |predicted (KL on|decode)|linear layers: "
    r"|planned for `|the size includes ).*\n",
    re.MULTILINE,
)


def recipe_text(recipe: RecipeSource) -> str:
    """Return the recipe as the user wrote it."""
    if recipe is None:
        return "{}\n"
    if isinstance(recipe, Mapping):
        return yaml.safe_dump(json.loads(json.dumps(dict(recipe), default=str)), sort_keys=False)
    path = os.path.expanduser(recipe)
    if os.path.isfile(path):
        return read_text(Path(path), MAX_FILE_BYTES, RecipeError)
    if os.path.exists(path) and not os.path.isdir(path):
        return "# The recipe came through a pipe. config.json has each layer's scheme.\n"
    return f"{recipe}\n" if path.lstrip().startswith("{") else f"weight: {recipe}\n"


def was_planned_for_gptq(text: str) -> bool:
    """Say whether `plan` wrote this recipe for GPTQ, which it once recorded only in a comment."""
    return "# planned for `mixedq quantize --rounding gptq`" in text


def without_predictions(text: str) -> str:
    return _PLAN_SUMMARY.sub("", text)
