"""Carries facts from vLLM's workers to its API server, for models that ask for mixedq.

vLLM's own extension points do not fit. A stat-logger plugin turns on statistics for every model, an endpoint plugin
loads only when VLLM_PLUGINS names it, and a worker has room for one extension class, which is the user's.
"""

import sys
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

_API_SERVER = "vllm.entrypoints.launchers.api_server.entry"


def add_worker_method(method: Callable[[Any], object]) -> None:
    """Let `collective_rpc` call this by its name. An API server may not send a function itself."""
    from vllm.v1.worker.worker_base import WorkerBase

    setattr(WorkerBase, method.__name__, method)


def before_serving(callback: Callable[[Any], Awaitable[None]]) -> None:
    """In an API server's process, await `callback(engine_client)` once the engines are up."""
    if _API_SERVER not in sys.modules:
        return
    from vllm.entrypoints.launchers.api_server import entry

    build_and_serve = entry.build_and_serve
    if getattr(build_and_serve, "mixedq_callback", None) is callback:
        return

    @wraps(build_and_serve)
    async def wrapper(engine_client: Any, *arguments: Any, **options: Any) -> Any:
        await callback(engine_client)
        return await build_and_serve(engine_client, *arguments, **options)

    vars(wrapper)["mixedq_callback"] = callback
    entry.build_and_serve = wrapper
