"""Build held-out manuals, code and German from the files of a Debian machine.

Each kind gets two texts that share no source file: `KIND.txt` for results, and `dev-KIND.txt` for tuning.
`sources.json` records the hash of each and the files that it was cut from.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

MANUALS = Path("/usr/share/man")
TEXT_BYTES = 64_000
# Short excerpts, so that even a few windows come from several authors.
EXCERPT_CHARACTERS = 3000


def rendered(page: Path) -> str:
    """Return a manual page as plain text, a paragraph a line."""
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "MANWIDTH": "2000"}
    command = ["man", "--no-hyphenation", "--no-justification", "--local-file", str(page)]
    text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    return "\n".join(" ".join(line.split()) for line in text.splitlines()[2:-1])


def german_paragraphs(page: Path) -> str:
    """Return a translated page's running text, without synopses and what was left in English."""
    common = {"der", "die", "das", "und", "wird", "werden", "ist", "nicht", "eine"}
    lines = rendered(page).splitlines()
    return "\n\n".join(line for line in lines if len(line) > 120 and len(common & set(line.split())) >= 2)


def excerpt(text: str) -> str:
    """Return whole lines from the middle of a text, away from its licence and its list of authors."""
    start = (len(text) - EXCERPT_CHARACTERS) // 2
    return text[start : start + EXCERPT_CHARACTERS].partition("\n")[2].rpartition("\n")[0].strip("\n")


def two_texts(files: Iterable[Path], read: Callable[[Path], str]) -> list[dict[Path, str]]:
    """Deal excerpts of the files to two texts, in an order that depends only on the files' names."""
    texts: list[dict[Path, str]] = [{}, {}]
    seen: set[str] = set()

    def size(text: dict[Path, str]) -> int:
        return sum(len(part.encode()) for part in text.values())

    for file in sorted(files, key=lambda file: hashlib.sha256(file.name.encode()).digest()):
        if file.is_symlink() or len(content := read(file)) < EXCERPT_CHARACTERS:
            continue
        part = excerpt(content)
        # Related pages repeat paragraphs and tables, which would put the tuning text into the final one.
        long_lines = {line.strip() for line in part.splitlines() if len(line.strip()) > 40}
        if len(part) < EXCERPT_CHARACTERS // 2 or long_lines & seen:
            continue
        seen |= long_lines
        min(texts, key=size)[file] = part
        if min(map(size, texts)) >= TEXT_BYTES:
            return texts
    raise SystemExit(f"Too little text for {read.__name__}: install man-db, manpages, manpages-dev and manpages-de.")


def build(folder: Path) -> None:
    """Write the six texts and `sources.json`."""
    german = [*MANUALS.glob("de/man[1578]/*.gz")]
    # Section 1 is left out: where a cloud SDK is installed, nearly all of it is that SDK's generated pages.
    english = [*MANUALS.glob("man[24578]/*.gz")]
    kinds = {
        "manuals": two_texts(english, rendered),
        "code": two_texts(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"), Path.read_text),
        "language": two_texts(german, german_paragraphs),
    }
    folder.mkdir(parents=True, exist_ok=True)
    sources = {}
    for kind, texts in kinds.items():
        for name, parts in zip((f"{kind}.txt", f"dev-{kind}.txt"), texts, strict=True):
            content = ("\n\n".join(parts.values()) + "\n").encode()
            (folder / name).write_bytes(content)
            sources[name] = {"sha256": hashlib.sha256(content).hexdigest(), "files": [file.name for file in parts]}
    (folder / "sources.json").write_text(json.dumps(sources, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    build(parser.parse_args().folder)
