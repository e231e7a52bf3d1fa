"""The releases of vLLM that the plugin is tested on, and how it treats any other."""

import importlib
import re
from functools import cache

from vllm_mixedq import __version__
from vllm_mixedq.errors import UnsupportedError, printable

TESTED = ("0.35", "0.36")


class UnsupportedReleaseError(UnsupportedError):
    """The installed vLLM lacks something that the plugin needs."""


def installed_version() -> str:
    import vllm

    return str(vllm.__version__)


def is_tested(version: str) -> bool:
    """Say whether a version is of a tested series. A build from vLLM's main branch, such as 0.36.1rc1.dev7, is not."""
    series = re.match(r"\d+\.\d+", version)
    return series is not None and series[0] in TESTED and "dev" not in version.partition("+")[0]


def lacking(what: object) -> UnsupportedReleaseError:
    """Return the error for a release that lacks `what`: a name, or the exception that its absence raised."""
    return UnsupportedReleaseError(
        f"vllm_mixedq {__version__} cannot run on vLLM {installed_version()}, which lacks what it needs: "
        f"{printable(str(what))}. Upgrade vllm-mixedq, or install 'vllm=={TESTED[-1]}.*'."
    )


@cache
def check_release() -> None:
    """Refuse a release that lacks a hook, and warn of one that is merely untested. Only a mixedq model calls this."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.logger import init_logger

    from vllm_mixedq.engine.compat.checker.hooks import missing_hooks
    from vllm_mixedq.engine.compat.checker.sources import Sources

    if is_tested(installed_version()):
        return
    if missing := missing_hooks(Sources()):
        raise lacking("; ".join(map(str, missing)))
    try:
        for module in ("methods", "whole_model"):
            importlib.import_module(f"vllm_mixedq.engine.{module}")
    except (ImportError, AttributeError) as failure:
        raise lacking(failure) from failure
    # A worker reads a draft's config while it builds the model, and the front end has already warned.
    if get_current_vllm_config_or_none() is None:
        init_logger("vllm.mixedq").warning(
            "vllm_mixedq %s is tested on vLLM %s, and this is vLLM %s. It has the hooks that mixedq needs. "
            "For a fuller check, run: python -m vllm_mixedq.engine.compat",
            __version__,
            " and ".join(TESTED),
            installed_version(),
        )
