"""Texts and chats as a model's tokens."""

import functools
import json
import re
from typing import Any

from vllm_mixedq.errors import CheckpointError, quoted
from vllm_mixedq.planner.data.chats import Chat, Message
from vllm_mixedq.planner.model.source.files import ModelFiles
from vllm_mixedq.utils.formatting import cause_of

_PROBE = "probe0text"
# Qwen's and GLM's name for it, and Granite's and DeepSeek's.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# The shortest chat in which a role is in its usual place. Any other role follows the assistant.
_PROBE_ROLES = {
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant"),
}


def load_tokenizer(files: ModelFiles) -> Any:
    """Return the model's tokenizer. A hub model's is that of the same commit as its weights."""
    from transformers import AutoTokenizer

    try:
        # By its id, since a cache that holds the weights may lack the tokenizer.
        tokenizer = AutoTokenizer.from_pretrained(
            files.source, revision=files.commit, trust_remote_code=files.trust_remote_code
        )
        # With no files, some classes make a tokenizer that knows only its special tokens.
        if text_tokens(tokenizer, "a"):
            return tokenizer
        cause = "its files are missing"
    except (OSError, ValueError) as failure:
        cause = cause_of(failure)
    raise CheckpointError(
        f"cannot load the tokenizer of {quoted(files.source)} ({cause}). Restore the model's own files."
    )


def text_tokens(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def start_tokens(tokenizer: Any) -> list[int]:
    """Return the token that the model expects first, if it expects one."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def chat_tokens(tokenizer: Any, messages: list[Message], *, awaits_answer: bool = False) -> list[int]:
    return ChatTemplate(tokenizer).tokens(Chat(messages), awaits_answer=awaits_answer)


class ChatTemplate:
    """A model's chat template. Where it has none, each message follows the name of its role."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_dropped: dict[str, bool] = {}

    def tokens(self, chat: Chat, *, awaits_answer: bool = False, thinks: bool | None = None) -> list[int]:
        """Return a chat's tokens. `thinks` turns a thinking mode on or off, where the template has one."""
        if self._tokenizer.chat_template:
            switches = {} if thinks is None else dict.fromkeys(_THINKING_SWITCHES, thinks)
            text = self._tokenizer.apply_chat_template(
                self._adapted(chat), tools=chat.tools, tokenize=False, add_generation_prompt=awaits_answer, **switches
            )
        else:
            text = plain_text(chat, awaits_answer=awaits_answer)
        # A tool call may hold a lone surrogate, as any JSON may.
        return text_tokens(self._tokenizer, text.encode(errors="replace").decode())

    def left_out_of(self, chat: Chat) -> list[str]:
        """Return the parts of a chat that the template does not write."""
        if not self._tokenizer.chat_template:
            return []
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        has_calls = any("tool_calls" in message and "value" not in message for message in chat.messages)
        has_reasoning = any("reasoning" in message for message in chat.messages)
        is_lost = {
            "tools": chat.tools and "tools" not in source,
            "tool calls": has_calls and "tool_calls" not in source,
            "reasoning": has_reasoning and not re.search(r"reasoning|\bthinking", source),
        }
        is_lost |= {f"{quoted(one['role'])} messages": self._drops(one["role"]) for one in self._adapted(chat)}
        return [part for part in is_lost if is_lost[part]]

    def _adapted(self, chat: Chat) -> list[Message]:
        source = self._tokenizer.get_chat_template(tools=chat.tools)
        messages = [dict(message) for message in chat.messages]
        for message in messages:
            if message["role"] == "developer" and not re.search(r"[\"']developer[\"']", source):  # as vLLM does
                message["role"] = "system"
            if "value" in message and "tool_calls" not in source:
                message["content"] = message["value"]
            if self._needs_parts:
                message["content"] = _as_parts(message["content"])
        return messages

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """True if the template writes only content that is a list of parts, as some multimodal models' do."""
        as_text, as_parts = ([{"role": "user", "content": one}] for one in (_PROBE, _as_parts(_PROBE)))
        return not self._writes(as_text) and bool(self._writes(as_parts))

    def _drops(self, role: str) -> bool:
        """Return whether the template passes over the messages of a role in silence."""
        if role not in self._is_dropped:
            roles = _PROBE_ROLES.get(role, ("user", "assistant", role))
            probe = Chat([{"role": one, "content": _PROBE if one == role else "a"} for one in roles])
            self._is_dropped[role] = self._writes(self._adapted(probe)) is False
        return self._is_dropped[role]

    def _writes(self, messages: list[Message]) -> bool | None:
        """Return whether the probe is in the template's output, or None if the template refuses the messages."""
        try:
            return _PROBE in self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return None


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def plain_text(chat: Chat, *, awaits_answer: bool) -> str:
    """Return a chat with each message after the name of its role."""
    turns = [f"Tools: {json.dumps(chat.tools, ensure_ascii=False, default=str)}"] if chat.tools else []
    for message in chat.messages:
        calls = [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())
        ]
        pieces = [str(message.get("reasoning") or ""), message["content"], *calls]
        turns.append(f"{message['role'].title()}: " + "\n".join(filter(None, pieces)))
    return "".join(f"{turn}\n\n" for turn in turns) + ("Assistant:" if awaits_answer else "")
