"""An index of a vLLM release's names, read from its source. Nothing of that release is imported."""

import ast
import importlib.util
import os
import pydoc
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_mixedq.errors import MixedqError, quoted

PACKAGE = "vllm"
Function = ast.FunctionDef | ast.AsyncFunctionDef
_WORD_CHARACTERS = bytes(c if chr(c).isalnum() or c == ord("_") else ord(" ") for c in range(256))


class MissingNameError(LookupError):
    """The release certainly lacks this dotted name."""


@dataclass(frozen=True)
class Symbol:
    """A module, a class or a function of vLLM's. Wherever one is optional, None is a value of unknown type."""

    name: str
    module: str
    node: ast.Module | ast.ClassDef | Function
    is_instance: bool = False
    """An instance of the class, or for a method, one that is bound to an instance."""


class Sources:
    """The source of one vLLM release, in which dotted names can be looked up."""

    def __init__(self, location: Path | None = None) -> None:
        """`location` is a wheel, or a folder that holds `vllm/`. The default is the vLLM that would be imported."""
        self._root: Path | zipfile.Path
        if location is None:
            spec = importlib.util.find_spec(PACKAGE)
            assert spec is not None and spec.origin is not None
            location = Path(spec.origin).parents[1]
        self._root = zipfile.Path(location) if zipfile.is_zipfile(location) else location
        if not (self._root / PACKAGE / "__init__.py").exists():
            raise MixedqError(f"{quoted(location)} has no vLLM in it. Give a wheel, or the folder that holds vllm/.")
        self._modules: dict[str, Symbol | None] = {}
        self._scopes: dict[ast.AST, dict[str, list[ast.AST | str]]] = {}
        self._following: set[tuple[str, str]] = set()

    @cached_property
    def version(self) -> str:
        found = re.search(r"\bversion = ['\"](.+?)['\"]", self.text(f"{PACKAGE}._version") or "")
        return found[1] if found else "of an unknown version"

    @cached_property
    def words(self) -> set[str]:
        """Every identifier, and every other word, of the whole source."""
        words: set[bytes] = set()
        for file in self._python_files():
            words.update(file.read_bytes().translate(_WORD_CHARACTERS).split())
        return {word.decode("latin-1") for word in words}

    def text(self, module: str) -> str | None:
        file = self._file(module)
        return None if file is None else file.read_text(encoding="utf-8")

    def find(self, dotted: str) -> Symbol | None:
        """Return what a dotted name is. Raise `MissingNameError` if it is nothing."""
        parts = dotted.split(".")
        if parts[0] != PACKAGE:
            return None
        length = next(n for n in range(len(parts), 0, -1) if self._file(".".join(parts[:n])) is not None)
        if length < len(parts) - 1 and (self._root / "/".join(parts[: length + 1])).is_dir():
            return None  # under a folder with no `__init__.py`
        symbol = self._module(".".join(parts[:length]))
        for part in parts[length:]:
            symbol = symbol and self.member(symbol, part)
        return symbol

    def member(self, owner: Symbol, name: str) -> Symbol | None:
        """Return an attribute. Raise `MissingNameError` if the owner certainly has none of that name."""
        if isinstance(owner.node, ast.Module):
            return self._global(owner, name)
        if not isinstance(owner.node, ast.ClassDef):
            return None
        lineage = self.lineage(owner)
        for ancestor in lineage:
            if isinstance(ancestor, Symbol) and name in self.scope(ancestor):
                return self._bound(ancestor, name, on_instance=owner.is_instance)
        for ancestor in lineage:
            if isinstance(ancestor, Symbol):
                # vLLM's own `__getattr__`s forward to what cannot be read here, so the name must occur somewhere.
                if "__getattr__" in self.scope(ancestor) and name in self.words:
                    return None
            elif (outside := pydoc.locate(ancestor)) is None or hasattr(outside, name):
                return None
        if hasattr(type, name):
            return None
        raise MissingNameError(f"{owner.name}.{name}")

    def lineage(self, symbol: Symbol) -> list[Symbol | str]:
        """Return a class and its ancestors, each before its own bases. Those outside vLLM are dotted names."""
        assert isinstance(symbol.node, ast.ClassDef)
        found: list[Symbol | str] = [Symbol(symbol.name, symbol.module, symbol.node)]
        for base in symbol.node.bases:
            base = base.value if isinstance(base, ast.Subscript) else base
            parent = self.evaluate(base, symbol.module)
            is_class = parent is not None and isinstance(parent.node, ast.ClassDef) and parent.node is not symbol.node
            found += self.lineage(parent) if parent and is_class else [self._outside_name(base, symbol.module)]
        return list(reversed(dict.fromkeys(reversed(found))))

    def evaluate(self, expression: ast.expr, module: str) -> Symbol | None:
        """Return what a name, or a chain of attributes, means at the top level of one of vLLM's modules."""
        try:
            if isinstance(expression, ast.Name):
                owner = self._module(module)
                return owner and self._global(owner, expression.id)
            if isinstance(expression, ast.Attribute):
                owner = self.evaluate(expression.value, module)
                return owner and self.member(owner, expression.attr)
        except MissingNameError:
            pass  # a builtin, or vLLM's own affair
        return None

    def instance_for(self, annotation: ast.expr | None, module: str) -> Symbol | None:
        """Return the value that an annotation in one of vLLM's modules describes."""
        named = annotated_class(annotation)
        return None if named is None else instance_of(self.evaluate(named, module))

    def scope(self, owner: Symbol) -> dict[str, list[ast.AST | str]]:
        """Return what binds each name of a module or a class: a statement, or the dotted name that it imports."""
        if owner.node not in self._scopes:
            scope: dict[str, list[ast.AST | str]] = {}
            is_package = self._file(f"{owner.module}.__init__") is not None
            package = owner.module if is_package else owner.module.rpartition(".")[0]
            for name, binding in bindings(owner.node, package):
                scope.setdefault(name, []).append(binding)
            self._scopes[owner.node] = scope
        return self._scopes[owner.node]

    def _global(self, module: Symbol, name: str) -> Symbol | None:
        scope = self.scope(module)
        if name in scope:
            return self._bound(module, name, on_instance=False)
        if submodule := self._module(f"{module.name}.{name}"):
            return submodule
        for origin in scope.get("*", ()):
            try:
                return self.find(f"{str(origin).removesuffix('*')}{name}")
            except MissingNameError:
                continue
        is_lazy = "__getattr__" in scope and re.search(rf"['\"]{name}['\"]", self.text(module.name) or "")
        if is_lazy or name.startswith("__"):
            return None
        raise MissingNameError(f"{module.name}.{name}")

    def _bound(self, owner: Symbol, name: str, on_instance: bool) -> Symbol | None:
        if (owner.name, name) in self._following:
            return None
        self._following.add((owner.name, name))
        try:
            bound = self.scope(owner)[name]
            declared = [binding for binding in bound if isinstance(binding, ast.AnnAssign)]
            binding = (declared or bound)[0]
            if isinstance(binding, str):
                return self.find(binding)
            if isinstance(binding, ast.AnnAssign):
                return self.instance_for(binding.annotation, owner.module)
            if isinstance(binding, Function) and decorators(binding) & {"property", "cached_property"}:
                return self.instance_for(binding.returns, owner.module)
            # Overloads, or one definition for each platform, leave the signature open.
            if len(bound) == 1 and isinstance(binding, ast.ClassDef | Function):
                is_bound = on_instance and isinstance(binding, Function)
                return Symbol(f"{owner.name}.{name}", owner.module, binding, is_bound)
            if len(bound) == 1 and isinstance(binding, ast.Assign) and isinstance(owner.node, ast.Module):
                return self.evaluate(binding.value, owner.module)
            return None
        finally:
            self._following.remove((owner.name, name))

    def _outside_name(self, expression: ast.expr, module: str) -> str:
        first, dot, rest = ast.unparse(expression).partition(".")
        owner = self._module(module)
        origin = self.scope(owner).get(first, [first])[0] if owner else first
        is_outside = isinstance(origin, str) and origin.partition(".")[0] != PACKAGE
        return f"{origin}{dot}{rest}" if is_outside else ""

    def _module(self, name: str) -> Symbol | None:
        if name not in self._modules:
            text = self.text(name)
            self._modules[name] = None if text is None else Symbol(name, name, ast.parse(text))
        return self._modules[name]

    def _file(self, module: str) -> Path | zipfile.Path | None:
        stem = module.replace(".", "/")
        return next((f for name in (f"{stem}/__init__.py", f"{stem}.py") if (f := self._root / name).exists()), None)

    def _python_files(self) -> Iterable[Path | zipfile.Path]:
        if isinstance(self._root, Path):
            # `rglob` would leave out what is under a symbolic link.
            walk = os.walk(self._root / PACKAGE, followlinks=True)
            return [Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py")]
        return [self._root / name for name in self._root.root.namelist() if name.endswith(".py")]


def instance_of(symbol: Symbol | None) -> Symbol | None:
    if symbol is None or not isinstance(symbol.node, ast.ClassDef):
        return None
    return Symbol(symbol.name, symbol.module, symbol.node, is_instance=True)


def annotated_class(annotation: ast.expr | None) -> ast.expr | None:
    """Return the `X` of `X`, `"X"` or `X | None`."""
    match annotation:
        case ast.Constant(value=str(text)):
            return annotated_class(ast.parse(text, mode="eval").body)
        case ast.BinOp(left=left, right=ast.Constant(value=None)):
            return annotated_class(left)
        case ast.Name() | ast.Attribute():
            return annotation
    return None


def decorators(node: Function | ast.ClassDef) -> set[str]:
    called = (one.func if isinstance(one, ast.Call) else one for one in node.decorator_list)
    return {ast.unparse(one).rpartition(".")[2] for one in called}


def imported_names(node: ast.Import | ast.ImportFrom, package: str = "") -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the dotted name that it is bound to."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
        else:
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            yield alias.asname or alias.name, ".".join([*parents, *filter(None, [node.module]), alias.name])


def bindings(owner: ast.AST, package: str = "") -> Iterator[tuple[str, ast.AST | str]]:
    """Yield the names that a module or a class binds. A class also has what its methods set on `self`."""
    pending = list(ast.iter_child_nodes(owner))
    for node in pending:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from imported_names(node, package)
        elif isinstance(node, ast.ClassDef | Function):
            yield node.name, node
            if isinstance(owner, ast.ClassDef) and isinstance(node, Function):
                yield from _set_on_self(node)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id, node
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and len(node.targets) == 1:
            yield node.targets[0].id, node
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                yield node.id, node
        else:
            pending += ast.iter_child_nodes(node)


def _set_on_self(method: Function) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(method):
        match node:
            case (
                ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name))
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                yield name, node
            case ast.Call(
                func=ast.Attribute(attr="register_buffer" | "register_parameter"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name, node
