"""Edits to expressions and statements. Each one touches as few characters as it can."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from os.path import commonprefix
from typing import TYPE_CHECKING

from dpfix.analysis.project import syntax
from dpfix.analysis.project.syntax import Located
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile

if TYPE_CHECKING:
    import libcst

_PRIMARY = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


def replace(source: SourceFile, node: Located, text: str) -> list[Edit]:
    return [Edit(*source.span(node), text)]


def remove_suffix(source: SourceFile, kept: ast.expr, whole: ast.expr) -> list[Edit]:
    """Remove what follows `kept` in `whole`, such as the `.cuda()` in `f(x).cuda()`."""
    return [Edit(source.span(kept)[1], source.span(whole)[1], "")]


def replace_method_call(source: SourceFile, call: ast.Call, text: str) -> list[Edit]:
    """Replace a method's name and its arguments, and keep the receiver."""
    assert isinstance(call.func, ast.Attribute)
    return [Edit(source.span(call.func)[1] - len(call.func.attr), source.span(call)[1], text)]


def assignment_to_call(
    source: SourceFile, statement: ast.Assign | ast.AnnAssign, opening: str, closing: str = ")"
) -> list[Edit]:
    """Turn `target = value` into the value between `opening` and `closing`."""
    start, end = source.span(statement)
    left = statement.annotation if isinstance(statement, ast.AnnAssign) else statement.targets[0]
    equals = re.compile(r"=[ \t]*").search(source.text, source.span(left)[1])
    assert equals and statement.value
    has_parentheses = source.text[equals.end()] == "(" and source.span(statement.value)[1] < end
    if has_parentheses and opening.endswith("(") and closing == ")":
        return [Edit(start, equals.end() + 1, opening)]
    return [Edit(start, equals.end(), opening), Edit(end, end, closing)]


def surround(source: SourceFile, node: Located, before: str, after: str) -> list[Edit]:
    start, end = source.span(node)
    return [Edit(offset, offset, text) for offset, text in ((start, before), (end, after)) if text]


def append(source: SourceFile, node: ast.expr, suffix: str) -> list[Edit]:
    """Add an attribute or a call after `node`, which gets parentheses if it needs them."""
    if isinstance(node, _PRIMARY):
        return surround(source, node, "", suffix)
    start, end = source.span(node)
    before = source.text[max(start - 80, 0) : start]
    if source.text[end : end + 1] == ")" and re.search(r"(?:[-+*/%@=,(\[]|\breturn) *\($", before):
        return [Edit(end + 1, end + 1, suffix)]
    return surround(source, node, "(", ")" + suffix)


def pass_to(source: SourceFile, node: ast.expr, function: str) -> list[Edit]:
    """Turn `node` into `function(node)`."""
    if isinstance(node, ast.Tuple) and not _is_parenthesised_tuple(source, node):
        return surround(source, node, f"{function}([", "])")
    return surround(source, node, f"{function}(", ")")


def _is_parenthesised_tuple(source: SourceFile, node: ast.Tuple) -> bool:
    start, end = source.span(node)
    inside = not node.elts or (
        source.span(node.elts[0])[0] > start and source.span(node.elts[-1])[1] < end
    )
    return inside and source.text[start] == "(" and source.text[end - 1] == ")"


def add_argument(
    source: SourceFile, call: ast.Call, text: str, *, first: bool = False
) -> list[Edit]:
    """Add an argument, or several, laid out as the call's other arguments are."""
    closing = source.span(call)[1] - 1
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if not first and any(source.span(argument)[1] == closing for argument in given):
        return [Edit(closing, closing, f", {text}")]  # Loading libcst takes longer than a check.

    def change(node: libcst.Call) -> libcst.Call:
        import libcst

        parsed = libcst.ensure_type(libcst.parse_expression(f"f({text})"), libcst.Call)
        for new in parsed.args:
            node = add(node, new.with_changes(comma=libcst.MaybeSentinel.DEFAULT))
        return node

    def add(node: libcst.Call, new: libcst.Arg) -> libcst.Call:
        import libcst

        old = list(node.args)
        if first or not old:
            return node.with_changes(args=[new, *old])
        last = old[-1]
        if isinstance(last.value, libcst.GeneratorExp) and not last.value.lpar:
            parentheses = {"lpar": [libcst.LeftParen()], "rpar": [libcst.RightParen()]}
            last = last.with_changes(value=last.value.with_changes(**parentheses))
        if not isinstance(last.comma, libcst.Comma):
            new = new.with_changes(whitespace_after_arg=last.whitespace_after_arg)
            last = last.with_changes(whitespace_after_arg=libcst.SimpleWhitespace(""))
            return node.with_changes(args=[*old[:-1], last, new])
        closing = last.comma.whitespace_after
        separator: libcst.BaseParenthesizableWhitespace = libcst.SimpleWhitespace(" ")
        if isinstance(closing, libcst.ParenthesizedWhitespace):
            # One argument to a line: the last one keeps its comment, the new one gets its own line.
            indent = libcst.SimpleWhitespace(indentation(source, (call.keywords or call.args)[-1]))
            separator = closing.with_changes(last_line=indent, indent=False)
            closing = closing.with_changes(first_line=libcst.TrailingWhitespace(), empty_lines=[])
        new = new.with_changes(comma=libcst.Comma(whitespace_after=closing))
        last = last.with_changes(comma=last.comma.with_changes(whitespace_after=separator))
        return node.with_changes(args=[*old[:-1], last, new])

    return _rewrite_call(source, call, change)


