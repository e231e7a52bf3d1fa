"""Building, installing and importing."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import QUESTION, SMOLLM2, mixedq_gauges, running_server, user_environment
from vllm_mixedq.schemes.targets import KNOWN_SMS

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
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", "Makefile"):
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
    # With a checkout on PYTHONPATH, pip would take the package for installed.
    flags = ["--no-deps", "--no-build-isolation", "--no-index"]
    run(python, "-m", "pip", "install", *flags, requirement, env=user_environment())
    return folder / "bin"


def test_importing_and_registering_are_light():
    check = """
import sys, vllm_mixedq
assert not {"torch", "vllm"} & set(sys.modules)
vllm_mixedq.register(), vllm_mixedq.register()
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
assert QUANTIZATION_METHODS.count("mixedq") == 1
assert get_quantization_config("mixedq").override_quantization_method({"quant_method": "fp8"}, None) is None
heavy = ("vllm_mixedq.kernels", "vllm_mixedq.recipes", "vllm_mixedq.engine.metrics")
print([name for name in sys.modules if name.startswith(heavy)])
"""
    assert run(sys.executable, "-c", check).stdout.splitlines()[-1] == "[]"


@pytest.mark.slow
def test_it_installs_with_no_compiler_and_says_what_it_lacks(source, tmp_path):
    bin_folder = install(tmp_path, build_wheel(source, CXX="no-such-compiler"))
    result = run(bin_folder / "python", "-c", PROBE, cwd=tmp_path, env=user_environment())
    assert str(bin_folder.parent) in result.stdout and "reference torch.Size([8])" in result.stdout
    assert "kernel cpu" in result.stderr and "no-such-compiler" in result.stderr


def test_make_wheel_names_every_sm():
    (line,) = re.findall(r"^WHEEL_SMS \?= (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert tuple(int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", line)) == KNOWN_SMS


@pytest.mark.parametrize(
    ("compiler", "sms", "reason"),
    [
        ("no-such-compiler", "8.9", "_cpu is required, and it was not built, because no-such-compiler does not run"),
        ("true", "99.0", "_cuda is required, and it was not built, because no nvcc was found"),
        ("true", "8.9 99.0", "does not compile for SM990"),
    ],
)
def test_a_wheel_that_requires_its_kernels_is_not_built_without_one(tmp_path, compiler, sms, reason):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho sm_89\n")
    nvcc.chmod(0o755)
    settings = {"CXX": compiler, "CUDA_HOME": str(tmp_path), "TORCH_CUDA_ARCH_LIST": sms, "MIXEDQ_REQUIRE_KERNELS": "1"}
    command = [sys.executable, ROOT / "setup.py", "bdist_wheel"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode and reason in result.stderr and not list(tmp_path.rglob("*.whl"))


def check_that_it_serves_with_no_compiler(bin_folder, tmp_path):
    python, options = bin_folder / "python", {"cwd": tmp_path, "env": user_environment(PATH=str(bin_folder))}
    module, kernel = run(python, "-c", PROBE, **options).stdout.split()[:2]
    assert Path(module).is_relative_to(bin_folder.parent) and kernel == "cpu"
    with running_server(SMOLLM2, [], tmp_path / "log", python, **options) as client:
        reply = client.chat.completions.create(model=SMOLLM2, messages=QUESTION, temperature=0, max_tokens=12)
        kernels = {labels["kernel"]: count for labels, count in mixedq_gauges(client)["kernel_layers"]}
    assert "Paris" in reply.choices[0].message.content and kernels["cpu"] == 120


@pytest.mark.slow
def test_the_manylinux_wheel_has_both_libraries_and_serves(source, tmp_path):
    """One SM stands for all here. `test_cuda_build.py` compiles the rest."""
    tools = Path(sys.executable).parent
    run("make", "wheel", "WHEEL_SMS=7.5", f"WHEEL_BIN={tools}", cwd=source, env=user_environment())
    (wheel,) = (source / "dist").iterdir()
    assert "-py3-none-manylinux" in wheel.name
    bin_folder = install(tmp_path, wheel)
    shutil.rmtree(source)
    (library,) = bin_folder.parent.glob("lib/python*/site-packages/vllm_mixedq/kernels/_cuda.so")
    assert ctypes.CDLL(str(library)).mixedq_cuda_runs_on(75)
    check_that_it_serves_with_no_compiler(bin_folder, tmp_path)


@pytest.mark.slow
def test_an_install_from_git_serves(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=source)
    bin_folder = install(tmp_path, f"git+file://{source}")
    shutil.rmtree(source)
    check_that_it_serves_with_no_compiler(bin_folder, tmp_path)
