"""Decides whether this machine needs the host platform."""

import importlib
import logging
import os
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

from vllm_mixedq.engine.compat.releases import lacking
from vllm_mixedq.errors import MixedqError, UnsupportedError

PLATFORM_CLASS = "vllm_mixedq.host.platform.HostPlatform"
SWITCH = "MIXEDQ_HOST"
DEVICE_FOLDER = Path("/dev")


def detect() -> str | None:
    """Return the host platform's class name, or None where vLLM has, or ought to have, another platform."""
    # vLLM swallows what a detector raises, so an invalid switch is left to `check_engine_is_wanted`.
    if _switch() == "off" or _has_nvidia_device() or _has_other_plugin() or _has_builtin_platform():
        return None
    try:
        importlib.import_module(PLATFORM_CLASS.rpartition(".")[0])
    except Exception as failure:  # vLLM would import it next, and a failure there ends every `vllm` command
        logging.getLogger("vllm.mixedq.host").warning("vLLM found no accelerator, and %s", lacking(failure))
        return None
    return PLATFORM_CLASS


def check_engine_is_wanted(quantization: str | None) -> None:
    """Refuse an engine that did not ask for this plugin, since it may be missing its GPU."""
    switch = _switch()
    if switch not in ("", "on", "off"):
        raise MixedqError(f"{SWITCH}={os.environ[SWITCH]} is not valid. Set it to on or off, or unset it.")
    if switch != "on" and quantization != "mixedq":
        raise UnsupportedError(
            "vLLM found no accelerator. If this machine should have a GPU, check its driver. "
            f"To run on the CPU instead, pass --quantization mixedq or set {SWITCH}=on."
        )


def _switch() -> str:
    return os.environ.get(SWITCH, "").lower()


def _has_nvidia_device() -> bool:
    # The node outlives a broken driver, which makes vLLM's own probe find nothing.
    return any(DEVICE_FOLDER.glob("nvidia[0-9]*"))


def _has_other_plugin() -> bool:
    plugins = entry_points(group="vllm.platform_plugins")
    return any(plugin.module != __package__ for plugin in plugins)


def _has_builtin_platform() -> bool:
    from vllm.platforms import builtin_platform_plugins

    for probe in builtin_platform_plugins.values():
        # vLLM too reads a probe that raises as "not this platform".
        with suppress(Exception):
            if probe() is not None:
                return True
    return False
