"""Read YAML or JSON that a person wrote, within limits on its size and depth."""

import json
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vllm_mixedq.errors import MixedqError, RecipeError, printable, quoted

MAX_FILE_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
"""Counted with YAML aliases expanded, which is what bounds an alias bomb."""

MAX_CHARACTERS = 2 * MAX_FILE_BYTES
"""Of all the scalars, with aliases expanded."""
MAX_KEY_LENGTH = 50_000

KeyPath = tuple[str | int, ...]

_YAML_KEY_LENGTH = 1024
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_ALLOWED_TAGS = ("str", "int", "bool", "map", "seq")


@dataclass
class ConfigDocument:
    """A recipe's or a config's parsed data, with its source and the line of each key."""

    source: str
    data: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def where(self, place: KeyPath) -> str:
        """Return the file, the line and the keys that lead to a value, for a message."""
        known = (place[:length] for length in range(len(place), 0, -1) if place[:length] in self.lines)
        line = self.lines.get(next(known, ()))
        path = " > ".join(f"item {key + 1}" if isinstance(key, int) else printable(key[:120]) for key in place)
        return ", ".join(filter(None, [self.source, f"line {line}" if line else "", path and f"at {path}"]))


def read_text(path: Path, limit: int, error: type[MixedqError]) -> str:
    """Return a file's text, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    name = printable(str(path))
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            raise error(f"{name} is a folder. Give the path of a file.")
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as failure:
        raise error(f"cannot read {name}: {failure.strerror}. Check the path.") from None
    if len(raw) > limit:
        raise error(f"{name} is larger than the limit of {limit >> 20} MiB. Is it the right file?")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as failure:
        line = raw[: failure.start].count(b"\n") + 1
        raise error(f"{name}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def paste_artifact(text: str) -> str | None:
    """Return what a chat window or a word processor has left in a line, and the fix, or None."""
    text = text.partition("#")[0]
    if text.lstrip().startswith("```"):
        return "a Markdown code fence. Remove it."
    if "\xa0" in text:
        return "a no-break space. Replace it with a plain one."
    if not set(text).isdisjoint("\u2018\u2019\u201c\u201d"):
        return "curly quotes. Replace them with straight ones."
    return None


def parse_json(text: str, source: str, error: type[MixedqError]) -> Any:
    """Parse JSON that a person wrote. A repeated key is an error, and each error names its fix."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise error(f"{source}: duplicate key {quoted(key)}. Keep one of them.")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except MixedqError:
        raise
    except json.JSONDecodeError as failure:
        problem = f"invalid JSON: {failure.msg}."
        if "escape" in failure.msg:
            problem = r"an unescaped backslash. JSON needs each one doubled: write \\. for \."
        elif text[: failure.pos + 1].rstrip("]}").rstrip().endswith(","):
            problem = "invalid JSON: a trailing comma. Remove it."
        elif not text.strip():
            problem = "the file is empty."
        elif text[failure.pos :].startswith(("//", "/*", "#")):
            problem = "a comment, which JSON does not allow. Remove it."
        problem = paste_artifact(text.split("\n")[failure.lineno - 1]) or problem
        raise error(f"{source}, line {failure.lineno}, column {failure.colno}: {problem}") from None
    except RecursionError:
        raise error(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except ValueError as failure:
        raise error(f"{source}: invalid JSON: {failure}") from None


def read_document(path: Path) -> ConfigDocument:
    """Parse a file as JSON if its suffix is `.json`, and otherwise as YAML or JSON."""
    text = read_text(path, MAX_FILE_BYTES, RecipeError)
    source = printable(str(path))
    if path.suffix.lower() == ".json":
        return inline_document(parse_json(text, source, RecipeError), source)
    return parse_document(text, source)


def parse_document(text: str, source: str) -> ConfigDocument:
    """Parse YAML, or JSON, which may hold tabs that YAML would refuse."""
    if text.lstrip().startswith("{"):
        try:
            return inline_document(parse_json(text, source, RecipeError), source)
        except RecipeError:
            pass  # A YAML flow mapping starts the same way, and the YAML reader reports real faults too.
    return _YamlReader(text, source).read()


def inline_document(data: Any, source: str) -> ConfigDocument:
    """Return parsed data as a document, held to the same limits as a file."""
    pending, count = [(data, 0)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list | tuple):
            count += len(value)
            _check_limits(source, depth, count)
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    return ConfigDocument(source, data)


def _check_limits(where: str, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise RecipeError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels. A recipe needs six.")
    if count > MAX_VALUES:
        raise RecipeError(
            f"{where}: more than the limit of {MAX_VALUES:,} values, with aliases expanded. Use fewer aliases."
        )


class _LongKeyLoader(yaml.SafeLoader):
    """YAML ends a key at 1,024 characters, but a rule's key is a pattern, which may be far longer."""

    def stale_possible_simple_keys(self) -> None:
        # The scanner looks that far ahead for each level, and the reader refuses deeper ones.
        if self.flow_level <= MAX_DEPTH:
            for key in self.possible_simple_keys.values():
                key.index = min(self.index, key.mark.index + MAX_KEY_LENGTH - _YAML_KEY_LENGTH)
        super().stale_possible_simple_keys()


class _YamlReader:
    """Builds data from the parser's events, so that limits apply before anything is expanded.

    Scalars stay text, and each key reads them its own way; YAML's guesses would turn `no` into False.
    """

    def __init__(self, text: str, source: str, loader: Any = _FAST_LOADER) -> None:
        self._text, self._loader = text, loader
        self._document = ConfigDocument(source, None)
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = self._characters = 0

    def read(self) -> ConfigDocument:
        try:
            self._events: Any = yaml.parse(self._text, Loader=self._loader)
            for event in self._events:
                if not isinstance(event, yaml.DocumentStartEvent):
                    continue
                data = self._value(next(self._events), ())
                if data is not None and self._document.data is not None:
                    raise RecipeError(f"{self._at(event)}: a second YAML document. Keep one recipe a file.")
                if data is not None:
                    self._document.data = data
        except yaml.MarkedYAMLError as failure:
            marks = (failure.problem_mark, failure.context_mark)
            lines = [line for mark in marks if mark for line in self._text.splitlines()[mark.line : mark.line + 1]]
            if self._loader is not _LongKeyLoader and any(len(line) > _YAML_KEY_LENGTH for line in lines):
                # Only now, since Python's scanner is ten times slower than libyaml's.
                return _YamlReader(self._text, self._document.source, _LongKeyLoader).read()
            raise self._syntax_error(failure) from None
        except (yaml.YAMLError, UnicodeError):
            raise RecipeError(
                f"{self._document.source}: holds control characters. Save it as plain UTF-8 text."
            ) from None
        return self._document

    def _at(self, event: Any) -> str:
        return f"{self._document.source}, line {event.start_mark.line + 1}"

    def _value(self, event: Any, place: KeyPath) -> Any:
        first, first_character = self._count, self._characters
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise RecipeError(
                    f"{self._at(event)}: the alias {quoted('*' + str(event.anchor))} has no anchor before it. "
                    "If it is a glob, put it in quotes."
                )
            value, size, characters = self._anchors[event.anchor]
            self._count += size
            self._characters += characters
            if self._characters > MAX_CHARACTERS:
                raise RecipeError(
                    f"{self._at(event)}: more than the limit of {MAX_CHARACTERS >> 20} MiB of text, with aliases "
                    "expanded. Use fewer aliases."
                )
            _check_limits(self._at(event), len(place), self._count)
            return value
        self._count += 1
        _check_limits(self._at(event), len(place), self._count)
        if event.tag not in (None, "!") and event.tag.rpartition(":")[2] not in _ALLOWED_TAGS:
            raise RecipeError(f"{self._at(event)}: the YAML tag {quoted(event.tag)} is not allowed. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
            self._characters += len(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(place)
        else:
            value = self._mapping(place)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._count - first, self._characters - first_character
        return value

    def _sequence(self, place: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._document.lines[(*place, len(items))] = event.start_mark.line + 1
            items.append(self._value(event, (*place, len(items))))
        return items

    def _mapping(self, place: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._value(event, (*place, "key"))
            if not isinstance(key, str):
                raise RecipeError(f"{self._at(event)}: a key must be text. Put it in single quotes.")
            if key in mapping:
                raise RecipeError(f"{self._at(event)}: duplicate key {quoted(key)}. Keep one of them.")
            self._document.lines[(*place, key)] = event.start_mark.line + 1
            mapping[key] = self._value(next(self._events), (*place, key))
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise RecipeError(f"{self._document.where((*place, '<<'))}: only a mapping can be merged.")
            mapping |= {key: value for key, value in other.items() if key not in mapping}
        return mapping

    def _syntax_error(self, failure: yaml.MarkedYAMLError) -> RecipeError:
        mark = failure.problem_mark or failure.context_mark
        number = mark.line if mark else 0
        lines = self._text.splitlines()
        # The parser notices a no-break space only on the line after it.
        number = next((n for n, line in enumerate(lines[: number + 1]) if paste_artifact(line)), number)
        line = "".join(lines[number : number + 1])
        problem = f"invalid YAML: {failure.problem}. Check the indentation, and put patterns in single quotes."
        if "\t" in line[: len(line) - len(line.lstrip())]:
            problem = "a tab in the indentation, which YAML forbids. Use spaces."
        elif "nesting depth" in (failure.problem or ""):
            problem = f"nested deeper than the limit of {MAX_DEPTH} levels."
        elif "escape" in (failure.problem or ""):
            problem = "an unescaped backslash in double quotes. Use single quotes, or double the backslash."
        elif mark and mark.column > MAX_KEY_LENGTH and line[mark.column : mark.column + 1] == ":":
            problem = f"a key is longer than the limit of {MAX_KEY_LENGTH:,} characters. Split the pattern."
        return RecipeError(f"{self._document.source}, line {number + 1}: {paste_artifact(line) or problem}")
