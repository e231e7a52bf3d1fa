"""An index from sets of literals to values, which finds the sets that a name holds in full."""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from vllm_mixedq.documents.regex_syntax import ANY

T = TypeVar("T")
_Key = str | tuple[str, ...]
"""A literal, or its runs of text if it has wildcards."""

# Dropping a literal, or part of one, only lets more names through.
_MAX_LITERALS = 16
_MAX_LITERAL_LENGTH = 100


class _Node(Generic[T]):
    __slots__ = ("children", "values")

    def __init__(self) -> None:
        self.children: dict[_Key, _Node[T]] = {}
        self.values: list[T] = []


class LiteralIndex(Generic[T]):
    """A trie whose edges are whole literals. A look-up follows only the edges that occur in the name."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node()
        self._literals: set[_Key] = set()
        self._cutters: dict[str, dict[tuple[tuple[int, int], ...], Callable[[str], _Key]]] = defaultdict(dict)
        """By a literal's first character and the spans of its text, what cuts those spans out of a name."""

    def add(self, literals: Iterable[str], value: T) -> None:
        node = self._root
        for literal in list(dict.fromkeys(one[-_MAX_LITERAL_LENGTH:].lstrip(ANY) for one in literals))[:_MAX_LITERALS]:
            spans = tuple(match.span() for match in re.finditer(f"[^{ANY}]+", literal))
            cut = self._cutters[literal[0]].setdefault(spans, operator.itemgetter(*itertools.starmap(slice, spans)))
            self._literals.add(key := cut(literal))
            node = node.children.get(key) or node.children.setdefault(key, _Node())
        node.values.append(value)

    def candidates(self, name: str) -> Iterator[T]:
        """Yield each value whose literals all occur in `name`, and perhaps a few more."""
        starts = ((name[at:], self._cutters[first]) for at, first in enumerate(name) if first in self._cutters)
        present = self._literals.intersection(cut(rest) for rest, cutters in starts for cut in cutters.values())
        pending = [self._root]
        while pending:
            node = pending.pop()
            yield from node.values
            # Either may have thousands of entries while the other has a few.
            fewer, more = (node.children, present) if len(node.children) < len(present) else (present, node.children)
            pending += [node.children[literal] for literal in fewer if literal in more]
