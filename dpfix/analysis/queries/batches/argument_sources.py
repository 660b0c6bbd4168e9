"""Where the argument of a call comes from, in the caller's own code."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax

_CONVERSIONS = torch_api.CASTS | {"to", "cuda", "cpu", "numpy", "tolist"}


def unconverted(node: ast.expr) -> ast.expr:
    """`x` for `x.float().to(device)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in _CONVERSIONS:
            break
        node = node.func.value
    return node


def variable_mentions(site: Site, name: str) -> list[syntax.Mention]:
    """Those in the site's own function, or at the top level."""
    scope = site.function.node if site.function else None
    found = site.file.mentions(name, scope)
    return [m for m in found if isinstance(m.node, ast.Name) and m.function is scope]


def binding(site: Site, node: ast.expr) -> ast.AST | None:
    """The latest assignment or loop that does more to a variable than convert it."""
    node = unconverted(node)
    for store in reversed(variable_mentions(site, node.id) if isinstance(node, ast.Name) else []):
        if store.is_store and store.node.lineno < node.lineno:
            statement = store.statement
            values = getattr(statement, "value", None)
            converted = (unconverted(v) for v in getattr(values, "elts", [values]) if v)
            if not any(syntax.same_code(value, node) for value in converted):
                return statement
    return None


def source_of(site: Site, node: ast.expr) -> ast.expr:
    """The expression that a variable was given, or else the node itself."""
    statement = binding(site, node)
    is_plain = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
    return statement.value if isinstance(statement, ast.Assign) and is_plain else node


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
    """`[len(row) for row in rows]`, where the batch is made of the same `rows`."""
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
