"""Find the text, the chat or the token ids among a record's fields."""

import re
from array import array
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.errors import quoted
from vllm_mixedq.planner.data.chats import Chat, Message, clean, is_chat, is_message, make_chat, role_of, unpacked
from vllm_mixedq.planner.data.sources import DataError

_CHAT_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEYS = ("text", "content", "document", "article")
_QUESTION_KEYS = ("instruction", "prompt", "question", "problem", "query", "input")
_ANSWER_KEYS = ("output", "completion", "response", "solution", "answer")
_ID_KEYS = ("input_ids", "token_ids", "prompt_token_ids")
_SYSTEM_KEYS = ("system", "system_prompt")
_REASONING_KEYS = ("reasoning", "reasoning_content")
_TOOL_KEYS = ("tools", "functions")
_REQUEST_KEYS = ("request", "body")

MAIN_KEYS = frozenset((*_CHAT_KEYS, *_TEXT_KEYS, *_QUESTION_KEYS, *_ID_KEYS, "request", "code", "chosen"))
"""A record needs one of these."""
KNOWN_KEYS = MAIN_KEYS.union(
    _ANSWER_KEYS, _SYSTEM_KEYS, _REASONING_KEYS, _TOOL_KEYS, _REQUEST_KEYS, ("context", "history", "attention_mask")
)

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_LABEL = re.compile(r"[\w.-]{1,32}")

Record = tuple[str, Any]
"""A value as a file holds it, after its place for messages."""


@dataclass(frozen=True)
class TokenIds:
    """A document that is already tokenized, without its padding."""

    ids: "array[int]"
    where: str = field(default="", compare=False)


Document = str | Chat | TokenIds


def key_of(name: object) -> str:
    """Return a field's name as it is looked up."""
    return str(name).strip().lower()


def read_record(record: Any, where: str) -> tuple[Document | None, list[str]]:
    """Return a record's document, or None if it is blank, and the fields that went into it."""
    if isinstance(record, dict):
        fields = _Fields(record, where)
        return fields.document(), fields.read
    if record is None or isinstance(record, str):
        return clean(record) if record and record.strip() else None, []
    if is_chat(record):
        return make_chat(record, None, where), []
    if is_ids(record):
        return _token_ids(record, None, where), []
    raise DataError(f'{where}: {quoted(record, 40)} is no text or chat. Write {{"text": "..."}}.')


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


