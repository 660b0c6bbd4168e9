"""The tests and loops that decide whether a piece of code runs, and how often."""

import ast
from collections.abc import Iterator
from itertools import pairwise

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax

Precondition = tuple[Site, bool]
"""A test, and the outcome that it must have."""

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LEAVING = (ast.Return, ast.Continue, ast.Break, ast.Raise)


def local_parents(site: Site) -> list[ast.AST]:
    """Return the nodes from the function or file around a site, inward, to the site's own."""
    parents = syntax.parents_of(site.file.source, site.node)
    start = max((i for i, node in enumerate(parents) if isinstance(node, _SCOPES)), default=0)
    return [*parents[start:], site.node]


def statements_before(site: Site) -> Iterator[ast.stmt]:
    """Yield those of a site's function that run before it on every path, the nearest first."""
    for parent, child in reversed(list(pairwise(local_parents(site)))):
        for block in (getattr(parent, part, None) for part in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and child in block:
                yield from reversed(block[: block.index(child)])


def guards_at(site: Site) -> list[Precondition]:
    """Find the tests in a site's function, outermost first. `if a: return` guards what follows."""
    found: list[tuple[ast.expr, bool]] = []
    chain = local_parents(site)
    for parent, child in pairwise(chain):
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            body = parent.body if isinstance(parent.body, list) else [parent.body]
            found.append((parent.test, child in body))
        elif isinstance(parent, ast.BoolOp) and isinstance(child, ast.expr):
            earlier = parent.values[: parent.values.index(child)]
            found += ((value, isinstance(parent.op, ast.And)) for value in earlier)
        for choice in _choices_before(parent, child):
            if leaves(choice.body) != leaves(choice.orelse):
                found.append((choice.test, leaves(choice.orelse)))
    return [(site.at(test), outcome) for test, outcome in found]


def guards_on_the_way(site: Site) -> list[Precondition]:
    """Find the tests around a site, and around each call that leads to it."""
    return [guard for step in reversed([site, *site.callers()]) for guard in guards_at(step)]


def nested_exits_before(site: Site) -> Iterator[Site]:
    """Find the tests inside an earlier `if` that may leave. They guard a site on some paths."""
    for parent, child in pairwise(local_parents(site)):
        for choice in _choices_before(parent, child):
            inner = [node for node in syntax.statements(choice) if isinstance(node, ast.If)]
            yield from (site.at(n.test) for n in inner if leaves(n.body) or leaves(n.orelse))


def loops_around(site: Site) -> list[Site]:
    """Find the loops that repeat a site, innermost first, also in its callers."""
    return [
        step.at(parent)
        for step in (site, *site.callers())
        for parent in reversed(local_parents(step)[:-1])
        if isinstance(parent, ast.For | ast.While)
    ]


def innermost_loop(site: Site) -> syntax.Located | None:
    return next((loop.node for loop in loops_around(site)), None)


def _choices_before(parent: ast.AST, child: ast.AST) -> list[ast.If]:
    for field in ("body", "orelse", "finalbody"):
        block = getattr(parent, field, None)
        if isinstance(block, list) and child in block:
            return [node for node in block[: block.index(child)] if isinstance(node, ast.If)]
    return []


def leaves(block: list[ast.stmt]) -> bool:
    """Tell whether control never gets past the end of a block."""
    return bool(block) and (isinstance(block[-1], _LEAVING) or is_an_exit(block[-1]))


def is_an_exit(statement: ast.AST) -> bool:
    """Tell whether a statement is `sys.exit()` or one of its kin."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func) in ("sys.exit", "exit", "quit")
