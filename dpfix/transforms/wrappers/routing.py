"""Sends a training call through the wrapper, by having forward call the method."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.values import Items, Plain, Site, Tensor, Value
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.queries.batches.computation import Term, TermScope
from dpfix.analysis.queries.batches.reductions import reduction_of
from dpfix.analysis.queries.training.training_calls import (
    Bypass,
    as_forward,
    bypasses,
    may_get_another_model,
)
from dpfix.analysis.queries.wrappers.wrapping import split_dim
from dpfix.analysis.runs.starts import Summary
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.target import Target

_SWITCH = "method"
_NOTE = (
    "Call the wrapper, and have forward run the method. Each GPU then gets a part of every "
    "tensor argument, and a mean of their losses is exact only for equal parts."
)


class _CannotRoute(Exception):
    """No edit would be sure to compute the same."""


@dataclass(slots=True)
class _Route:
    """How a call to forward reaches one method."""

    slots: dict[str, str]
    """Forward's parameter for each of the method's."""
    switch: str = ""
    """The argument that picks the method, if its own arguments do not."""


def through_the_wrapper(target: Target, bypass: Bypass) -> Fix | None:
    """One fix for all of a wrapper's bypasses, since the first would hide the others."""
    wrap = bypass.wrapper.site.node
    group = [
        b
        for b in bypasses(target.program, target.file)
        if b.wrapper.site.node is wrap or b.call is bypass.call
    ]
    cls, methods = bypass.model.cls, [b.method for b in group if b.method]
    if cls is None or any(
        b.model.cls is not cls or may_get_another_model(target.program, b) for b in group
    ):
        return None
    try:
        if split_dim(bypass.wrapper) != 0 or any(m.calls("backward") for m in methods):
            raise _CannotRoute
        order, routes, step = _extend_forward(target, cls, list(dict.fromkeys(methods)))
        calls = [
            (b.site.file, _redirect(b, method, order, routes[method]) + _reduce(target, b))
            for b, method in zip(group, methods, strict=True)
        ]
    except _CannotRoute:
        return None
    return target.fix("unsafe", _NOTE, [step, *calls])


def _parameters(function: Function) -> list[str]:
    signature = function.node.args
    if signature.vararg or signature.kwarg or signature.kwonlyargs or signature.posonlyargs:
        raise _CannotRoute
    if function.decorators or [p.arg for p in function.positional[:1]] != ["self"]:
        raise _CannotRoute
    return [parameter.arg for parameter in function.positional[1:]]


def _default(function: Function, name: str) -> str:
    default = function.defaults.get(name)
    if default and not isinstance(default, ast.Constant):
        raise _CannotRoute
    return function.file.source.segment(default) if default else ""


def _extend_forward(
    target: Target, cls: Class, methods: list[Function]
) -> tuple[list[str], dict[Function, _Route], tuple[File, list[Edit]]]:
    """Forward's parameters afterwards, the route to each method, and the edits."""
    lineage, forward = target.program.lineage(cls), target.program.entry(cls)
    if forward is None:
        if len(methods) > 1 or not set(lineage.external) <= {"torch.nn.Module"}:
            raise _CannotRoute
        names = _parameters(methods[0])
        declared = [f"{name}={_default(methods[0], name)}".removesuffix("=") for name in names]
        body = [f"return self.{methods[0].name}({', '.join(names)})"]
        signature = f"forward({', '.join(['self', *declared])})"
        edits = rewrite.add_method(cls.file.source, cls.node, signature, body)
        return names, {methods[0]: _Route({name: name for name in names})}, (cls.file, edits)
    own, site = _parameters(forward), Site(forward.file, forward.node)
    required = [name for name in own if name not in forward.defaults]
    added: dict[str, str] = {}
    routes, lines = {forward: _Route({name: name for name in own})}, []
    others = [method for method in methods if method is not forward]
    for method in others:
        names = _parameters(method)
        if len(names) < len(required) or not (forward.owner and forward.name == "forward"):
            raise _CannotRoute
        if not target.program.lineage(forward.owner).declares(method.name):
            raise _CannotRoute
        extra = names[len(required) :]
        for name in extra:
            default = _default(method, name)
            held = (
                _default(forward, name)
                if name in own
                else added.setdefault(name, default or "None")
            )
            if name in required or default not in ("", held):
                raise _CannotRoute
        route = routes[method] = _Route(dict(zip(names, [*required, *extra], strict=True)))
        telling = [
            name
            for name in extra
            if name not in (*own, *method.defaults) and not _may_be_none(method, name)
        ]
        if telling and len(others) == 1:
            test = f"{telling[0]} is not None"
        else:
            choice = spelling.string(site, method.name)
            route.switch, test = f"{_SWITCH}={choice}", f"{_SWITCH} == {choice}"
        lines.append((test, f"return self.{method.name}({', '.join(route.slots.values())})"))
    if any(route.switch for route in routes.values()):
        if _SWITCH in (*own, *added):
            raise _CannotRoute
        added[_SWITCH] = "None"
    if any(isinstance(use.node, ast.Name) for use in forward.mentions(*added)):
        raise _CannotRoute
    return [*own, *added], routes, (forward.file, _dispatch(forward, added, lines) if lines else [])


