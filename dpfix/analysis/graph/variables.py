"""The assignments that reach a variable within its own scope."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.calls import passed_for
from dpfix.analysis.graph.control import leaves, statements_before
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File, Function

_PATTERNS = (ast.Tuple, ast.List, ast.Starred)
_BLOCKS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Link(Enum):
    SAME = "It is that very value"
    PART = "It is made from it, as by unpacking, `+=` or `with`"
    MEMBER = "A loop takes it from it"


@dataclass(frozen=True, slots=True)
class Edge:
    """Leads from a variable, an attribute or a call to an expression that gives its value."""

    source: Site
    link: Link = Link.SAME
    statement: ast.stmt | None = None
    """The one that assigns it."""


@dataclass(frozen=True, slots=True)
class Reaching:
    edges: list[Edge]
    """In the order of the code."""
    scope: Site
    """A place in the function, or at the top level, that the variable belongs to."""
    is_from_outside: bool
    """It may still be what a caller or an import has given it."""


def reaching(site: Site) -> Reaching:
    """Find the assignments whose value the name at a site may have."""
    assert isinstance(site.node, ast.Name)
    name, parents = site.node.id, syntax.parents_of(site.file.source, site.node)
    for parent in reversed(parents):
        for clause in getattr(parent, "generators", ()):
            if name in syntax.identifiers(clause.target) and clause.iter not in (
                *parents,
                site.node,
            ):
                return Reaching([Edge(site.at(clause.iter), Link.MEMBER)], site, False)
    scope = scope_of(site.function, name)
    steps = (site, *site.callers()) if parents else ()
    place = next((s for s in steps if s.function is scope and s.file is site.file), None)
    if place is None:
        home = site if scope is site.function else Site(site.file, site.node, scope)
        return Reaching(edges_of(home, stores_of(site.file, scope, name)), home, True)
    live, is_from_outside = _live_stores(place.file, place.node, scope, name)
    return Reaching(edges_of(place, live), place, is_from_outside)


def scope_of(function: Function | None, name: str) -> Function | None:
    """Return the function that a name is local to, or None for a global."""
    while function:
        declared = _declaration(function, name)
        if declared is ast.Global:
            return None
        if name in function.local_names and not declared:
            if name in function.parameter_set or any(_own_stores(function, name)):
                return function
        function = function.outer
    return None


def stores_of(file: File, scope: Function | None, name: str) -> list[syntax.Mention]:
    """Find all that assigns to a variable, also through `global` and `nonlocal`."""
    stores = filter(_binds, file.mentions(name, scope.node if scope else None))
    return [use for use in stores if scope_of(file.enclosing(use.parents), name) is scope]


def edges_of(home: Site, stores: list[syntax.Mention]) -> list[Edge]:
    """Say what each store assigns. Those in the function of `home` keep its callers."""
    edges = []
    for store in stores:
        function, (value, link) = home.file.enclosing(store.parents), _assigned(store)
        at = home.at(value) if function is home.function else Site(home.file, value, function)
        edges.append(Edge(at, link, store.statement))
    return edges


def local_sources(site: Site) -> list[Site]:
    """Return what is assigned to the name at a site, or passed for it by the site's caller."""
    reached = reaching(site)
    found = [edge.source for edge in reached.edges]
    function, caller = reached.scope.function, reached.scope.caller
    if reached.is_from_outside and function and caller:
        given = passed_for(caller.node, function, syntax.last_name(site.node))
        found += [caller.at(given)] if given else []
    return found


def latest_edge(site: Site) -> Edge | None:
    """Return the nearest assignment above the name at a site that reaches it."""
    edges = reaching(site).edges if isinstance(site.node, ast.Name) else []
    own = (edge for edge in reversed(edges) if edge.source.function is site.function)
    return next((edge for edge in own if edge.source.node.lineno < site.node.lineno), None)


@lru_cache(maxsize=256)
def _live_stores(
    file: File, node: syntax.Located, scope: Function | None, name: str
) -> tuple[list[syntax.Mention], bool]:
    """Find the stores that reach a node, and tell whether some path to it has none."""
    place, around = Site(file, node, scope), syntax.parents_of(file.source, node)
    last = _last_sure_assignment(place, name)
    stores = stores_of(file, scope, name)
    return [store for store in stores if _may_reach(store, place, around, last)], last is None


