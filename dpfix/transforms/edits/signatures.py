"""Edits to what a function takes: its parameters, and its first lines."""

import ast
from collections.abc import Iterable

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.queries.batches.argument_sources import variable_mentions
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.transforms.edits import rewrite
from dpfix.transforms.edits.attempts import NoFixError, Step


def add_parameter(function: Function, text: str) -> Step:
    signature = function.node.args
    if signature.vararg or signature.kwonlyargs or not function.positional:
        raise NoFixError(f"`{function.name}` cannot take another argument")
    end = function.file.source.span(_end_of(function, function.positional[-1]))[1]
    return function.file, [Edit(end, end, f", {text}")]


def replace_parameter(function: Function, name: str, names: Iterable[str]) -> Step:
    if name in function.defaults:
        raise NoFixError(f"`{name}` is optional")
    parameter = next(p for p in function.parameters if p.arg == name)
    return function.file, [Edit(*function.file.source.span(parameter), ", ".join(names))]


def remove_parameter(function: Function, name: str) -> Step:
    position = next((i for i, p in enumerate(function.positional) if p.arg == name), 0)
    if position <= function.is_method:
        raise NoFixError(f"`{name}` does not follow another positional parameter")
    before, own = (_end_of(function, p) for p in function.positional[position - 1 : position + 1])
    return function.file, remove_from_list(function.file.source, before, own)


def _end_of(function: Function, parameter: ast.arg) -> ast.arg | ast.expr:
    return function.defaults.get(parameter.arg, parameter)


def remove_from_list(
    source: SourceFile, before: ast.arg | ast.expr, last: ast.arg | ast.expr
) -> list[Edit]:
    """Remove an argument or a parameter: from the end of the one `before` to its `last` node."""
    start, end = source.span(before)[1], source.span(last)[1]
    code = "".join(line.partition("#")[0] for line in source.text[start:end].split("\n"))
    if not code.lstrip().startswith(",") or code.count("(") != code.count(")"):
        raise NoFixError("the argument has brackets of its own")
    return [Edit(start, end, "")]


def start_with(function: Function, *lines: str, if_given: str = "") -> Step:
    """Add lines after a function's docstring and prints, to run unless `if_given` is None."""
    source, body = function.file.source, function.node.body
    first = (
        next((s for s in body if not _is_only_text(s)), None) if isinstance(body, list) else None
    )
    if first is None or first.lineno == function.node.lineno:
        raise NoFixError(f"`{function.name}` is written on one line")
    if if_given:
        step = rewrite.indentation_step(source, first)
        lines = (f"if {if_given} is not None:", *(step + line for line in lines))
    indent, start = rewrite.indentation(source, first), start_above(source, first)
    return function.file, [Edit(start, start, "".join(f"{indent}{line}\n" for line in lines))]


def rebind(function: Function, name: str, value: str) -> Step:
    """Start a function with `name = value`, unless that parameter is None."""
    may_be_none = name in function.defaults or any(map(is_none_test, function.mentions(name)))
    return start_with(function, f"{name} = {value}", if_given=name if may_be_none else "")


def is_none_test(use: syntax.Mention) -> bool:
    return isinstance(use.parent, ast.Compare) and syntax.literal(use.parent.comparators[0]) is None


def _is_only_text(statement: ast.stmt) -> bool:
    """Whether it is a docstring, or prints a constant."""
    value = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(value, ast.Call) and syntax.last_name(value.func) == "print":
        return all(isinstance(argument, ast.Constant) for argument in value.args)
    return isinstance(value, ast.Constant)


def start_above(source: SourceFile, statement: ast.stmt) -> int:
    """Return the offset above a statement and the comments that belong to it."""
    line = syntax.first_line(statement) - 1
    while line and source.text[source.line_starts[line - 1] :].lstrip(" \t").startswith("#"):
        line -= 1
    return source.line_starts[line]


def free_name(where: Site | Function, *wishes: str) -> str:
    """Return the first wish that is unused there, or else the last with underscores after it."""
    site = where if isinstance(where, Site) else Site(where.file, where.node, where)
    function = site.function

    def is_taken(name: str) -> bool:
        if function:
            uses = function.mentions(name)
            return name in function.local_names or any(not use.receiver for use in uses)
        return name in site.file.bindings or bool(variable_mentions(site, name))

    name = next((wish for wish in wishes if not is_taken(wish)), wishes[-1])
    while is_taken(name):
        name += "_"
    return name
