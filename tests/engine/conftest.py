import logging

import pytest

from tests.support.models import write_model

# Neither 128 nor the TP size's share of it divides these, and no matrix is square.
RAGGED = {"hidden_size": 160, "intermediate_size": 416, "num_attention_heads": 4, "head_dim": 48}


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Served by one of vLLM's own classes."""
    return write_model(tmp_path_factory.mktemp("qwen"), "qwen3", **RAGGED)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Served by vLLM's Transformers backend."""
    return write_model(tmp_path_factory.mktemp("llama"), "llama", mlp_bias=True, attention_bias=True, **RAGGED)


@pytest.fixture(params=["qwen", "llama"])
def either_route(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def log(caplog):
    """vLLM's logger does not propagate, and an engine's start resets its handlers. A filter outlives both."""

    def capture(record):
        caplog.handler.handle(record)
        return False

    logger = logging.getLogger("vllm.mixedq")
    logger.addFilter(capture)
    yield caplog
    logger.removeFilter(capture)
