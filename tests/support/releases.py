"""Made-up releases of vLLM: the installed one, with a few edits."""

import importlib.util
import re
from pathlib import Path


def edited_vllm(folder, edits):
    """Fill `folder` with links to vLLM. `edits` maps a file under `vllm/` to a pattern and its replacement."""
    original = Path(importlib.util.find_spec("vllm").origin).parent

    def link(source, target):
        target.mkdir()
        for child in source.iterdir():
            name = str(child.relative_to(original))
            if name in edits:
                text, count = re.subn(*edits[name], child.read_text())
                assert count, f"{name} has no {edits[name][0]}"
                (target / child.name).write_text(text)
            elif any(edited.startswith(f"{name}/") for edited in edits):
                link(child, target / child.name)
            elif child.name != "__pycache__":
                (target / child.name).symlink_to(child)

    link(original, folder / "vllm")
    return folder
