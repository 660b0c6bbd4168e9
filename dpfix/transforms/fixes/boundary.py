"""Small edits at the edge of a function: its first lines, its parameters and its callers'."""

import ast

from dpfix.analysis import Function, syntax
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.transforms.fixes import rewrite


class NoFixError(Exception):
    """The message says why, and follows "There is no fix, because"."""


def at_the_top(function: Function, lines: list[str]) -> list[Edit]:
    """Puts lines before a function's first statement, after its docstring and messages."""
    source, body = function.file.source, function.node.body
    first = next((s for s in body if not _is_talk(s)), None) if isinstance(body, list) else None
    if first is None or first.lineno == function.node.lineno:
        raise NoFixError(f"`{function.name}` is written on one line")
    # A comment above the statement is about that statement.
    line = first.lineno - 1
    while _text_of_line(source, line).lstrip().startswith("#"):
        line -= 1
    indent, start = rewrite.indentation(source, first), source.line_starts[line]
    return [Edit(start, start, "".join(f"{indent}{text}\n" for text in lines))]


def _is_talk(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(value, ast.Call) and syntax.last_name(value.func) == "print":
        return all(isinstance(argument, ast.Constant) for argument in value.args)
    return isinstance(value, ast.Constant)


def _text_of_line(source: SourceFile, line: int) -> str:
    return source.text[source.line_starts[line - 1] : source.line_starts[line]]


def fresh_name(function: Function, name: str) -> str:
    """One that the function does not use for anything else."""
    used = {node.id for node in ast.walk(function.node) if isinstance(node, ast.Name)}
    while name in used or name in function.local_names:
        name += "_"
    return name


def add_parameter(function: Function, text: str) -> list[Edit]:
    signature = function.node.args
    if signature.vararg or signature.kwarg or signature.kwonlyargs or not function.positional:
        raise NoFixError(f"`{function.name}` cannot take another argument")
    last = signature.defaults[-1] if signature.defaults else function.positional[-1]
    end = function.file.source.span(last)[1]
    return [Edit(end, end, f", {text}")]


def remove_from_list(
    source: SourceFile, before: ast.arg | ast.expr, last: ast.arg | ast.expr
) -> list[Edit]:
    """Removes an argument or a parameter: from the end of the one `before` to its `last` node."""
    start, end = source.span(before)[1], source.span(last)[1]
    code = "".join(line.partition("#")[0] for line in source.text[start:end].split("\n"))
    if not code.lstrip().startswith(",") or code.count("(") != code.count(")"):
        raise NoFixError("the argument has brackets of its own")
    return [Edit(start, end, "")]
