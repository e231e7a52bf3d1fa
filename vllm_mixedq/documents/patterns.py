"""Patterns over layer names, under a time limit, and a set of them that stays fast when there are many."""

import fnmatch
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import regex

from vllm_mixedq.documents.literal_index import LiteralIndex
from vllm_mixedq.documents.regex_syntax import required_literals, unrolled
from vllm_mixedq.errors import MixedqError, RecipeError, quoted

MAX_PATTERN_LENGTH = 20_000
MAX_REPEATS = 100_000
"""The product of a pattern's counted repeats: the compiler unrolls them."""
MAX_TOTAL_LENGTH = 5_000_000
"""The characters of all the patterns of one set."""
MAX_UNROLLED_LENGTH = 1_000_000
"""The characters that unrolling may add to all the patterns of one set. Each takes up to about 200 bytes."""
MAX_MATCH_SECONDS = 1.0
MAX_PATTERN_SECONDS = 5.0
"""For one pattern over all the names that it meets."""

_GLOB_CHARACTERS = frozenset("*?[")


class Pattern:
    """A regex that is anchored at the start. `where` says which file and place it came from."""

    def __init__(self, source: str, where: str, error: type[MixedqError] = RecipeError) -> None:
        self.source = source
        self.where = where
        self.error = error
        self._seconds = 0.0
        if len(source) > MAX_PATTERN_LENGTH:
            raise error(f"{where}: the pattern is over the limit of {MAX_PATTERN_LENGTH:,} characters. Split it.")
        if not source.replace("\n", "").isprintable():
            raise error(f"{where}: {quoted(source)} has a control character, from an unescaped backslash. Double it.")
        repeats, self.added_characters = unrolled(source)
        if repeats > MAX_REPEATS:
            raise error(f"{where}: {quoted(source)} repeats more than {MAX_REPEATS:,} times. Use * or +.")
        self.check_unrolled(self.added_characters)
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
            raise self.error(
                f"{self.where}: the regex {quoted(self.source)} ran past its time limit on {quoted(name)}. "
                "Remove repeats inside repeats, such as (.*)* or (a|aa)+."
            )
        return matched

    def check_unrolled(self, added_characters: int) -> None:
        if added_characters > MAX_UNROLLED_LENGTH:
            raise self.error(
                f"{self.where}: with {quoted(self.source)}, the patterns' repeats unroll to more than the limit of "
                f"{MAX_UNROLLED_LENGTH:,} characters. Use * in place of counted or nested repeats."
            )


class NameSet:
    """Numbered patterns and literal names; `find` returns the numbers of those that match a name."""

    def __init__(self) -> None:
        self._runs: dict[str, list[int]] = defaultdict(list)
        self._patterns: list[tuple[int, Pattern]] = []
        self._index: LiteralIndex[int] = LiteralIndex()
        """Positions in `_patterns`, by the text that a name must hold to match."""
        self._length = self._added_characters = 0

    def add_pattern(self, number: int, pattern: Pattern) -> None:
        self._length += len(pattern.source)
        self._added_characters += pattern.added_characters
        pattern.check_unrolled(self._added_characters)
        if self._length > MAX_TOTAL_LENGTH:
            raise pattern.error(
                f"{pattern.where}: the patterns are over the limit of {MAX_TOTAL_LENGTH:,} characters in all. "
                "Cover many layers with one pattern."
            )
        for literals in required_literals(pattern.source):
            self._index.add(literals, len(self._patterns))
        self._patterns.append((number, pattern))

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
        self.add_pattern(number, Pattern(rf"{_glob_body(glob)}(?:\.|$)", where, error))

    def check_speed(self, names: Sequence[str]) -> None:
        """Run every pattern on `names`, even one that cannot match them, so that one that backtracks fails early."""
        for _, pattern in self._patterns:
            for name in names:
                pattern.matches(name)

    def find(self, names: Iterable[str]) -> set[int]:
        found: set[int] = set()
        for name in names:
            if self._runs:
                for run in _component_runs(name):
                    found.update(self._runs.get(run, ()))
            if self._patterns:
                candidates = (self._patterns[position] for position in sorted(set(self._index.candidates(name))))
                found.update(number for number, pattern in candidates if pattern.matches(name))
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
