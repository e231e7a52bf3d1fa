"""The prompts from which the model writes its calibration text. The model-written openers are in `openers/`.

An opener is the start of a document, or a list of a chat's turns. In it, `<<topic>>` stands for one of the subjects of
that name (`<<Topic>>` and `<<TOPIC>>` change its case), `<<year>>` for a number, and `<<a|b>>` for each choice in turn.
"""

import contextlib
import functools
import json
import random
import re
from importlib import resources
from typing import Any

import yaml

from vllm_mixedq.planner.data.chats import Chat, Message
from vllm_mixedq.planner.data.tokens import ChatTemplate, plain_text, text_tokens

KINDS = (
    *("encyclopedia", "python", "chat", "manual", "language", "prose", "code", "reasoning"),
    *("manual", "encyclopedia", "conversation", "language", "code", "prose", "tools", "language"),
)
"""The kinds of text, in the order in which samples take them. The first few already cover the main ones."""

_OPENER_FILES = ("prose", "manuals", "code", "languages", "chats")
_NUMBERS = {"year": range(1500, 2024), "day": range(4, 21), "number": range(21, 60)}
_SLOT = re.compile(r"<<([^<>\n]+)>>")
# A prime, so that the document that follows another in a sample has a different opener.
_TURNS_PER_DOCUMENT = 1009
# Mistral's templates want nine letters or digits.
_CALL_ID = "call00001"


def calibration_kind(sample_idx: int) -> str:
    return KINDS[sample_idx % len(KINDS)]


def calibration_prompt(sample_idx: int, document_idx: int = 0) -> str | Chat:
    """Return the prompt of one of a sample's documents. A kind's openers take turns, and so do the subjects."""
    kind = calibration_kind(sample_idx)
    rounds, place = divmod(sample_idx, len(KINDS))
    turn = rounds * KINDS.count(kind) + KINDS[:place].count(kind) + document_idx * _TURNS_PER_DOCUMENT
    openers = _read(*_OPENER_FILES)[kind]
    num_uses, opener_idx = divmod(turn, len(openers))

    def word(slot: re.Match[str]) -> str:
        name = slot[1]
        if "|" in name:
            choices = name.split("|")
            return choices[num_uses % len(choices)]
        words = _NUMBERS.get(name) or _read("subjects")[name.lower()]
        shuffled = random.Random(f"{kind} {name.lower()} {turn // len(words)}").sample(words, len(words))
        text = str(shuffled[turn % len(words)])
        return text.upper() if name.isupper() else text[0].upper() + text[1:] if name.istitle() else text

    def filled(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: filled(value) for key, value in part.items()}
        if isinstance(part, list):
            return [*map(filled, part)]
        return _SLOT.sub(word, part) if isinstance(part, str) else part

    opener = filled(openers[opener_idx])
    return opener if isinstance(opener, str) else _chat(opener)


def calibration_tokens(tokenizer: Any, sample_idx: int, document_idx: int = 0) -> list[int]:
    """Return a prompt's tokens. What a chat template refuses or leaves out is put in words that it does write."""
    prompt = calibration_prompt(sample_idx, document_idx)
    if isinstance(prompt, str):
        return text_tokens(tokenizer, prompt)
    template, thinks = ChatTemplate(tokenizer), calibration_kind(sample_idx) == "reasoning"
    for chat in (prompt, _without_tools(prompt), _without_system(_without_tools(prompt))):
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            if not template.left_out_of(chat):
                return template.tokens(chat, awaits_answer=True, thinks=thinks)
    return text_tokens(tokenizer, plain_text(prompt, awaits_answer=True))


@functools.cache
def _read(*names: str) -> dict[str, list[Any]]:
    folder = resources.files(__package__) / "openers"
    files = (yaml.safe_load((folder / f"{name}.yaml").read_text("utf-8")) for name in names)
    return {key: entries for file in files for key, entries in file.items()}


def _chat(turns: list[dict[str, Any]]) -> Chat:
    messages: list[Message] = []
    tools, name = [], ""
    for ((role, content),) in (turn.items() for turn in turns):
        if role == "tool":
            name, description, types = content
            properties = {key: {"type": type_, "description": f"The {key}."} for key, type_ in types.items()}
            parameters = {"type": "object", "properties": properties, "required": list(types)}
            function = {"name": name, "description": description, "parameters": parameters}
            tools.append({"type": "function", "function": function})
        elif role == "call":
            call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": content}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif role == "result":
            messages.append({"role": "tool", "content": content, "name": name, "tool_call_id": _CALL_ID})
        else:
            messages.append({"role": role, "content": content})
    return Chat(messages, tools or None)


def _without_tools(chat: Chat) -> Chat:
    """Return the chat with its tools in a system message, and its calls and their results as ordinary turns."""
    if not chat.tools:
        return chat
    functions = json.dumps([tool["function"] for tool in chat.tools])
    messages = [{"role": "system", "content": f"To call one of these, reply with JSON: {functions}"}]
    for message in chat.messages:
        if "tool_calls" in message:
            messages.append({"role": "assistant", "content": json.dumps(message["tool_calls"][0]["function"])})
        elif message["role"] == "tool":
            messages.append({"role": "user", "content": f"The function returned: {message['content']}"})
        else:
            messages.append(message)
    return Chat(messages)


def _without_system(chat: Chat) -> Chat:
    """Return the chat with its system message at the start of the user's first."""
    if chat.messages[0]["role"] != "system":
        return chat
    system, first, *rest = chat.messages
    return Chat([{"role": "user", "content": f"{system['content']}\n\n{first['content']}"}, *rest])
