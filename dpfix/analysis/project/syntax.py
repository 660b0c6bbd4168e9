"""Small questions about syntax trees, answered without walking a whole file."""

import ast
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

from dpfix.source.files import SourceFile

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Located = ast.expr | ast.stmt

_SHOWING = {"print", "debug", "info", "warn", "warning", "error", "critical", "exception", "log"}
_LEAVES = {ast.Name, ast.Constant}
_NEVER_CODE = {"ctx", "op", "ops", "attr", "arg", "name", "type_comment"}
_SIMPLE_STATEMENTS = {ast.Assign, ast.AugAssign, ast.Expr, ast.Return}
_ONE_PIECE = {*ast.expr.__subclasses__(), *_SIMPLE_STATEMENTS}
_INNER_FIELDS = {
    kind: tuple(name for name in kind._fields if name not in _NEVER_CODE)
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST)
}
_last_line = attrgetter("end_lineno")
_ONLY_WORDS = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)))
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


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

    @property
    def receiver(self) -> ast.expr | None:
        """`a` in `a.b`."""
        return self.node.value if isinstance(self.node, ast.Attribute) else None

    @property
    def is_own(self) -> bool:
        """Whether it is an attribute of `self`."""
        return self.receiver is not None and is_self(self.receiver)

    @property
    def statement(self) -> ast.stmt:
        return statement_among(self.parents)

    def outward(self) -> "Mention":
        """Return the enclosing expression, as a mention of its own."""
        assert isinstance(self.parent, ast.expr)
        return Mention(self.source, self.parent, self.parents[:-1])


def mentions(source: SourceFile, name: str, within: Located | None = None) -> list[Mention]:
    """Find every name or attribute spelled `name`."""
    found: list[Mention] = []

    def search(node: Any, parents: tuple[ast.AST, ...]) -> None:
        for child in _children_on(node, lines):
            kind = type(child)
            if (child.id if kind is ast.Name else kind is ast.Attribute and child.attr) == name:
                found.append(Mention(source, child, parents))
            if kind not in _LEAVES:
                search(child, (*parents, child))

    if lines := lines_with(source, name, within):
        search(source.tree, (source.tree,))
    return found if within is None else [use for use in found if within in use.parents]


def unpacked_parts(target: ast.expr | None) -> list[ast.expr]:
    """Return `a` and `b` for the target `a, b`. Empty if a star leaves their number open."""
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    return [] if any(isinstance(part, ast.Starred) for part in parts) else parts


def strings(source: SourceFile, word: str) -> list[Mention]:
    """Find the string constants that contain a word, apart from docstrings and messages."""
    lines = lines_with(source, word)
    found = (
        Mention(source, node, parents)
        for node, parents in nodes_on(source.tree, lines)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and word in node.value
    )
    return [mention for mention in found if not _is_only_shown(mention)]


def _is_only_shown(string: Mention) -> bool:
    while isinstance(string.parent, ast.JoinedStr | ast.BinOp | ast.Tuple) or (
        last_name(string.parent) == "format" or string.call
    ):
        string = string.outward()
    if isinstance(string.parent, ast.Call):
        return last_name(string.parent.func) in _SHOWING or isinstance(
            string.parents[-2], ast.Raise
        )
    return isinstance(string.parent, ast.Expr | ast.Assert) or (
        getattr(string.parent, "arg", "") == "help"
    )


def lines_with(source: SourceFile, word: str, within: Located | None = None) -> list[int]:
    """Return the lines on which `word` stands as a whole word."""
    text, starts, lines = source.text, source.line_starts, []
    first = starts[first_line(within) - 1] if within else 0
    last = starts[within.end_lineno or within.lineno] if within else len(text)
    start = text.find(word, first, last) if word else -1
    while start >= 0:
        end = start + len(word)
        if end == len(text) or not ("a" + text[end]).isidentifier():
            if start == 0 or not ("a" + text[start - 1]).isidentifier():
                lines.append(bisect_right(starts, start))
        start = text.find(word, end, last)
    return lines


