"""Finds where the plugin's source uses something that a vLLM release does not have."""

import ast
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_mixedq.engine.compat.checker.hooks import missing_hooks
from vllm_mixedq.engine.compat.checker.signatures import why_call_fails, why_override_fails
from vllm_mixedq.engine.compat.checker.sources import (
    PACKAGE,
    Function,
    MissingNameError,
    Sources,
    Symbol,
    annotated_class,
    bindings,
    decorators,
    imported_names,
    instance_of,
)

OUR_PACKAGE = Path(__file__).parents[3]
_FOLDERS_THAT_USE_VLLM = ("engine", "host")
_TAKE_A_MEMBERS_NAME = ("getattr", "_replace")
# Methods of our subclasses that are meant for callers outside both packages.
_CALLED_FROM_OUTSIDE = {"dequantize_expert"}


class Incompatibility(NamedTuple):
    """A line of ours that a release of vLLM would break."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.text}"


class _Untyped:
    """A value annotated `Any`, or an attribute of one. In these folders, that is nearly always vLLM's."""


_UNTYPED = _Untyped()
Inferred = Symbol | _Untyped | None


def find_problems(sources: Sources, package: Path = OUR_PACKAGE) -> list[Incompatibility]:
    """Return the imports, attributes, patches, calls, overrides and hooks that do not fit the release."""
    trees = {file: ast.parse(file.read_text(encoding="utf-8")) for file in package.rglob("*.py")}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    defined = {name for node in nodes if isinstance(node, ast.ClassDef) for name, _ in bindings(node)}
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}
    problems = {
        Incompatibility(f"{package.name}/engine/compat/checker/hooks.py", 1, f"no {hook}")
        for hook in missing_hooks(sources)
    }
    for file, tree in trees.items():
        if file.relative_to(package).parts[0] in _FOLDERS_THAT_USE_VLLM:
            checker = _FileChecker(sources, tree, defined, read | _CALLED_FROM_OUTSIDE)
            checker.visit(tree)
            problems |= {Incompatibility(str(file.relative_to(package.parent)), *found) for found in checker.found}
    return sorted(problems)


