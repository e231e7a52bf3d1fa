"""Every package that is imported is declared, and everything declared is pinned."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DISTRIBUTION_OF = {"yaml": "pyyaml", "pynvml": "nvidia-ml-py", "flashinfer": "flashinfer-python"}
# A server has no extras, so each may be imported only here.
HOME_OF_EXTRA = {
    "plan": "vllm_mixedq/planner/",
    "ray": "vllm_mixedq/host/ray_executor.py",
    "flashinfer": "vllm_mixedq/kernels/autotune/",
}


def names_of(requirements):
    return {re.match(r"[\w.-]+", line)[0].lower().replace("_", "-") for line in requirements}


def imported_distributions(source):
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"vllm_mixedq"}
    return names_of(DISTRIBUTION_OF.get(package, package) for package in packages)


def test_an_import_is_found_wherever_it_stands():
    source = "import os, yaml\ndef f():\n    from compressed_tensors.utils import x\n    from . import y"
    assert imported_distributions(source) == {"pyyaml", "compressed-tensors"}


def test_imports_and_declarations_agree():
    required, imported, undeclared = names_of(PROJECT["dependencies"]), set(), {}
    for path in (ROOT / "vllm_mixedq").rglob("*.py"):
        name, found = path.relative_to(ROOT).as_posix(), imported_distributions(path.read_text())
        optional = [one for extra, home in HOME_OF_EXTRA.items() if name.startswith(home) for one in EXTRAS[extra]]
        imported |= found
        if lacking := found - required - names_of(optional):
            undeclared[name] = lacking
    assert not undeclared, "Declare these in pyproject.toml, and run `make pin`."
    assert required - imported == set()


def test_every_declared_package_is_pinned_by_version():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; .*)?", line)] == []
    declared = [*PROJECT["dependencies"], *(one for extra in EXTRAS.values() for one in extra)]
    assert names_of(declared) - names_of(lines) == set()