def words_of(text: str) -> frozenset[str]:
    """Split code into words, which include every name. A regex takes several times as long."""
    return frozenset(text.encode(errors="replace").translate(_ONLY_WORDS).decode().split())


def nodes_on(root: ast.Module, lines: list[int]) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Yield the nodes that cover any of the sorted `lines`, each with its parents."""
    stack: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(root, ())] if lines else []
    while stack:
        node, parents = stack.pop()
        yield node, parents
        if type(node) not in _LEAVES:
            inner = (*parents, node)
            for child in reversed(_children_on(node, lines)):
                stack.append((child, inner))


def _children_on(node: Any, lines: list[int]) -> list[Any]:
    if type(node) in _ONE_PIECE and node.lineno == node.end_lineno:
        return _children(node)
    found: list[Any] = []
    first = lines[0]
    for name in _INNER_FIELDS[type(node)]:
        value = getattr(node, name)
        if not value:
            continue
        if name in ("body", "orelse", "finalbody") and type(value) is list:
            found += _statements_on(value, lines)
            continue
        for child in value if type(value) is list else (value,):
            last = getattr(child, "end_lineno", None)
            if last is None:
                if isinstance(child, ast.AST):  # Such as `arguments`, with no position.
                    found.append(child)
            elif last >= first and lines[bisect_right(lines, last) - 1] >= child.lineno:
                found.append(child)
    return found


def walk(root: ast.AST) -> list[ast.AST]:
    """List the nodes as `ast.walk` does, less operators and contexts, in a third of the time."""
    nodes = [root]
    for node in nodes:
        if type(node) not in _LEAVES:
            nodes += _children(node)
    return nodes


def _children(node: ast.AST) -> list[Any]:
    found = []
    for name in _INNER_FIELDS[type(node)]:
        value = getattr(node, name, None)
        if type(value) is list:
            for child in value:
                if isinstance(child, ast.AST):
                    found.append(child)
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


def _statements_on(body: list[ast.stmt], lines: list[int]) -> list[ast.stmt]:
    """Pick the statements that cover any of `lines`. It bisects, as there can be hundreds."""
    found, index = [], 0
    while index < len(body):
        statement = body[index]
        is_simple = type(statement) in _SIMPLE_STATEMENTS
        ahead = bisect_left(lines, statement.lineno if is_simple else first_line(statement))
        if ahead == len(lines):
            break
        if lines[ahead] <= _last_line(statement):
            found.append(statement)
            index += 1
        else:
            index = bisect_left(body, lines[ahead], index, key=_last_line)
    return found


@lru_cache(maxsize=256)
def parents_of(source: SourceFile, node: Located) -> tuple[ast.AST, ...]:
    return next((parents for n, parents in nodes_on(source.tree, [node.lineno]) if n is node), ())


def statement_among(parents: tuple[ast.AST, ...]) -> ast.stmt:
    """Return the innermost statement among a node's parents."""
    return next(parent for parent in reversed(parents) if isinstance(parent, ast.stmt))


def f_string_around(source: SourceFile, node: Located) -> ast.JoinedStr | None:
    return next((p for p in parents_of(source, node) if isinstance(p, ast.JoinedStr)), None)


