import random

import pytest

from tests.cli.conftest import mixedq  # noqa: F401
from tests.support.models import write_model


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    chooser = random.Random(0)
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text("".join(chooser.choices([chr(code) for code in range(32, 127)], k=8000)))
    return path


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("dense"), "qwen3", num_hidden_layers=3)


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sparse"), "granitemoe", num_local_experts=4, num_experts_per_tok=2)
