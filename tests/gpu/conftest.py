"""These tests start the real engine on a GPU. `make test-gpu` runs them, and the usual suites do not."""

import pytest
import torch

_ROWS = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run on the CPU, which proves only the tests' own code")


@pytest.fixture(scope="session", autouse=True)
def is_rehearsal(request):
    is_rehearsal, has_gpu = request.config.getoption("rehearse"), bool(torch.version.cuda and torch.cuda.is_available())
    if is_rehearsal and has_gpu:
        pytest.exit("--rehearse is for a machine with no GPU. Leave it out.", pytest.ExitCode.USAGE_ERROR)
    if not is_rehearsal and not has_gpu:
        message = "torch sees no NVIDIA GPU, so nothing was tested. `make test` runs what needs none."
        pytest.exit(message, pytest.ExitCode.USAGE_ERROR)
    return is_rehearsal


@pytest.fixture
def add_row(request):
    """Return a function that adds a line to the table at the end."""
    return request.config.stash.setdefault(_ROWS, []).append


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(_ROWS, []):
        terminalreporter.section("mixedq beside stock vLLM")
        terminalreporter.line("\n".join(rows))
