"""The check for optional libraries, which planning needs and serving does not."""

import importlib.util

from vllm_mixedq.errors import UnsupportedError


def require(*packages: str) -> None:
    """Raise if any of `packages` is not installed. Call it before long work that will end by importing them."""
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise UnsupportedError(
            f"this command needs {' and '.join(missing)}, which a server does not. "
            f"Run `pip install {' '.join(missing)}`, or install vllm-mixedq with its `plan` extra."
        )
