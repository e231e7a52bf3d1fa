"""The environment of every test. vLLM reads it on import, so it is set here rather than in a fixture."""

import atexit
import os
import shutil
import tempfile

# These need a GPU, and run only when they are named, as `make test-gpu` does.
collect_ignore = ["gpu"]

_cache_root = tempfile.mkdtemp(prefix="mixedq-tests-")
atexit.register(shutil.rmtree, _cache_root, ignore_errors=True)

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CACHE_ROOT=_cache_root,
    # Tiny models gain nothing from threads that spin, and on a busy machine they lose a factor of ten.
    OMP_WAIT_POLICY="PASSIVE",
    # Unquantized engines are the baseline of many tests.
    MIXEDQ_HOST="on",
)
