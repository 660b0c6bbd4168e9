"""Edits to what forward takes, and to the calls that pass it."""

import ast
from collections.abc import Iterable

from dpfix.analysis import (
    File,
    Function,
    Input,
    Site,
    force,
    forward_calls,
    options,
    passed_for,
    syntax,
    variable_mentions,
)
from dpfix.source.edits import Edit
from dpfix.transforms.fixes import rewrite

Step = tuple[File, list[Edit]]
Passing = tuple[Site, ast.expr]
"""A call, and one of its arguments."""

UNSEEN_CALLERS = "Callers outside the project have to follow."
_EVALUATED_ONCE = (ast.Call, ast.keyword, ast.Attribute, ast.Subscript, ast.Compare, ast.BinOp)


class NoFixError(Exception):
    """The message says why the argument cannot be mended mechanically."""


def every_passing(given: Input) -> list[Passing]:
    """What each call to forward, wrapped or not, passes for the same parameter."""
    found = forward_calls(given.program, given.path.cls)
    for site in found.doubtful:
        raise NoFixError(f"{line_of(site)} may call this forward or another")
    passings = []
    for site in {s.node: s for s in (given.call.site, *(c.site for c in found.calls))}.values():
        assert isinstance(site.node, ast.Call)
        node = passed_for(site.node, given.path.entry, given.name)
        if isinstance(node, ast.Starred):
            raise NoFixError(f"{line_of(site)} passes it with `*`")
        if node and syntax.literal(node) is not None:
            passings.append((site, node))
    return passings


def require_a_value(given: Input) -> None:
    may_be_none = len(given.given) < len(options(force(given.value)))
    if may_be_none or any(getattr(value, "otherwise", "") for value in given.given):
        raise NoFixError("it may be None")


def line_of(site: Site) -> str:
    return f"line {site.node.lineno} of {site.file.path.name}"


def keyword_of(call: Site, node: ast.expr) -> ast.keyword | None:
    assert isinstance(call.node, ast.Call)
    return next((keyword for keyword in call.node.keywords if keyword.value is node), None)


def parameter_of(given: Input) -> ast.arg:
    return next(p for p in given.path.entry.parameters if p.arg == given.name)


def replace_parameter(given: Input, names: Iterable[str]) -> Step:
    forward = given.path.entry
    if given.name in forward.defaults:
        raise NoFixError(f"`{given.name}` is optional")
    return forward.file, [Edit(*forward.file.source.span(parameter_of(given)), ", ".join(names))]


def add_optional_parameter(forward: Function, name: str) -> Step:
    arguments = forward.node.args
    if arguments.vararg or arguments.kwonlyargs:
        raise NoFixError("forward has no room for another positional parameter")
    last = forward.positional[-1]
    end = forward.file.source.span(forward.defaults.get(last.arg, last))[1]
    return forward.file, [Edit(end, end, f", {name}=None")]


def start_with(forward: Function, first: str, *nested: str) -> Step:
    """Puts a statement, and the block under it, at the top of a function."""
    assert isinstance(forward.node, ast.FunctionDef)
    source, body = forward.file.source, forward.node.body
    statement = body[ast.get_docstring(forward.node) is not None and len(body) > 1]
    indent, outer = (rewrite.indentation(source, node) for node in (statement, forward.node))
    if indent == outer:
        raise NoFixError("forward is written on one line")
    line = syntax.first_line(statement)
    # A comment stays with the statement under it.
    while source.text[source.line_starts[line - 2] :].lstrip(" \t").startswith("#"):
        line -= 1
    start = source.line_starts[line - 1]
    lines = [first, *(indent.removeprefix(outer) + text for text in nested)]
    return forward.file, [Edit(start, start, "".join(f"{indent}{text}\n" for text in lines))]


def free_name(site: Site, *wishes: str) -> str:
    for name in wishes:
        is_parameter = site.function and name in site.function.local_names
        if not (is_parameter or name in site.file.bindings or variable_mentions(site, name)):
            return name
    raise NoFixError(f"the name `{wishes[0]}` is taken")


def named(call: Site, node: ast.expr, wish: str) -> tuple[str, list[Edit]]:
    """Code for an argument that can be repeated, after assigning it first if it has effects."""
    source = call.file.source
    if syntax.is_pure(node):
        return source.segment(node), []
    parents = syntax.parents_of(source, node)
    statement = syntax.statement_among(parents)
    is_simple = isinstance(statement, ast.Assign | ast.Expr | ast.Return | ast.Assert)
    between = parents[parents.index(statement) + 1 :]
    if not (is_simple and all(isinstance(parent, _EVALUATED_ONCE) for parent in between)):
        raise NoFixError(f"{line_of(call)} builds it inside a larger statement")
    if not rewrite.stands_alone(source, statement):
        raise NoFixError(f"{line_of(call)} has several statements")
    name = free_name(call, wish, "inputs", f"model_{wish}", f"{wish}_{node.lineno}")
    return name, rewrite.insert_before(source, statement, f"{name} = {source.segment(node)}")
