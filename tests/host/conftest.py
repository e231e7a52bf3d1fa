import pytest

from tests.support.models import write_model


@pytest.fixture(scope="package", autouse=True)
def _needs_the_host_platform():
    from vllm.platforms import current_platform

    if type(current_platform).__name__ != "HostPlatform":
        pytest.skip("vLLM has a platform of its own on this machine")


@pytest.fixture(scope="package")
def qwen3(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("qwen3"))