def cuda_to(source: SourceFile, call: ast.Call, device: str) -> list[Edit]:
    """Turn `.cuda(...)` into `.to(device)`, keeping `non_blocking`."""
    end = source.span(call)[1]
    if source.text.endswith("cuda()", 0, end):
        return [Edit(end - len("cuda()"), end - 1, f"to({device}")]

    def change(node: libcst.Call) -> libcst.Call:
        import libcst

        assert isinstance(node.func, libcst.Attribute)
        tight = libcst.AssignEqual(libcst.SimpleWhitespace(""), libcst.SimpleWhitespace(""))
        kept = [libcst.Arg(libcst.parse_expression(device))]
        for position, argument in enumerate(node.args):
            name = argument.keyword.value if argument.keyword else "" if position else "device"
            if name not in ("device", "device_id"):
                keyword = libcst.Name(name if name == "memory_format" else "non_blocking")
                kept.append(libcst.Arg(argument.value, keyword, tight))
        return node.with_changes(func=node.func.with_changes(attr=libcst.Name("to")), args=kept)

    return _rewrite_call(source, call, change)


def _rewrite_call(
    source: SourceFile, call: ast.Call, change: Callable[[libcst.Call], libcst.Call]
) -> list[Edit]:
    """Run libcst on the argument list alone, and keep only what differs."""
    import libcst

    end = source.span(call)[1]
    start = source.span(call.func)[1]
    name = call.func.attr if isinstance(call.func, ast.Attribute) else ""
    start = start - len(name) if name else source.text.index("(", start)
    opening = re.match(r"\w*\s*\(", source.parsable[start:end])
    if opening is None:
        start, name = source.text.index("(", start + len(name)), ""
    head = "f." if name else "f"
    old = head + source.parsable[start:end]
    new = libcst.Module([]).code_for_node(
        change(libcst.ensure_type(libcst.parse_expression(old), libcst.Call))
    )
    same_start = _shared_length(old, new)
    same_end = _shared_length(old[same_start:][::-1], new[same_start:][::-1])
    offset = start - len(head)
    return [Edit(offset + same_start, end - same_end, new[same_start : len(new) - same_end])]


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (this is code, not a path)


def indentation(source: SourceFile, node: Located | ast.keyword) -> str:
    line = source.text[source.line_starts[node.lineno - 1] : source.span(node)[0]]
    return line[: len(line) - len(line.lstrip(" \t"))]


def line_span(source: SourceFile, node: Located) -> tuple[int, int]:
    """Return the span of a node's whole lines, without the last line break."""
    end = source.line_starts[node.end_lineno or node.lineno] - 1
    return source.line_starts[node.lineno - 1], end


def stands_alone(source: SourceFile, node: ast.stmt) -> bool:
    """Whether a statement shares its lines with nothing but a comment."""
    (line_start, line_end), (start, end) = line_span(source, node), source.span(node)
    rest = source.text[end:line_end].strip()
    return not source.text[line_start:start].strip() and (not rest or rest.startswith("#"))


def insert_before(source: SourceFile, node: ast.stmt, *lines: str) -> list[Edit]:
    start, indent = line_span(source, node)[0], indentation(source, node)
    return [Edit(start, start, "".join(f"{indent}{line}\n" for line in lines))]


def indentation_step(source: SourceFile, node: ast.stmt) -> str:
    """Return what the block around a statement adds to the indentation."""
    own, parent = indentation(source, node), syntax.parents_of(source, node)[-1]
    outer = indentation(source, parent) if isinstance(parent, ast.stmt) else ""
    return own.removeprefix(outer) or "    "


def insert_after(source: SourceFile, node: ast.stmt, lines: list[str]) -> list[Edit]:
    end = line_span(source, node)[1]
    return [Edit(end, end, "".join(f"\n{line}" for line in lines))]


def add_method(
    source: SourceFile, cls: ast.ClassDef, signature: str, body: list[str], decorator: str = ""
) -> list[Edit]:
    """Add a method at the end of a class, indented as its last one is."""
    last = [node for node in cls.body if isinstance(node, ast.FunctionDef)][-1]
    outer, inner = indentation(source, last), indentation(source, last.body[0])
    inner = inner if inner != outer else outer * 2
    heading = [f"{outer}@{decorator}"] * bool(decorator) + [f"{outer}def {signature}:"]
    return insert_after(source, cls, ["", *heading, *(inner + line for line in body)])


def remove_statement(source: SourceFile, node: ast.stmt) -> list[Edit]:
    """Remove a statement that stands alone. Its comment stays."""
    (line_start, line_end), (start, end) = line_span(source, node), source.span(node)
    rest = source.text[end:line_end]
    if rest.strip():
        return [Edit(start, line_end - len(rest.lstrip()), "")]
    if line_end < len(source.text):
        return [Edit(line_start, line_end + 1, "")]
    return [Edit(max(line_start - 1, 0), line_end, "")]
