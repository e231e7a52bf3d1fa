"""What a long command tells its user while it runs."""

import logging
from collections.abc import Callable

_logger = logging.getLogger("vllm.mixedq")


class Messages:
    """Passes each note and warning on at once, to `say` or else to the log, and keeps the warnings for the result."""

    def __init__(self, say: Callable[[str], None] | None) -> None:
        self._say = say
        self._warnings: dict[str, None] = {}

    def say(self, text: str) -> None:
        (self._say or _logger.info)(text)

    def warn(self, *texts: str) -> None:
        """Give each warning that has not been given yet."""
        for text in texts:
            if text not in self._warnings:
                self._warnings[text] = None
                if self._say is None:
                    _logger.warning("%s", text)
                else:
                    self._say(f"warning: {text}")

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)
