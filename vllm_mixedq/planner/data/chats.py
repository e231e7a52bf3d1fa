"""Chats in OpenAI's, Anthropic's, ShareGPT's and LlamaFactory's formats, as vLLM's server hands them to a template."""

import ast
import json
from dataclasses import dataclass, field
from typing import Any

from vllm_mixedq.errors import quoted
from vllm_mixedq.planner.data.sources import DataError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("gpt", "model", "bot", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "human": "user",
}
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Chat:
    """Messages whose `content` is text, and the tools that they may call."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    where: str = field(default="", compare=False)
    has_lost_media: bool = field(default=False, compare=False)

    @property
    def num_characters(self) -> int:
        extras = [self.tools, *(one.get(key) for one in self.messages for key in ("tool_calls", "reasoning"))]
        return sum(len(one["content"]) for one in self.messages) + sum(len(str(extra)) for extra in extras if extra)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def role_of(message: Message) -> str:
    role = _written_role(message)
    return _ROLES.get(role, role)


def make_chat(written: list[Message], tools: Any, where: str) -> Chat | None:
    """Return the chat, or None if it is blank."""
    messages = [message for one in written for message in _messages(one, where)]
    if not any(one["content"].strip() or one.get("tool_calls") or one.get("reasoning") for one in messages):
        return None
    has_media = any(_is_media(part) for one in written for part in _parts(one))
    return Chat(messages, _tools(tools, where), where, has_media)


def unpacked(value: Any) -> Any:
    """Return the list or mapping that a string spells, as JSON or as pandas writes one in CSV, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def clean(text: str) -> str:
    """Return `text` with plain newlines and no lone surrogates, which JSON allows and no tokenizer takes."""
    return plain_newlines(text).encode(errors="replace").decode()


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _written_role(message: Message) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _content(message: Message) -> Any:
    values = (message.get(key) for key in ("content", "value", "parts", "text", "refusal"))
    return next((value for value in values if value not in (None, "", [])), "")


def _parts(message: Message) -> list[Any]:
    content = _content(message)
    # A tool's result may be any JSON value, and so a list of records that are no parts.
    is_result = role_of(message) == "tool" and not (isinstance(content, list) and all(map(_is_part, content)))
    if is_result or not isinstance(content, list | dict):
        return [content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)]
    return content if isinstance(content, list) else [content]


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and (value.get("type") == "text" or set(value) == {"text"} or _is_media(value))


def _is_media(part: Any) -> bool:
    words = " ".join(map(str, [part.get("type"), *part])) if isinstance(part, dict) else ""
    return any(kind in words for kind in ("image", "audio", "video", "file", "document", "inline"))


def _messages(written: Message, where: str) -> list[Message]:
    """Return one message, after any tool results that its parts hold."""
    message = {key: value for key, value in written.items() if value is not None}
    reasoning = [message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str) and message[key]][:1]
    calls = _listed(message.pop("tool_calls", None) or message.pop("function_call", None))
    texts, results = [], []
    for part in _parts(written):
        if not isinstance(part, dict):
            texts.append(str(part))
        elif part.get("type") in ("thinking", "reasoning"):
            reasoning.append(str(part.get(part["type"]) or part.get("text") or part.get("value") or ""))
        elif part.get("type") in ("tool_use", "tool_call"):
            calls += _listed(part.get("value") or part)
        elif part.get("type") == "tool_result":
            result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content")}
            results += _messages(result, where)
        elif "text" in part or not _is_media(part):
            texts.append(_text_of(part, where))
    for key in ("from", "value", "parts"):
        message.pop(key, None)
    message |= {"role": role_of(written), "content": clean("".join(texts))}
    if _written_role(written) in ("function_call", "tool_call") and all(map(_is_call, _listed(message["content"]))):
        # `value` keeps the text, for a template that has no place for calls.
        calls += _listed(message["content"])
        message |= {"content": "", "value": message["content"]}
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    if reasoning:
        # Templates differ in the name. gpt-oss's reads `thinking`, and refuses it beside both content and calls.
        names = _REASONING_KEYS[:2] if calls and message["content"] else _REASONING_KEYS
        message |= dict.fromkeys(names, clean("".join(reasoning)))
    return results if results and not message["content"] else [*results, message]


def _text_of(part: dict[str, Any], where: str) -> str:
    keys = [key for key in ("text", "value", "refusal") if key in part]
    if not keys and "type" not in part:
        raise DataError(f"{where}: a message's content is {quoted(part, 40)}. It must be text.")
    return next((str(part[key]) for key in keys if part[key]), "")


def _listed(value: Any) -> list[Any]:
    value = unpacked(value) or []
    return [unpacked(item) for item in value] if isinstance(value, list) else [value]


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    if not _is_call(call):
        raise DataError(f"{where}: the tool call {quoted(call, 40)} names no function. Give it a `name`.")
    function = call.get("function", call)
    arguments = unpacked(next((function[k] for k in ("arguments", "input", "args", "parameters") if k in function), {}))
    # As in vLLM's server, arguments that are no JSON object become an empty one.
    arguments = arguments if isinstance(arguments, dict) else {}
    if "function" in call:
        return {**call, "type": "function", "function": {**function, "arguments": arguments}}
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def _tools(written: Any, where: str) -> list[dict[str, Any]] | None:
    """Return tool schemas in OpenAI's format."""
    tools = []
    for tool in _listed(written):
        if not isinstance(tool, dict):
            raise DataError(f"{where}: the tool {quoted(tool, 40)} is no JSON schema. Write it as OpenAI's API does.")
        if _is_call(tool):
            is_wrapped = "function" in tool
            fields = tool["function"] if is_wrapped else {key: value for key, value in tool.items() if key != "type"}
            function = {"parameters" if key == "input_schema" else key: value for key, value in fields.items()}
            if "parameters" in function:
                function["parameters"] = unpacked(function["parameters"])
            tool = (tool if is_wrapped else {"type": "function"}) | {"function": function}
        tools.append(tool)
    return tools or None
