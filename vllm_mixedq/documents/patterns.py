"""Patterns over layer names, under a time limit, and a set of them that stays fast when there are many."""

import fnmatch
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import regex

from vllm_mixedq.errors import MixedqError, RecipeError, quoted

MAX_PATTERN_LENGTH = 20_000
MAX_REPEATS = 100_000
"""The product of a pattern's counted repeats: the compiler unrolls them."""
MAX_MATCH_SECONDS = 1.0
MAX_PATTERN_SECONDS = 5.0
"""For one pattern over all the names that it meets."""

_GLOB_CHARACTERS = frozenset("*?[")
_LITERAL_START = re.compile(r"\^?((?:\w+\\\.(?![*?{]))*)")
_COUNTED_REPEAT = re.compile(r"\{0*(\d{1,9})\d*(?:,\d*)?\}")


class Pattern:
    """A regex that is anchored at the start. `where` says which file and place it came from."""

    def __init__(self, source: str, where: str, error: type[MixedqError] = RecipeError) -> None:
        self.source = source
        self.where = where
        self._error = error
        self._seconds = 0.0
        if len(source) > MAX_PATTERN_LENGTH:
            raise error(f"{where}: the pattern is over the limit of {MAX_PATTERN_LENGTH:,} characters. Split it.")
        if not source.replace("\n", "").isprintable():
            raise error(f"{where}: {quoted(source)} has a control character, from an unescaped backslash. Double it.")
        if "{" in source and _unrolled_size(source) > MAX_REPEATS:
            raise error(f"{where}: {quoted(source)} repeats more than {MAX_REPEATS:,} times. Use * or +.")
        try:
            self._regex = regex.compile(source, cache_pattern=False)
        except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as failure:
            hint = "Write .* where a glob has *." if source.startswith("*") else r"Escape literal signs with \."
            raise error(f"{where}: invalid regex {quoted(source)}: {failure}. {hint}") from None

    def matches(self, name: str) -> bool:
        start = time.thread_time()
        try:
            matched = self._regex.match(name, timeout=MAX_MATCH_SECONDS) is not None
            self._seconds += time.thread_time() - start
        except (TimeoutError, MemoryError):
            matched, self._seconds = False, math.inf
        if self._seconds > MAX_PATTERN_SECONDS:
            raise self._error(
                f"{self.where}: the regex {quoted(self.source)} ran past its time limit on {quoted(name)}. "
                "Remove repeats inside repeats, such as (.*)* or (a|aa)+."
            )
        return matched

    @property
    def leading_components(self) -> str:
        """The dotted components, such as `model.layers.3.`, that every matching name starts with."""
        match = _LITERAL_START.match(self.source)
        if match is None or "(?" in self.source.replace("(?:", "") or _has_top_level_choice(self.source):
            return ""
        return match[1].replace("\\", "")


class NameSet:
    """Numbered patterns and literal names; `find` returns the numbers of those that match a name."""

    def __init__(self) -> None:
        self._runs: dict[str, list[int]] = defaultdict(list)
        self._patterns: dict[str, list[tuple[int, Pattern]]] = defaultdict(list)

    def add_pattern(self, number: int, pattern: Pattern) -> None:
        self._patterns[pattern.leading_components].append((number, pattern))

    def add_entry(self, number: int, entry: str, where: str, error: type[MixedqError] = RecipeError) -> None:
        """Add an ignore entry: `re:` and a regex, a glob, or a run of whole components with its children."""
        if entry.startswith("re:"):
            self.add_pattern(number, Pattern(entry[3:], where, error))
            return
        entry = entry.strip().strip(".").removesuffix(".weight")
        if _GLOB_CHARACTERS.isdisjoint(entry):
            self._runs[entry].append(number)
        else:
            self.add_pattern(number, Pattern(rf"(?:.*\.)?{_glob_body(entry)}(?:\.|$)", where, error))

    def add_rooted_glob(self, number: int, glob: str, where: str, error: type[MixedqError]) -> None:
        """Add a glob that must match from the name's start, to its end or to a component's."""
        literal = re.split(r"[*?\[]", glob, maxsplit=1)[0]
        pattern = Pattern(rf"{_glob_body(glob)}(?:\.|$)", where, error)
        self._patterns[literal[: literal.rfind(".") + 1]].append((number, pattern))

    def find(self, names: Iterable[str]) -> set[int]:
        found: set[int] = set()
        for name in names:
            if self._runs:
                for run in _component_runs(name):
                    found.update(self._runs.get(run, ()))
            if self._patterns:
                for start in ("", *(f"{parent}." for parent in ancestors(name)[1:])):
                    found.update(n for n, pattern in self._patterns.get(start, ()) if pattern.matches(name))
        return found


def ancestors(name: str) -> list[str]:
    """Return the name, its parent, and so on up to its first component."""
    components = name.split(".")
    return [".".join(components[:length]) for length in range(len(components), 0, -1)]


def _component_runs(name: str) -> Iterator[str]:
    components = name.split(".")
    for first in range(len(components)):
        for last in range(first, len(components)):
            yield ".".join(components[first : last + 1])


def _glob_body(glob: str) -> str:
    return re.sub(r"\\[Zz]$", "", fnmatch.translate(glob))


def _structure(source: str) -> str:
    """Return a regex with `x` for each escape and character class, which leaves its groups and repeats."""
    return re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", "x", source, flags=re.DOTALL)


def _has_top_level_choice(source: str) -> bool:
    depth = 0
    for character in _structure(source):
        depth += (character == "(") - (character == ")")
        if character == "|" and depth <= 0:
            return True
    return False


def _unrolled_size(source: str) -> int:
    """Return the largest product of counted repeats that enclose one another."""
    groups = [1]
    last = 1
    for token in re.findall(r"\{[\d,]+\}|.", _structure(source), flags=re.DOTALL):
        if token == "(":
            groups.append(1)
        elif token == ")" and len(groups) > 1:
            last = groups.pop()
        elif repeat := _COUNTED_REPEAT.fullmatch(token):
            last *= max(1, int(repeat[1]))
        else:
            last = 1
        groups[-1] = max(groups[-1], last)
    return max(groups)
