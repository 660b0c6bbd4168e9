"""Small questions about syntax trees, answered without walking a whole file."""

import ast
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.source.files import SourceFile

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Located = ast.expr | ast.stmt


@dataclass(frozen=True, slots=True)
class Mention:
    """A name or attribute, and the nodes around it from the outermost inward."""

    source: SourceFile
    node: ast.expr
    parents: tuple[ast.AST, ...]

    @property
    def parent(self) -> ast.AST:
        return self.parents[-1]

    @property
    def call(self) -> ast.Call | None:
        """The call whose callee this is."""
        parent = self.parent
        return parent if isinstance(parent, ast.Call) and parent.func is self.node else None

    @property
    def is_store(self) -> bool:
        return not isinstance(getattr(self.node, "ctx", ast.Load()), ast.Load)

    @property
    def function(self) -> ast.FunctionDef | None:
        return next((p for p in reversed(self.parents) if isinstance(p, ast.FunctionDef)), None)

    def outward(self) -> "Mention":
        """The enclosing expression, as a mention of its own."""
        assert isinstance(self.parent, ast.expr)
        return Mention(self.source, self.parent, self.parents[:-1])


def mentions(source: SourceFile, name: str) -> list[Mention]:
    """Every name or attribute spelled `name`."""
    lines = lines_with(source, name)
    return [
        Mention(source, node, parents)
        for node, parents in (nodes_on(source.tree, lines) if lines else ())
        if isinstance(node, ast.Name | ast.Attribute) and last_name(node) == name
    ]


def lines_with(source: SourceFile, word: str) -> list[int]:
    """The lines on which `word` stands as a whole identifier."""
    text, lines = source.text, []
    start = text.find(word)
    while start >= 0:
        end = start + len(word)
        if not ("a" + text[max(start - 1, 0) : start]).isidentifier() or start == 0:
            if end == len(text) or not ("a" + text[end]).isidentifier():
                lines.append(bisect_right(source.line_starts, start))
        start = text.find(word, end)
    return lines


def nodes_on(root: ast.Module, lines: list[int]) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """The nodes that cover any of the sorted `lines`, each with its parents."""
    stack: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(root, ())]
    while stack:
        node, parents = stack.pop()
        yield node, parents
        inner = (*parents, node)
        children = _top_level(root, lines) if node is root else ast.iter_child_nodes(node)
        covering = []
        for child in children:
            last = getattr(child, "end_lineno", None)
            if last is not None:
                index = bisect_right(lines, last)
                if not index or lines[index - 1] < first_line(child):
                    continue
            elif not child._fields:
                continue
            covering.append((child, inner))
        stack += reversed(covering)


def _top_level(root: ast.Module, lines: list[int]) -> list[ast.stmt]:
    """The statements that may cover the lines. A file can have thousands of others."""
    found: dict[ast.stmt, None] = {}
    for line in lines:
        index = bisect_left(root.body, line, key=lambda statement: statement.end_lineno or 0)
        while index < len(root.body) and first_line(root.body[index]) <= line:
            found[root.body[index]] = None
            index += 1
    return list(found)


def parents_of(source: SourceFile, node: Located) -> tuple[ast.AST, ...]:
    return next(parents for n, parents in nodes_on(source.tree, [node.lineno]) if n is node)


def first_line(node: ast.AST) -> int:
    decorators = getattr(node, "decorator_list", None)
    line: int = (decorators[0] if decorators else node).lineno  # type: ignore[union-attr]
    return line


def lines_text(source: SourceFile, node: Located) -> str:
    """The whole lines that a node stands on."""
    starts = source.line_starts
    return source.text[starts[node.lineno - 1] : starts[node.end_lineno or node.lineno]]


def last_name(node: ast.AST | None) -> str:
    """`b` for `b`, `a.b` and `a["b"]`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return node.slice.value if isinstance(node.slice.value, str) else last_name(node.value)
    return ""


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    for item in call.keywords:
        if item.arg == name:
            return item.value
    return None


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    return call.args[position] if position < len(call.args) else keyword(call, name)


def literal(node: ast.expr | None, default: object = None) -> object:
    """The constant that `node` spells, `default` if it is absent, and `...` otherwise."""
    if node is None:
        return default
    return node.value if isinstance(node, ast.Constant) else ...


def is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def is_pure(node: ast.expr) -> bool:
    """Whether evaluating it twice is harmless and cheap."""
    if isinstance(node, ast.Attribute):
        return is_pure(node.value)
    if isinstance(node, ast.Subscript):
        return is_pure(node.value) and is_pure(node.slice)
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.operand, ast.Constant)
    return isinstance(node, ast.Name | ast.Constant)


def untouchable(node: ast.expr) -> ast.Starred:
    """Stands for a value that has no expression of its own in a call, so that no fix edits it."""
    return ast.copy_location(ast.Starred(node, ast.Load()), node)


def assigned_value(statement: ast.AST, name: str) -> ast.expr | None:
    """What a statement gives to the attribute `name` alone, also in `a.x, a.y = 1, 2`."""
    if isinstance(statement, ast.AnnAssign):
        return statement.value
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return None
    pairs = [(statement.targets[0], statement.value)]
    if isinstance(pairs[0][0], ast.Tuple) and isinstance(pairs[0][1], ast.Tuple):
        pairs = list(zip(pairs[0][0].elts, pairs[0][1].elts, strict=False))
    return next((v for t, v in pairs if isinstance(t, ast.Attribute) and t.attr == name), None)


def one_line(source: SourceFile, node: Located, limit: int = 60) -> str:
    """A node's text, shortened for a message."""
    text = re.sub(r"\s*\n\s*", " ", source.segment(node))
    return text if len(text) <= limit else text[: limit - 3] + "..."
