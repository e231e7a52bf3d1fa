"""Texts and chats as a model's tokens."""

from typing import Any

from vllm_mixedq.errors import CheckpointError, quoted
from vllm_mixedq.planner.data.texts import Chat
from vllm_mixedq.planner.model.files import ModelFiles
from vllm_mixedq.utils.formatting import cause_of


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


def chat_tokens(tokenizer: Any, chat: Chat, *, awaits_answer: bool = False) -> list[int]:
    """Return a chat's tokens. Where the model has no chat template, each message follows the name of its role."""
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=awaits_answer)
    else:
        text = "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in chat)
        text += "Assistant:" if awaits_answer else ""
    return text_tokens(tokenizer, text)
