"""Checks a call, or an override, against a function of vLLM's."""

import ast
from collections.abc import Iterable
from inspect import Parameter, Signature

from vllm_mixedq.engine.compat.checker.sources import Function, Sources, Symbol, decorators

_FIELD_DECORATORS = {"dataclass", "config"}


def why_call_fails(sources: Sources, callee: Symbol, call: ast.Call) -> str | None:
    signature = _signature_of(sources, callee)
    if signature is None:
        return None
    is_open = any(isinstance(one, ast.Starred) for one in call.args) or any(one.arg is None for one in call.keywords)
    count = sum(not isinstance(one, ast.Starred) for one in call.args)
    return _why_not_bound(signature, count, [one.arg for one in call.keywords if one.arg], is_open)


def why_override_fails(ours: Function, theirs: Function) -> str | None:
    """Return why a call with every argument that vLLM's method declares would fail on ours."""
    if "property" in decorators(ours) | decorators(theirs):
        return None
    mine = _signature(ours, drops_first="staticmethod" not in decorators(ours))
    declared = _signature(theirs, drops_first="staticmethod" not in decorators(theirs)).parameters.values()
    # How vLLM passes each is not known, so a method that takes it either way is given the benefit of the doubt.
    positional = [one.name for one in declared if one.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    keywords = [one.name for one in declared if one.kind == Parameter.KEYWORD_ONLY]
    is_open = any(one.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) for one in declared)
    reasons = [
        _why_not_bound(mine, count, positional[count:] + keywords, is_open) for count in range(len(positional) + 1)
    ]
    return reasons[-1] if all(reasons) else None


def _why_not_bound(signature: Signature, count: int, keywords: Iterable[str], is_open: bool) -> str | None:
    try:
        (signature.bind_partial if is_open else signature.bind)(*range(count), **dict.fromkeys(keywords))
    except TypeError as mismatch:
        return str(mismatch)
    return None


def _signature_of(sources: Sources, callee: Symbol) -> Signature | None:
    if isinstance(callee.node, Function):
        marks = decorators(callee.node)
        is_bound = "classmethod" in marks or (callee.is_instance and "staticmethod" not in marks)
        return _signature(callee.node, drops_first=is_bound)
    if callee.is_instance or not isinstance(callee.node, ast.ClassDef):
        return None
    lineage = sources.lineage(callee)
    classes = [one for one in lineage if isinstance(one, Symbol)]
    for one in classes:
        assert isinstance(one.node, ast.ClassDef)
        if isinstance(constructor := sources.scope(one).get("__init__", [None])[0], Function):
            return _signature(constructor, drops_first=True)
        if decorators(one.node) & _FIELD_DECORATORS or "typing.NamedTuple" in lineage:
            return _signature_of_fields(reversed(classes))
    return None


def _signature_of_fields(classes: Iterable[Symbol]) -> Signature:
    is_required = {
        field.target.id: field.value is None
        for one in classes
        for field in one.node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
        if not any(mark in ast.unparse(field.annotation) for mark in ("ClassVar", "KW_ONLY"))
    }
    parameters, has_default = [], False
    for name, required in is_required.items():
        has_default |= not required
        parameters.append(_parameter(name, Parameter.POSITIONAL_OR_KEYWORD, has_default))
    return Signature(parameters)


def _signature(function: Function, drops_first: bool) -> Signature:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    first_default = len(positional) - len(arguments.defaults)
    parameters = [
        _parameter(one.arg, Parameter.POSITIONAL_OR_KEYWORD, index >= first_default)
        for index, one in enumerate(positional)
    ][drops_first:]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for one, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(_parameter(one.arg, Parameter.KEYWORD_ONLY, default is not None))
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    return Signature(parameters)


def _parameter(name: str, kind: int, has_default: bool) -> Parameter:
    return Parameter(name, kind, default=None if has_default else Parameter.empty)  # type: ignore[arg-type]
