"""vLLM's private names occur only in engine/compat/ and host/patches.py."""

import ast
import re
from collections import namedtuple

import pytest
import torch

from vllm_mixedq.engine.compat.checker.sources import Sources, Symbol, bindings, imported_names
from vllm_mixedq.engine.compat.checker.uses import OUR_PACKAGE

ALLOWED = ("engine/compat/", "host/patches.py")
NOT_VLLMS = {*dir(torch.nn.Module()), *dir(namedtuple("Pair", "")), "_C", "_schema"}
PLANTED = """
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.worker.gpu_worker import Worker
import vllm._cpu_ops

class OurWorker(Worker):
    def _get_sleep_parameters(self, layer):
        self._ours = layer._parameters, layer._k_scale, getattr(layer, "_v_scale", None)
        layer._skip_layerwise_reload = True
        return self._ours, self._discardable_parameters()

class OurExperts(modular_kernel.FusedMoEExpertsModular):
    _supports_activation = None
"""


@pytest.fixture(scope="module")
def sources():
    return Sources()


def private_names(sources, tree, ours):
    """Yield each private name of vLLM's in a file. `ours` holds the members of our classes."""
    imported = {}
    fragments = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import() | ast.ImportFrom():
                imported |= dict(imported_names(node))
                paths = [f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names]
                names = [part for path in paths if path.startswith("vllm.") for part in path.split(".")]
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if node not in fragments:
                names = [name] if name not in ours and name in sources.words else []
            case ast.ClassDef():
                names = {name for name, _ in bindings(node)} & inherited_members(sources, node, imported)
        yield from (name for name in names if re.match("_[A-Za-z]", name) and name not in NOT_VLLMS)


def inherited_members(sources, node, imported):
    members = set()
    for base in node.bases:
        first, dot, rest = ast.unparse(base.value if isinstance(base, ast.Subscript) else base).partition(".")
        if parent := sources.find(f"{imported.get(first, first)}{dot}{rest}"):
            members.update(*(sources.scope(one) for one in sources.lineage(parent) if isinstance(one, Symbol)))
    return members


def members_of(trees):
    classes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return {name for node in classes for name, _ in bindings(node)}


def test_no_other_file_has_a_private_name_of_vllms(sources):
    files = {path.relative_to(OUR_PACKAGE).as_posix(): path for path in OUR_PACKAGE.rglob("*.py")}
    trees = {
        name: ast.parse(path.read_text())
        for name, path in files.items()
        if name.startswith(("engine/", "host/")) and not name.startswith(ALLOWED)
    }
    ours = members_of(trees.values())
    assert {f"{file}: {name}" for file, tree in trees.items() for name in private_names(sources, tree, ours)} == set()


def test_each_way_of_using_a_private_name_is_found(sources):
    tree = ast.parse(PLANTED)
    expected = set(re.findall(r"\b_[a-z]\w+", PLANTED)) - {"_ours", "_parameters"}
    assert len(expected) == 8 and set(private_names(sources, tree, members_of([tree]))) == expected