def _assigned(store: syntax.Mention) -> tuple[ast.expr, Link]:
    holder = _holder(store)
    if isinstance(holder, ast.For | ast.AsyncFor | ast.comprehension):
        return holder.iter, Link.MEMBER
    if isinstance(holder, ast.withitem):
        return holder.context_expr, Link.PART
    value = getattr(holder, "value", None) or store.node
    if store.parent is holder:
        return value, Link.PART if isinstance(holder, ast.AugAssign) else Link.SAME
    targets = syntax.unpacked_parts(store.parent) if store.parents[-2] is holder else []  # type: ignore[arg-type]
    parts = syntax.unpacked_parts(value)
    if targets and len(targets) == len(parts):
        return parts[targets.index(store.node)], Link.SAME
    return value, Link.PART


def _holder(store: syntax.Mention) -> ast.AST:
    """Return the statement or clause whose target a store is, or is a part of."""
    return next(p for p in reversed(store.parents) if not isinstance(p, _PATTERNS))


def is_an_assignment(use: syntax.Mention) -> bool:
    """Tell a store from a `del`, a bare annotation or a read."""
    is_declared = isinstance(use.parent, ast.AnnAssign) and use.parent.value is None
    return isinstance(getattr(use.node, "ctx", None), ast.Store) and not is_declared


def _binds(use: syntax.Mention) -> bool:
    if use.receiver or not is_an_assignment(use):
        return False
    holder = _holder(use)
    block = next((p for p in reversed(use.parents) if isinstance(p, _BLOCKS)), None)
    return not isinstance(holder, ast.comprehension) and not isinstance(block, ast.ClassDef)


def _own_stores(function: Function, name: str) -> Iterator[syntax.Mention]:
    stores = filter(_binds, function.file.mentions(name, function.node))
    return (use for use in stores if function.file.enclosing(use.parents) is function)


def _declaration(function: Function, name: str) -> type[ast.AST] | None:
    if name not in function.file.global_words and not function.outer:
        return None
    inner = syntax.statements(function.node)
    declared = (s for s in inner if isinstance(s, ast.Global | ast.Nonlocal) and name in s.names)
    own = (s for s in declared if function.file.enclosing(_parents(function, s)) is function)
    return next(map(type, own), None)


def _parents(function: Function, statement: ast.stmt) -> tuple[ast.AST, ...]:
    return syntax.parents_of(function.file.source, statement)


def _last_sure_assignment(site: Site, name: str) -> ast.stmt | None:
    """Find the nearest statement that assigns to a name on every way to a site."""
    earlier = next((s for s in statements_before(site) if _always_assigns(s, name)), None)
    parents = syntax.parents_of(site.file.source, site.node)
    loops = (p for p in reversed(parents) if isinstance(p, ast.For) and _is_in_body(p, parents))
    loop = next((loop for loop in loops if name in syntax.identifiers(loop.target)), None)
    return loop if loop and not (earlier and earlier.lineno > loop.lineno) else earlier


def _always_assigns(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.If):
        sides = (statement.body, statement.orelse)
        return all(leaves(s) or any(_always_assigns(inner, name) for inner in s) for s in sides)
    if isinstance(statement, ast.With):
        return any(_always_assigns(inner, name) for inner in statement.body)
    targets = () if isinstance(statement, ast.AugAssign) else syntax.stores(statement)
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)


def _may_reach(
    store: syntax.Mention, site: Site, around: tuple[ast.AST, ...], last: ast.stmt | None
) -> bool:
    if site.file.enclosing(store.parents) is not site.function:
        return True  # It may be called at any time.
    if last and _start(store.node) < _start(last):
        return False
    loops = (p for p in around if isinstance(p, ast.For | ast.While) and p in store.parents)
    if any(
        _is_repeated_by(loop, around) and (not last or loop.lineno > last.lineno) for loop in loops
    ):
        return True
    value = _assigned(store)[0]
    has_ended = (value.end_lineno or 0, value.end_col_offset or 0) <= _start(site.node)
    return has_ended and not _are_on_other_sides(store.parents, around)


def _is_in_body(loop: ast.For, parents: tuple[ast.AST, ...]) -> bool:
    return any(statement in parents for statement in loop.body)


def _is_repeated_by(loop: ast.For | ast.While, parents: tuple[ast.AST, ...]) -> bool:
    return isinstance(loop, ast.While) or _is_in_body(loop, parents)


def _are_on_other_sides(earlier: tuple[ast.AST, ...], later: tuple[ast.AST, ...]) -> bool:
    return any(
        any(s in earlier for s in choice.body) and any(s in later for s in choice.orelse)
        for choice in earlier
        if isinstance(choice, ast.If)
    )


def _start(node: syntax.Located) -> tuple[int, int]:
    return node.lineno, node.col_offset