def mention_of(source: SourceFile, node: ast.expr) -> Mention:
    return Mention(source, node, parents_of(source, node))


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements within a node, at any depth, without visiting any expression."""
    for block in _BLOCKS:
        inner = getattr(node, block, None)
        for statement in inner if isinstance(inner, list) else ():
            yield statement
            if type(statement) not in _SIMPLE_STATEMENTS:
                yield from statements(statement)


def calls_in(node: ast.AST, *names: str) -> list[ast.Call]:
    """Return the calls within a node, or those to functions and methods with these names."""
    calls = (inner for inner in walk(node) if isinstance(inner, ast.Call))
    return [call for call in calls if not names or last_name(call.func) in names]


def identifiers(node: ast.AST) -> set[str]:
    """Return the names and attributes within a node, and keys such as `options["name"]`."""
    return {last_name(inner) for inner in walk(node)} - {""}


def stores(statement: ast.AST) -> Iterator[ast.expr]:
    """Yield what a statement assigns to."""
    targets = list(getattr(statement, "targets", ()))
    if isinstance(statement, ast.AugAssign | ast.AnnAssign) and statement.value:
        targets.append(statement.target)
    for target in () if isinstance(statement, ast.Delete) else targets:
        if isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        else:
            yield target


def same_code(first: ast.AST, second: ast.AST) -> bool:
    return normal_form(first) == normal_form(second)


@lru_cache(maxsize=4096)
def normal_form(node: ast.AST) -> str:
    """Return a node's code, whatever its layout and comments are."""
    return ast.unparse(node)


def size_query(node: ast.expr) -> tuple[ast.expr | None, object]:
    """Return what `x.size(1)`, `x.shape[1]` or `len(x)` measures, and the dim (None for all)."""
    if isinstance(node, ast.Subscript):
        measured, dim = size_query(node.value)
        return (measured, literal(node.slice)) if dim is None else (None, ...)
    if isinstance(node, ast.Attribute) and node.attr == "shape":
        return node.value, None
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr == "size":
            return node.func.value, literal(argument(node, 0, "dim"))
        if last_name(node.func) == "len" and node.args:
            return node.args[0], 0
    return None, ...


def is_in_place(source: SourceFile, node: ast.expr) -> bool:
    """Tell whether a node's position is right. In Python 3.11's long f-strings it may not be."""
    try:
        return same_code(ast.parse(f"({source.segment(node)})", mode="eval").body, node)
    except (SyntaxError, ValueError):
        return False


def first_line(node: ast.AST) -> int:
    decorators = getattr(node, "decorator_list", None)
    line: int = (decorators[0] if decorators else node).lineno  # type: ignore[union-attr]
    return line


def lines_text(source: SourceFile, node: Located) -> str:
    """Return the whole lines that a node stands on."""
    starts = source.line_starts
    return source.text[starts[node.lineno - 1] : starts[node.end_lineno or node.lineno]]


def last_name(node: ast.AST | None) -> str:
    """Return `b` for `b`, `a.b` and `a["b"]`."""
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
    """Return the constant that `node` spells, `default` if it is absent, and `...` otherwise."""
    if node is None:
        return default
    return node.value if isinstance(node, ast.Constant) else ...


def is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def is_pure(node: ast.expr) -> bool:
    """Tell whether evaluating an expression twice is harmless and cheap."""
    if isinstance(node, ast.Attribute):
        return is_pure(node.value)
    if isinstance(node, ast.Subscript):
        return is_pure(node.value) and is_pure(node.slice)
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.operand, ast.Constant)
    return isinstance(node, ast.Name | ast.Constant)


def untouchable(node: ast.expr) -> ast.Starred:
    """Make a stand-in for an argument with no expression of its own, so that no fix edits it."""
    return ast.copy_location(ast.Starred(node, ast.Load()), node)


def assigned_value(statement: ast.AST, name: str) -> ast.expr | None:
    """Return what a statement gives to the attribute `name`, also in `a.x, a.y = 1, 2`."""
    if isinstance(statement, ast.AnnAssign):
        return statement.value
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return None
    pairs = [(statement.targets[0], statement.value)]
    if isinstance(pairs[0][0], ast.Tuple) and isinstance(pairs[0][1], ast.Tuple):
        pairs = list(zip(pairs[0][0].elts, pairs[0][1].elts, strict=False))
    return next((v for t, v in pairs if isinstance(t, ast.Attribute) and t.attr == name), None)


def one_line(source: SourceFile, node: Located, limit: int = 60) -> str:
    """Return a node's text, shortened for a message."""
    text = re.sub(r"\s*\n\s*", " ", source.segment(node))
    return text if len(text) <= limit else text[: limit - 3] + "..."
