"""Building, installing and importing."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import QUESTION, SMOLLM2, running_server, user_environment

ROOT = Path(__file__).parents[1]
PROBE = """
import torch, vllm_mixedq
layer = vllm_mixedq.quantize_linear(torch.nn.Linear(8, 8))
print(vllm_mixedq.__file__, layer.kernel, layer(torch.ones(8)).shape)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    """The files that a build needs, with nothing built."""
    copy = tmp_path / "source"
    for folder in ("vllm_mixedq", "csrc"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "*.failed", "__pycache__"))
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


def build_wheel(source, **environment):
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    run(sys.executable, "-c", build, cwd=source, env=os.environ | environment)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def install(tmp_path, requirement):
    """Return the `bin` of a new environment that has the package, and borrows this one's dependencies."""
    folder = tmp_path / "environment"
    venv.create(folder, with_pip=True)
    python = folder / "bin/python"
    run(python, "-m", "pip", "uninstall", "-y", "setuptools")
    (site,) = folder.glob("lib/python*/site-packages")
    for borrowed in Path(sysconfig.get_path("purelib")).iterdir():
        if "mixedq" not in borrowed.name and not (site / borrowed.name).exists():
            (site / borrowed.name).symlink_to(borrowed)
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", requirement)
    return folder / "bin"


def test_importing_and_registering_are_light():
    check = """
import sys, vllm_mixedq
assert not {"torch", "vllm"} & set(sys.modules)
vllm_mixedq.register(), vllm_mixedq.register()
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
assert QUANTIZATION_METHODS.count("mixedq") == 1
assert get_quantization_config("mixedq").override_quantization_method({"quant_method": "fp8"}, None) is None
print([name for name in sys.modules if name.startswith(("vllm_mixedq.kernels", "vllm_mixedq.recipes"))])
"""
    assert run(sys.executable, "-c", check).stdout.splitlines()[-1] == "[]"


def test_it_installs_with_no_compiler_and_says_what_it_lacks(source, tmp_path):
    bin_folder = install(tmp_path, build_wheel(source, CXX="no-such-compiler"))
    result = run(bin_folder / "python", "-c", PROBE, cwd=tmp_path, env=user_environment())
    assert str(bin_folder.parent) in result.stdout and "reference torch.Size([8])" in result.stdout
    assert "kernel cpu" in result.stderr and "no-such-compiler" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves(source, tmp_path, kind):
    if kind == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *command, cwd=source)
    python = install(tmp_path, build_wheel(source) if kind == "wheel" else f"git+file://{source}") / "python"
    shutil.rmtree(source)
    assert " cpu " in run(python, "-c", PROBE, cwd=tmp_path, env=user_environment()).stdout
    with running_server(SMOLLM2, [], tmp_path / "log", python, cwd=tmp_path) as client:
        reply = client.chat.completions.create(model=SMOLLM2, messages=QUESTION, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
