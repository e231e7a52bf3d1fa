"""Follow a page of docs/dev/ on a copy of the package."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
_EDIT = re.compile(r"# (vllm_mixedq/\S+\.py)\n(.*)", re.DOTALL)


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/dev" / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page, **variables):
    """Return the arguments of each of the page's `mixedq` commands."""
    lines = [line for block in code_blocks(page, "sh") for line in block.splitlines()]
    return [[Template(word).substitute(variables) for word in shlex.split(line)[1:]] for line in lines]


def follow(checkout, *pages):
    """Copy the package, write each page's new files, and apply its diffs. Return the files that then differ."""
    shutil.copytree(ROOT / "vllm_mixedq", checkout / "vllm_mixedq")
    for page in pages:
        for block in code_blocks(page, "python"):
            name, code = _EDIT.match(block).groups()
            with (checkout / name).open("x") as file:
                file.write(code)
        for block in code_blocks(page, "diff"):
            name, diff = _EDIT.match(block).groups()
            (checkout / name).write_text(_patched((checkout / name).read_text(), diff))
    sources = (path.relative_to(checkout) for path in checkout.rglob("*.py"))
    return {
        str(name.relative_to("vllm_mixedq"))
        for name in sources
        if not (ROOT / name).exists() or (ROOT / name).read_bytes() != (checkout / name).read_bytes()
    }


def _patched(text, diff):
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, f"the page's context is not in the file exactly once: {old}"
        text = text.replace(old, new)
    return text


def run_python(checkout, *arguments):
    """Return what Python prints with the copy in place of the package."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (checkout, ROOT)))}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout
