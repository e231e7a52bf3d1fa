"""What a regex's source says before it runs: the text that every match holds, and its size once compiled."""

import re
from collections.abc import Iterator
from typing import NamedTuple

ANY = "\1"
"""In a literal, stands for any one character, as in a rule whose dots are not escaped."""

_MAX_ALTERNATIVES = 8
_GAP = "\0"
"""Stands for any text between two literals. A pattern cannot hold it, since it is not printable."""

# Only syntax whose meaning is certain. Flags, fuzzy matching, nested sets and the rest end up in `other`.
_TOKEN = re.compile(
    r"""
      (?P<text>(?:\w|\\[^0-9A-Za-z]|[/:,-])+?(?=(?:\w|\\[^0-9A-Za-z]|[/:,-])[*+?{])|(?:\w|\\[^0-9A-Za-z]|[/:,-])+)
    | (?P<gap>[$^]|\\[bBAZz])
    | (?P<any>\.|\\[dDwWsS]|\[\^?+(?:\\.|[^\[\]\\])+\])
    | (?P<repeat>(?:[*+?]|\{\d+(?:,\d*)?\}|\{,\d+\})[?+]?)
    | (?P<lookaround>\(\?<?[=!])
    | (?P<open>\((?:\?s?:|\?>|\?P<\w+>|(?![?*])))
    | (?P<close>\))
    | (?P<choice>\|)
    | (?P<other>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_COUNTED_REPEAT = re.compile(r"\{0*(\d{1,9})\d*(,\d*)?\}")
_EMPTY_GROUP_SIZE = 1000
"""The compiler's time is cubic in a run of empty groups, so each counts for this many characters."""


class _UnknownSyntax(Exception):
    pass


class Unrolled(NamedTuple):
    """A regex once the compiler has written out each repeat's required copies."""

    repeats: int
    """The largest product of counted repeats that enclose one another."""
    added_characters: int


def required_literals(source: str) -> set[tuple[str, ...]]:
    """Return alternatives for a valid regex: any name that it matches holds every string of at least one of them."""
    try:
        spellings = _spellings(_TOKEN.finditer(source))
    except (_UnknownSyntax, RecursionError):
        return {()}
    return {tuple(filter(None, (part.strip(ANY) for part in spelling.split(_GAP)))) for spelling in spellings}


def _spellings(tokens: Iterator[re.Match[str]]) -> list[str]:
    """Return what the tokens up to the end of their group may match, with a gap for all that is not literal."""
    finished: list[str] = []
    branch, last = [""], [""]
    for token in tokens:
        kind = token.lastgroup
        if kind == "other":
            raise _UnknownSyntax
        if kind == "repeat":
            last = [_GAP]
            continue
        branch, last = _joined(branch, last), [""]
        if kind == "close":
            break
        if kind == "choice":
            finished, branch = finished + branch, [""]
        elif kind == "text":
            last = [re.sub(r"\\(.)", r"\1", token[0], flags=re.DOTALL)]
        elif kind in ("any", "gap"):
            last = [ANY if kind == "any" else _GAP]
        else:
            inner = _spellings(tokens)
            last = inner if kind == "open" else [_GAP]
    finished += _joined(branch, last)
    return finished if len(finished) <= _MAX_ALTERNATIVES else [_GAP]


def _joined(starts: list[str], ends: list[str]) -> list[str]:
    ends = ends if len(starts) * len(ends) <= _MAX_ALTERNATIVES else [_GAP]
    return [start + end for start in starts for end in ends]


def unrolled(source: str) -> Unrolled:
    """Return the size of a regex, which need not be valid, as the compiler will unroll it."""
    if not re.search(r"\{|\)\s*\+|\(\)", source):
        return Unrolled(1, 0)
    # Each escape and class becomes one character. Comments go, and so do spaces, which verbose mode ignores.
    structure = re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", "x", source, flags=re.DOTALL)
    structure = re.sub(r"\(\?#[^)]*\)|\s", "", structure)
    groups = [[1, 0]]  # for each open group, its largest product and its size so far
    product = size = 1
    for token in re.findall(r"\{[\d,]+\}|.", structure, flags=re.DOTALL):
        repeat = _COUNTED_REPEAT.fullmatch(token)
        if token == "(":
            groups.append([1, 0])
            continue
        if token == ")" and len(groups) > 1:
            product, size = groups.pop()
            added = size = size + 2 if size else _EMPTY_GROUP_SIZE
        elif repeat or token == "+":
            least, is_open = (int(repeat[1]), repeat[2] is not None) if repeat else (1, True)
            copies = max(1, least + is_open)  # the optional part is one more copy
            product, added, size = product * max(1, least), size * (copies - 1), size * copies
        else:
            product = size = added = 1
        groups[-1] = [max(groups[-1][0], product), groups[-1][1] + added]
    return Unrolled(max(group[0] for group in groups), max(0, sum(group[1] for group in groups) - len(source)))
