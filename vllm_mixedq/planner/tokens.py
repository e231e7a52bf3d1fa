"""Texts and chats as a model's tokens."""

from typing import Any

from vllm_mixedq.planner.texts import Chat


def text_tokens(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def start_tokens(tokenizer: Any) -> list[int]:
    """Return the token that the model expects first, if it expects one."""
    first = tokenizer.encode("a")[:1]
    return first if first == [tokenizer.bos_token_id] else []


def chat_tokens(tokenizer: Any, chat: Chat, *, awaits_answer: bool = False) -> list[int]:
    """A model with no chat template reads each message after its role."""
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=awaits_answer)
    else:
        text = "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in chat)
        text += "Assistant:" * awaits_answer
    return text_tokens(tokenizer, text)
