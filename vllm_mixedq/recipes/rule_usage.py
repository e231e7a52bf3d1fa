"""Find the rules that did nothing, since that is usually a typing mistake."""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

from vllm_mixedq.errors import printable
from vllm_mixedq.recipes.recipe import Rule

# Comparing every unused rule with every name would cost more than the resolution.
_MAX_SUGGESTIONS = 20


class UnusedRule(NamedTuple):
    """A rule that applied to no layer, and why."""

    rule: Rule
    reason: str

    def __str__(self) -> str:
        return f"{self.rule.where}: {self.reason}"


class RuleUsage:
    """A record of which rules won and lost, by their positions in the recipe."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._rules = rules
        self._used: set[int] = set()
        self._lost: dict[int, str] = {}
        self._names: list[str] = []

    def saw(self, name: str) -> None:
        self._names.append(name)

    def used(self, numbers: Iterable[int]) -> None:
        self._used.update(numbers)

    def lost(self, number: int, reason: str) -> None:
        self._lost.setdefault(number, reason)

    def unused(self) -> list[UnusedRule]:
        """Return the rules that applied to none of the layers resolved so far."""
        found: list[UnusedRule] = []
        for number, rule in enumerate(self._rules):
            if number in self._used:
                continue
            if number in self._lost:
                reason = f"'{rule.text}' never applies: {self._lost[number]}."
            else:
                reason = f"'{rule.text}' matches no layer."
                if len(found) < _MAX_SUGGESTIONS and self._names:
                    reason += f" The nearest name is '{printable(self._nearest(rule.text))}'."
                    if rule.text[:2] in ("+:", "-:") and not re.match(r"\.[*+]|\(", rule.text[2:]):
                        reason += " A pattern matches from the start of the name; begin it with .* to match within."
            found.append(UnusedRule(rule, reason))
        return found

    def _nearest(self, text: str) -> str:
        literal = ".".join(re.findall(r"\w+", re.sub(r"^(?:[+-]|re):|\\\w", "", text)))[:200]
        matcher = difflib.SequenceMatcher(b=literal)
        length = literal.count(".") + 1

        def similarity(name: str) -> float:
            components = name.split(".")
            runs = {".".join(components[first : first + length]) for first in (0, max(0, len(components) - length))}
            return max(_ratio(matcher, run) for run in {name, *runs})

        return max(self._names[:2000], key=similarity)


def _ratio(matcher: "difflib.SequenceMatcher[str]", text: str) -> float:
    matcher.set_seq1(text)
    return matcher.ratio()
