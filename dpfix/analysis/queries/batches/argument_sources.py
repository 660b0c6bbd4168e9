"""Where the argument of a call comes from, in the caller's own code."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.variables import Edge, Link, latest_edge
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax

_CONVERSIONS = torch_api.CASTS | {"to", "cuda", "cpu", "numpy", "tolist"}


def unconverted(node: ast.expr) -> ast.expr:
    """Return `x` for `x.float().to(device)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in _CONVERSIONS:
            break
        node = node.func.value
    return node


def variable_mentions(site: Site, name: str) -> list[syntax.Mention]:
    """Find a variable's mentions in the site's own function, or at the top level."""
    scope = site.function.node if site.function else None
    found = site.file.mentions(name, scope)
    return [m for m in found if isinstance(m.node, ast.Name) and m.function is scope]


def binding(site: Site, node: ast.expr) -> ast.stmt | None:
    """Return the latest assignment or loop that does more to a variable than convert it."""
    edge = _making_edge(site, node)
    return edge.statement if edge else None


def source_of(site: Site, node: ast.expr) -> ast.expr:
    """Return the expression that a variable was given, or else the node itself."""
    edge = _making_edge(site, node)
    made = edge.source.node if edge and edge.link is Link.SAME else node
    return made if isinstance(made, ast.expr) else node


def _making_edge(site: Site, node: ast.expr) -> Edge | None:
    variable = unconverted(node)
    edge = latest_edge(site.at(variable))
    if edge and isinstance(value := edge.source.node, ast.expr):
        if syntax.same_code(unconverted(value), variable):
            return _making_edge(site, value)
    return edge


def come_together(site: Site, first: ast.expr, second: ast.expr) -> bool:
    """Whether two arguments are parts of one batch, as in `for images, captions in loader`."""
    whole = _whole(site, first)
    return whole is not None and whole == _whole(site, second)


def _whole(site: Site, node: ast.expr) -> ast.AST | str | None:
    source = source_of(site, node)
    source = unconverted(source.body if isinstance(source, ast.IfExp) else source)
    if isinstance(source, ast.Subscript | ast.Attribute):
        return None if syntax.is_self(source.value) else ast.unparse(source.value)
    statement = binding(site, source)
    is_unpacked = isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Tuple)
    return statement if is_unpacked or isinstance(statement, ast.For) else None


def measures_samples(site: Site, node: ast.expr, batch: ast.expr) -> bool:
    """Whether it is `[len(row) for row in rows]`, with the batch made of those `rows`."""
    source = source_of(site, node)
    if not isinstance(source, ast.ListComp) or syntax.size_query(source.elt)[1] != 0:
        return False
    rows = syntax.last_name(source.generators[0].iter)
    return rows in syntax.identifiers(source_of(site, batch))


def outlasts_the_batch(site: Site, node: ast.expr, batch: ast.expr) -> bool:
    """Whether a loop around the call gives `batch` a new value each time, and `node` none."""
    loops = [p for p in syntax.parents_of(site.file.source, site.node) if isinstance(p, ast.For)]
    if not loops or not syntax.is_pure(unconverted(node)):
        return False
    stored = {
        syntax.last_name(inner)
        for inner in ast.walk(loops[-1])
        if isinstance(getattr(inner, "ctx", None), ast.Store)
    }
    is_new = not stored.isdisjoint(syntax.identifiers(batch))
    return is_new and stored.isdisjoint(syntax.identifiers(unconverted(node)))