class _Fields:
    """A record's fields that are not blank, and which of them have been read."""

    def __init__(self, record: dict[str, Any], where: str) -> None:
        self._record, self._where = record, where
        self._values = {key_of(key): value for key, value in record.items() if not _is_blank(value)}
        self.read: list[str] = []
        for key in _REQUEST_KEYS:  # a gateway's log, or a batch file
            request = unpacked(self._values.get(key))
            if isinstance(request, dict) and not self._present(*_CHAT_KEYS, *_TEXT_KEYS, *_QUESTION_KEYS):
                self._take(key)
                self._values |= _Fields(request, where)._values

    def document(self) -> Document | None:
        for key in self._present(*_CHAT_KEYS):
            written = unpacked(self._take(key))
            if is_chat(written := _as_rows(written)):
                return self._chat(written)
            if isinstance(written, str) and written.lstrip().startswith("[{"):
                raise DataError(
                    f"{self._where}: '{key}' is {quoted(written, 40)}, which is not JSON. Write it as JSON."
                )
            return read_record(written, f"{self._where}, '{key}'")[0]
        for key in self._present(*_TEXT_KEYS):
            return read_record(self._take(key), f"{self._where}, '{key}'")[0]
        has_question, has_answer = self._present(*_QUESTION_KEYS), self._present(*_ANSWER_KEYS, "chosen")
        if not (has_question and has_answer) and self._has_program():
            return clean(self._take("code"))
        if question := self._question():
            chat = self._chat(question)
            is_text = chat is not None and len(chat.messages) == 1 and not chat.tools and not self._has_chat_prompt()
            return chat.messages[0]["content"] if chat and is_text else chat
        if self._present("chosen"):
            chosen = unpacked(self._take("chosen"))
            return self._chat(chosen) if is_chat(chosen) else read_record(self._values["chosen"], self._where)[0]
        for key in self._present(*_ID_KEYS):
            return _token_ids(unpacked(self._take(key)), unpacked(self._first("attention_mask")), self._where)
        main_keys = MAIN_KEYS.intersection(map(key_of, self._record))
        if main_keys and not self._present(*main_keys):
            return None
        raise DataError(
            f"{self._where}: no field holds a text or a chat; it has {quoted(', '.join(map(str, self._record)))}. "
            "Name the field `text`, `messages` or `input_ids`."
        )

    def _present(self, *keys: str) -> list[str]:
        return [key for key in keys if key in self._values]

    def _take(self, key: str) -> Any:
        self.read.append(key)
        return self._values[key]

    def _first(self, *keys: str) -> Any:
        return next((self._take(key) for key in self._present(*keys)), None)

    def _joined(self, *keys: str) -> str:
        plain = [key for key in self._present(*keys) if isinstance(self._values[key], str | int | float)]
        return "\n\n".join(str(self._take(key)) for key in plain)

    def _has_program(self) -> bool:
        """Return whether `code` is a program, and not a label such as a language's or an HTTP status."""
        code = self._values.get("code")
        return isinstance(code, str) and (len(self._values) == 1 or not _LABEL.fullmatch(code))

    def _has_chat_prompt(self) -> bool:
        return any(_turns(unpacked(self._values[key])) for key in self._present(*_QUESTION_KEYS))

    def _question(self) -> list[Message]:
        for key in self._present(*_QUESTION_KEYS):
            if written := _turns(unpacked(self._values[key])):
                self._take(key)
                return written
        question = self._joined(*_QUESTION_KEYS)
        if question and self._present(*_ANSWER_KEYS) and (context := self._joined("context")):
            question += f"\n\n{context}"
        return [{"role": "user", "content": question}] if question else []

    def _answer(self) -> list[Message]:
        for key in self._present(*_ANSWER_KEYS, "chosen"):
            if messages := _response_messages(unpacked(self._values[key])):
                self._take(key)
                return messages
        if answer := self._joined(*_ANSWER_KEYS) or self._joined("chosen"):
            # A word or two there is a switch, as in Llama-Nemotron's "on".
            keys = [key for key in self._present(*_REASONING_KEYS) if not _LABEL.fullmatch(str(self._values[key]))]
            return [{"role": "assistant", "content": answer, "reasoning": self._joined(*keys[:1]) or None}]
        return []

    def _history(self) -> list[Message]:
        history = unpacked(self._first("history")) or []
        if is_chat(history):
            return history
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            self.read.remove("history")
            return []
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]

    def _chat(self, messages: list[Message]) -> Chat | None:
        """Return the messages with the system prompt, history, answer and tools that lie beside them."""
        if not messages:
            return None
        if role_of(messages[-1]) != "assistant":
            answer = self._answer()
            # In preference data, the answer may repeat the whole chat.
            repeats = len(answer) > 1 and role_of(answer[0]) in ("system", "user")
            messages = answer if repeats else [*messages, *answer]
        if role_of(messages[0]) not in ("system", "developer"):
            messages = [*self._history(), *messages]
        if role_of(messages[0]) not in ("system", "developer") and (system := self._first(*_SYSTEM_KEYS)):
            messages = [{"role": "system", "content": system}, *messages]
        return make_chat(messages, self._first(*_TOOL_KEYS), self._where)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value in ([], {})


def _as_rows(chat: Any) -> Any:
    """Return a chat as a list of messages, if it is stored as a list for each field or each message is JSON text."""
    if is_message(chat) and all(isinstance(column, list) for column in chat.values()):
        return [dict(zip(chat, row, strict=False)) for row in zip(*chat.values(), strict=False)]
    return [unpacked(message) for message in chat] if isinstance(chat, list) else chat


def _response_messages(response: Any) -> list[Message]:
    """Return the messages of an answer that is a message, a list of them, or a server's whole response."""
    if isinstance(response, dict) and isinstance(choices := response.get("choices"), list) and choices:
        response = choices[0]
        if isinstance(response, dict) and "message" not in response and "text" in response:
            return [{"role": "assistant", "content": response["text"]}]
    if isinstance(response, dict) and not is_message(response):
        inner = response.get("message") or response.get("body")
        return _response_messages(inner) if isinstance(inner, dict) else []
    return _turns(response if isinstance(response, list) else [response])


def _turns(value: Any) -> list[Message]:
    """Return `value` if it is a list of messages. A question or an answer may be other JSON with a `from` in it."""
    return value if is_chat(value) and all(role_of(message) in _USUAL_ROLES for message in value) else []


def _token_ids(ids: Any, mask: Any, where: str) -> TokenIds | None:
    ids, mask = _flat(ids), _flat(mask)
    if not is_ids(ids):
        raise DataError(f"{where}: the token ids are {quoted(ids, 40)}. They must be a list of whole numbers.")
    if mask is not None:
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise DataError(f"{where}: `attention_mask` is not as long as the token ids. Tokenize the text again.")
        ids = [token for token, is_kept in zip(ids, mask, strict=True) if is_kept]
    try:
        return TokenIds(array("i", ids), where) if ids else None
    except OverflowError:
        raise DataError(f"{where}: {max(ids, key=abs)} is no token id. Tokenize the text again.") from None


def _flat(value: Any) -> Any:
    """Return a tokenizer's batch of rows as one row."""
    is_batch = isinstance(value, list) and all(isinstance(row, list) for row in value)
    return [item for row in value for item in row] if is_batch else value
