"""Errors that a user can fix. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable


class MixedqError(ValueError):
    """A mistake in what the user gave us, as opposed to a bug."""


class RecipeError(MixedqError):
    """The recipe is malformed, or asks for something that cannot be served."""


class CheckpointError(MixedqError):
    """The checkpoint is damaged, contradicts itself, or has a format that we do not read."""


class UnsupportedError(MixedqError):
    """A feature that this release, or this machine, does not have."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=0.6)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object, limit: int = 120) -> str:
    """Quote a user's value for a message. Unlike `repr`, this leaves a pattern's backslashes as written."""
    text = str(value)
    return f"'{printable(text[:limit])}{'...' if len(text) > limit else ''}'"
