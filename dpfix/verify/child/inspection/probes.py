"""Compiles a file so that each expression shows its value to a function, and keeps that value."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from dpfix.observations import Spot, expressions_in, spots_in
from dpfix.verify.protocol import Position

WATCHER = "__dpfix_watch__"
"""The builtin that is called with a probe's number and the value."""
_WATCHED = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare)
# Patterns and annotations allow no calls, and f-strings have wrong positions before Python 3.12.
_UNWATCHED_FIELDS = ("annotation", "returns", "pattern", "type_params")


@dataclass(eq=False)
class Probe:
    spot: Spot
    span: Position
    holder: Spot | None = None
    """None for a parameter."""
    holder_lines: range = range(0)
    position: int = 0
    name: str = ""
    """The code, if it only reads a variable or an attribute."""
    is_written: bool = False
    """The statement changes this value in place, so a copy would not do."""
    ran: bool = False
    counts: dict[object, int] = field(default_factory=dict)
    tensor: Callable[[], Any] = lambda: None
    """Its latest value, if that is a tensor and still exists."""
    time: int = 0


def compile_watched(source: bytes, path: str, real_path: str, probes: list[Probe]) -> CodeType:
    """Compile a file with a probe on each expression, and add those to `probes`."""
    tree = ast.parse(source, path)
    _Inserter(spots_in(real_path, tree), probes).visit_all(tree)
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


class _Inserter:
    def __init__(self, spots: dict[ast.AST, Spot], probes: list[Probe]) -> None:
        self.spots = spots
        self.probes = probes
        self.holder: ast.AST | None = None
        self.positions: dict[ast.expr, int] = {}
        self.written: set[ast.AST] = set()

    def visit_all(self, node: ast.AST) -> None:
        for name, value in ast.iter_fields(node):
            if name not in _UNWATCHED_FIELDS:
                if isinstance(value, ast.AST):
                    setattr(node, name, self._visit(value))
                elif isinstance(value, list):
                    value[:] = [self._visit(v) if isinstance(v, ast.AST) else v for v in value]

    def _visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.JoinedStr) or _is_compiled_elsewhere(node):
            return node
        is_simple = isinstance(node, ast.stmt) and not {"body", "cases"} & set(node._fields)
        is_holder = self.holder is None and (is_simple or isinstance(node, ast.expr))
        if is_holder:
            self.holder = node
            self.positions = {inner: at for at, inner in enumerate(expressions_in(node))}
        if changed := _changed_by(node):
            self.written.add(changed)
        probe = self._probe(node)
        self.visit_all(node)
        if isinstance(node, ast.FunctionDef):
            self._watch_parameters(node)
        if is_holder:
            self.holder = None
        return self._watched(node, probe) if probe and isinstance(node, ast.expr) else node

    def _probe(self, node: ast.AST) -> Probe | None:
        if not isinstance(node, _WATCHED) or not isinstance(_context(node), ast.Load):
            return None
        holder: Any = self.holder
        return Probe(
            self.spots[node],
            _span(node),
            self.spots[holder],
            range(holder.lineno, holder.end_lineno + 1),
            self.positions[node],
            _dotted(node),
            is_written=node in self.written,
        )

    def _watch_parameters(self, function: ast.FunctionDef) -> None:
        given = function.args
        start = 0 if ast.get_docstring(function) is None else 1
        for parameter in (*given.posonlyargs, *given.args, *given.kwonlyargs):
            value = ast.copy_location(ast.Name(parameter.arg, ast.Load()), parameter)
            call = self._watched(value, Probe(self.spots[parameter], _span(parameter)))
            function.body.insert(start, ast.copy_location(ast.Expr(call), parameter))

    def _watched(self, node: ast.expr, probe: Probe) -> ast.expr:
        number = ast.Constant(len(self.probes))
        self.probes.append(probe)
        return ast.copy_location(ast.Call(ast.Name(WATCHER, ast.Load()), [number, node], []), node)


def _context(node: ast.AST) -> object:
    return getattr(node, "ctx", ast.Load())


def _changed_by(node: ast.AST) -> ast.AST | None:
    """Return what a node changes in place: `out` in `out[i] = x` and in `out.add_(x)`."""
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Attribute) and node.attr.endswith("_") and node.attr[0] != "_":
        return node.value
    return None


def _is_compiled_elsewhere(node: ast.AST) -> bool:
    """Return whether Numba or its like compiles a function, and so could not call a probe."""
    names = (
        _dotted(getattr(decorator, "func", decorator))
        for decorator in getattr(node, "decorator_list", ())
    )
    return any(name.endswith(("jit", "vectorize")) for name in names)


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _span(node: Any) -> Position:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
