"""Keep the libraries' own output out of a command's."""

import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the libraries' logs, and send what they print to standard error, since vLLM logs to standard output."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
    # Importing vLLM makes millions of objects that all live on, and collecting among them takes seconds.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        gc.set_threshold(*thresholds)