class _FileChecker(ast.NodeVisitor):
    """Checks one of our files. The visitor of an expression returns what it has inferred of the value."""

    def __init__(self, sources: Sources, tree: ast.Module, defined: set[str], read: set[str]) -> None:
        """`defined` holds the members of all our classes, and `read` every attribute that our code reads."""
        self.found: list[tuple[int, str]] = []
        self._sources, self._defined, self._read = sources, defined, read
        self._names: dict[str, Inferred] = {}
        self._bases: list[Symbol] = []
        self._optional = set(_tested_names(tree))
        self._is_guarded = False
        self._assigned = {
            node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias, (name, dotted) in zip(node.names, imported_names(node), strict=True):
            if dotted.partition(".")[0] == PACKAGE:
                if isinstance(node, ast.Import):
                    self._look_up(node, self._sources.find, alias.name)
                self._names[name] = self._look_up(node, self._sources.find, dotted)

    visit_ImportFrom = visit_Import

    def visit_Try(self, node: ast.Try) -> None:
        # Code that catches a missing name is ready for it.
        caught = " ".join(ast.unparse(handler.type) for handler in node.handlers if handler.type)
        was_guarded = self._is_guarded
        self._is_guarded |= any(name in caught for name in ("ImportError", "ModuleNotFoundError", "AttributeError"))
        self.generic_visit(node)
        self._is_guarded = was_guarded

    def visit_If(self, node: ast.If) -> None:
        if ast.unparse(node.test) != "TYPE_CHECKING":
            self.generic_visit(node)
            return
        # These imports never run, so a release can lack them. mypy checks them against the installed one.
        was_guarded, self._is_guarded = self._is_guarded, True
        for statement in node.body:
            self.visit(statement)
        self._is_guarded = was_guarded
        for statement in node.orelse:
            self.visit(statement)

    def visit_Name(self, node: ast.Name) -> Inferred:
        if isinstance(node.ctx, ast.Store):
            self._names.pop(node.id, None)
        return self._names.get(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        for target in node.targets:
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(target.elts, node.value.elts, strict=False))
            for name, value in [(name, self.visit(expression)) for name, expression in pairs]:
                self.visit(name)
                if isinstance(name, ast.Name):
                    self._names[name.id] = value

    def visit_Attribute(self, node: ast.Attribute) -> Inferred:
        owner = self.visit(node.value)
        if self._bases and ast.unparse(node.value) in ("self", "cls", "super()"):
            return self._inherited(node)
        if isinstance(owner, Symbol) and owner.is_instance:
            return self._of_instance(node, owner)
        if isinstance(owner, Symbol):
            return self._look_up(node, self._sources.member, owner, node.attr)
        if owner is _UNTYPED or (node.attr.startswith("_") and not node.attr.startswith("__")):
            self._require_word(node, node.attr)
        return owner

    def visit_Call(self, node: ast.Call) -> Inferred:
        callee = self.visit(node.func)
        values = [self.visit(argument) for argument in (*node.args, *node.keywords)]
        match node:
            case ast.Call(func=ast.Name(id=function), args=[_, ast.Constant(value=str(name)), *rest]):
                has_default = function == "getattr" and rest
                if function in _TAKE_A_MEMBERS_NAME and not has_default and isinstance(values[0], Symbol):
                    return self._look_up(node, self._sources.member, values[0], name)
                if function in _TAKE_A_MEMBERS_NAME and not has_default and name.startswith("_"):
                    self._require_word(node, name)
        if not isinstance(callee, Symbol):
            return None
        if reason := why_call_fails(self._sources, callee, node):
            self._report(node, f"the call of {callee.name} fails: {reason}")
        if isinstance(callee.node, Function):
            return self._sources.instance_for(callee.node.returns, callee.module)
        return None if callee.is_instance else instance_of(callee)

    def visit_FunctionDef(self, node: Function) -> None:
        outer = dict(self._names)
        for argument in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            named = annotated_class(argument.annotation)
            is_any = isinstance(named, ast.Name) and named.id == "Any"
            self._names[argument.arg] = _UNTYPED if is_any else instance_of(self.visit(named) if named else None)
        self.generic_visit(node)
        self._names = outer

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer = self._bases
        values = [self.visit(base.value if isinstance(base, ast.Subscript) else base) for base in node.bases]
        self._bases = [base for value in values if (base := instance_of(value))]
        if self._bases:
            self._check_overrides(node, has_other_bases=len(self._bases) < len(node.bases))
        self.generic_visit(node)
        self._bases = outer

    def _check_overrides(self, node: ast.ClassDef, has_other_bases: bool) -> None:
        theirs: dict[str, ast.AST | str] = {}
        for base in self._bases:
            for ancestor in self._sources.lineage(base):
                if isinstance(ancestor, Symbol):
                    theirs = {name: bound[0] for name, bound in self._sources.scope(ancestor).items()} | theirs
        ours = dict(bindings(node))
        for name, method in ours.items():
            if not isinstance(method, Function) or name.startswith("__"):
                continue
            if isinstance(original := theirs.get(name), Function):
                if reason := why_override_fails(method, original):
                    self._report(method, f"{node.name}.{name} does not take what vLLM's takes: {reason}")
            elif name not in self._read and name not in self._sources.words:
                self._report(method, f"{node.name}.{name} overrides nothing, and nothing calls it")
        for name, method in theirs.items():
            is_abstract = isinstance(method, Function) and "abstractmethod" in decorators(method)
            if is_abstract and name not in (self._defined if has_other_bases else ours):
                self._report(node, f"{node.name} lacks the abstract method {name}")

    def _inherited(self, node: ast.Attribute) -> Inferred:
        is_super = isinstance(node.value, ast.Call)
        if not is_super and (node.attr in self._defined or isinstance(node.ctx, ast.Store)):
            return None
        for base in self._bases:
            try:
                return self._sources.member(base, node.attr) or _UNTYPED
            except MissingNameError:
                continue
        self._report(node, f"no {self._bases[0].name}.{node.attr}")
        return None

    def _of_instance(self, node: ast.Attribute, owner: Symbol) -> Inferred:
        is_config = isinstance(owner.node, ast.ClassDef) and "config" in decorators(owner.node)
        if is_config and node.attr not in self._defined:
            return self._look_up(node, self._sources.member, owner, node.attr) or _UNTYPED
        try:
            return self._sources.member(owner, node.attr) or _UNTYPED
        except MissingNameError:
            # A subclass can have it, and vLLM also sets attributes from outside.
            self._require_word(node, node.attr)
            return _UNTYPED

    def _require_word(self, node: ast.expr, name: str) -> None:
        if not any(name in known for known in (self._defined, self._assigned, self._optional, self._sources.words)):
            self._report(node, f"nothing in vLLM is called {name}")

    def _look_up(self, node: ast.stmt | ast.expr, find: Callable[..., Symbol | None], *arguments: object) -> Inferred:
        try:
            return find(*arguments)
        except MissingNameError as missing:
            if str(missing).rpartition(".")[2] not in self._optional:
                self._report(node, f"no {missing}")
            return None

    def _report(self, node: ast.stmt | ast.expr, text: str) -> None:
        if not self._is_guarded:
            self.found.append((node.lineno, text))


def _tested_names(tree: ast.Module) -> Iterator[str]:
    """Yield the attributes that a file tests for, and so can do without."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="hasattr"), args=[_, ast.Constant(value=str(name))]):
                yield name
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), _]):
                yield name