def _may_be_none(method: Function, name: str) -> bool:
    """A method that tests its argument, or hands it on as an option, may be given None."""
    return any(
        isinstance(use.parent, ast.keyword)
        or (
            isinstance(use.parent, ast.Compare)
            and syntax.literal(use.parent.comparators[0]) is None
        )
        for use in method.mentions(name)
    )


def _dispatch(forward: Function, added: dict[str, str], lines: list[tuple[str, str]]) -> list[Edit]:
    source, node = forward.file.source, forward.node
    assert isinstance(node, ast.FunctionDef)
    first = node.body[ast.get_docstring(node) is not None and len(node.body) > 1]
    outer, inner = rewrite.indentation(source, node), rewrite.indentation(source, first)
    if inner == outer:
        raise _CannotRoute
    last = forward.positional[-1]
    end = source.span(forward.defaults.get(last.arg, last))[1]
    signature = "".join(f", {name}={default}" for name, default in added.items())
    # A comment above the first statement stays with it.
    line = first.lineno - 1
    while source.text[source.line_starts[line - 1] :].lstrip(" \t").startswith("#"):
        line -= 1
    start, step = source.line_starts[line], inner.removeprefix(outer)
    tests = "".join(f"{inner}if {test}:\n{inner}{step}{result}\n" for test, result in lines)
    return [Edit(end, end, signature), Edit(start, start, tests)]


def _redirect(bypass: Bypass, method: Function, order: list[str], route: _Route) -> list[Edit]:
    source, call = bypass.site.file.source, bypass.call
    edits = rewrite.replace(source, call.func, source.segment(_wrapper_in(bypass, method)))
    slots = list(route.slots.values())
    for position, argument in enumerate(call.args):
        if isinstance(argument, ast.Starred) or position >= len(slots):
            raise _CannotRoute
        if slots[: position + 1] != order[: position + 1]:
            start = source.span(argument)[0]
            if source.text[:start].rstrip().endswith("("):  # It has parentheses of its own.
                raise _CannotRoute
            edits.append(Edit(start, start, f"{slots[position]}="))
    for keyword in call.keywords:
        if keyword.arg not in route.slots:
            raise _CannotRoute
        if (slot := route.slots[keyword.arg]) != keyword.arg:
            start = source.span(keyword)[0]
            edits.append(Edit(start, start + len(keyword.arg), slot))
    return edits + (rewrite.add_argument(source, call, route.switch) if route.switch else [])


def _wrapper_in(bypass: Bypass, method: Function) -> ast.expr:
    """`model` in `model.loss`, `model.module.loss` and `getattr(model, "module", model).loss`."""
    node = bypass.call.func
    if isinstance(node, ast.Attribute) and node.attr == method.name:
        node = node.value
        if bypass.raises:
            return node
    if isinstance(node, ast.Attribute) and node.attr == "module":
        return node.value
    if isinstance(node, ast.Call) and syntax.last_name(node.func) == "getattr" and node.args[2:]:
        return node.args[0]
    raise _CannotRoute


def _reduce(target: Target, bypass: Bypass) -> list[Edit]:
    """A scalar comes back as one value for each GPU."""
    path, source = as_forward(target.program, bypass), bypass.site.file.source
    scope = TermScope(target.program, path.facts)
    ways = {
        tuple(_reduction(path, scope.term(part)) for part in _results(site.node, value))
        for site, value in path.facts.returns
    }
    if len(ways) != 1:
        raise _CannotRoute
    (way,) = ways
    if len(way) == 1 or not any(way):
        return rewrite.append(source, bypass.call, f".{way[0]}()") if way[0] else []
    statement = syntax.parents_of(source, bypass.call)[-1]
    names = [getattr(store, "id", "") for store in syntax.stores(statement)]
    if not (isinstance(statement, ast.Assign) and len(names) == len(way) and all(names)):
        raise _CannotRoute
    if not rewrite.stands_alone(source, statement):
        raise _CannotRoute
    indent = rewrite.indentation(source, statement)
    pairs = zip(names, way, strict=True)
    lines = [f"{indent}{name} = {name}.{how}()" for name, how in pairs if how and name != "_"]
    return rewrite.insert_after(source, statement, lines)


def _results(node: ast.AST, value: Value) -> list[Value]:
    is_several = isinstance(node, ast.Tuple) and type(value) is Items and value.exact
    return value.members if is_several and isinstance(value, Items) else [value]


def _reduction(path: Summary, result: Term) -> str:
    """The method that merges the replicas' scalars. Empty if there is a row for each sample."""
    _take_defaults_as_settings(path.entry, result)
    if (kind := reduction_of(result).kind) in ("mean", "sum"):
        return kind
    if type(result.value) is Tensor and result.rank != 0 and _has_rows(path, result.value):
        return ""
    raise _CannotRoute


def _take_defaults_as_settings(method: Function, result: Term) -> None:
    """A factor such as `beta=1.0` is the same in every replica."""
    for term in result.history():
        for position, (node, operand) in enumerate(term.inputs):
            default = syntax.literal(method.defaults.get(getattr(node, "id", "")))
            if isinstance(default, int | float) and not operand.function:
                term.inputs[position] = node, Term(term.scope, Plain("number", default))


def _has_rows(path: Summary, result: Tensor) -> bool:
    if result.axis:
        return result.axis.dim == 0
    events = (event for events in path.facts.events.values() for event in events)
    return not result.subject and all(getattr(e.result, "rank", None) != 0 for e in events)
