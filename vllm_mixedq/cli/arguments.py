"""The flags that `plan`, `eval` and `quantize` share."""

import argparse
from typing import Any


def add_text_arguments(parser: argparse.ArgumentParser, verb: str, windows: int, length: int) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", help="text, JSON Lines, chats or Parquet; by default the model writes its own")
    add("--windows", metavar="N", type=int, help=f"windows of text to {verb} on (default {windows})")
    add("--length", metavar="N", type=int, help=f"tokens in a window (default {length})")


def given(options: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """The flags are named as the API's arguments are, and it has the defaults."""
    return {
        name: value for name, value in vars(options).items() if value is not None and name not in ("run", *left_out)
    }
