"""Read one value of a document, however it is spelled, or say where it is wrong."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from vllm_mixedq.documents.files import ConfigDocument, KeyPath
from vllm_mixedq.errors import MixedqError, RecipeError, did_you_mean, quoted

T = TypeVar("T")

_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


@dataclass(frozen=True)
class Value:
    """A value and its place in a document. A null one reads as absent."""

    document: ConfigDocument
    data: Any
    place: KeyPath = ()
    error_type: type[MixedqError] = RecipeError

    def __bool__(self) -> bool:
        return self.data is not None

    def __getitem__(self, key: str) -> "Value":
        return self.child(key, self._mapping().get(key))

    @property
    def where(self) -> str:
        return self.document.where(self.place)

    @property
    def is_list(self) -> bool:
        return isinstance(self.data, list | tuple)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.data, dict)

    def child(self, key: str | int, data: Any) -> "Value":
        return Value(self.document, data, (*self.place, key), self.error_type)

    def error(self, problem: str) -> MixedqError:
        """Return an error that names this value's place."""
        return self.error_type(f"{self.where}: {problem}")

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Add this value's file, line and keys to a `RecipeError` that is raised inside."""
        try:
            yield
        except RecipeError as failure:
            raise self.error(str(failure)) from None

    def text(self, default: str | None = None) -> str:
        if self.data is None and default is not None:
            return default
        if not isinstance(self.data, str | int | float):
            raise self._expected("text")
        return str(self.data)

    def word(self, default: str | None = None) -> str:
        """Return the text, stripped and in lower case."""
        return self.text(default).strip().lower()

    def parsed(self, parse: Callable[[str], T]) -> T:
        """Return `parse` of the text. Its errors get this value's place."""
        text = self.text()
        with self.locating_errors():
            return parse(text)

    def one_of(self, choices: Collection[str], default: str | None = None) -> Any:
        """Return the word, which must be one of `choices`."""
        word = self.word(default)
        if word not in choices:
            # A checkpoint's config describes its tensors, so a near name would mislabel them.
            hint = did_you_mean(word, choices) if self.error_type is RecipeError else ""
            raise self.error(f"{quoted(word)} is not supported.{hint} Supported: {', '.join(choices)}.")
        return word

    def integer(self, default: int | None = None) -> int:
        if self.data is None and default is not None:
            return default
        with suppress(TypeError, ValueError, OverflowError):
            number = float(self.data)
            if number.is_integer() and abs(number) < 1_000_000 and not isinstance(self.data, bool):
                return int(number)
        raise self._expected("a whole number below a million")

    def flag(self, default: bool = False) -> bool:
        if self.data is None:
            return default
        truth = _TRUTH.get(self.word())
        if truth is None:
            raise self._expected("true or false")
        return truth

    def items(self) -> list["Value"]:
        """Return a list's items; a lone value is a list of one."""
        if not self.is_list:
            return [self] if self else []
        return [self.child(index, item) for index, item in enumerate(self.data)]

    def pairs(self) -> list[tuple[str, "Value"]]:
        return [(str(key), self.child(str(key), item)) for key, item in self._mapping().items()]

    def fields(self, known: Collection[str]) -> dict[str, "Value"]:
        """Return every known key's value, whatever its case, and refuse any other key."""
        found: dict[str, Value] = {}
        for written, value in self.pairs():
            key = written.strip().lower()
            if key not in known:
                raise value.error(
                    f"unknown key {quoted(written)}.{did_you_mean(key, known)} The keys here are {', '.join(known)}."
                )
            if key in found:
                raise value.error(f"duplicate key {quoted(written)}. Keep one of them.")
            found[key] = value
        return {key: self.child(key, None) for key in known} | found

    def _mapping(self) -> dict[Any, Any]:
        if self.data is None:
            return {}
        if not self.is_mapping:
            raise self._expected("a mapping of keys to values")
        return self.data

    def _expected(self, what: str) -> MixedqError:
        if self.data is None:
            return self.error(f"this is missing or empty; it must be {what}.")
        found = "a list" if self.is_list else "a mapping" if self.is_mapping else quoted(self.data)
        return self.error(f"expected {what}, found {found}.")
