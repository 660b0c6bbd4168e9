"""The expressions that the sizes in a call come from."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.values import Site, Value
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.argument_uses import passed_for
from dpfix.analysis.runs.replica_run import ReplicaRun
from dpfix.analysis.runs.starts import Summary


def size_sources(site: Site) -> list[Site]:
    """Looks through arithmetic, local names and the parameters of helpers."""
    sizes = site.node.args if isinstance(site.node, ast.Call) else []
    seen: set[ast.AST] = set()
    return [source for node in (site.node, *sizes) for source in _behind(site.at(node), seen)]


def _behind(site: Site, seen: set[ast.AST]) -> Iterator[Site]:
    node, function = site.node, site.function
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.IfExp | ast.Tuple | ast.List):
        parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        yield from (source for part in parts for source in _behind(site.at(part), seen))
    elif isinstance(node, ast.Name) and function and node.id in function.local_names:
        if site.caller and (given := passed_for(site.caller.node, function, node.id)):
            yield from _behind(site.caller.at(given), seen)
        for use in function.mentions(node.id):
            if use.is_store and not use.receiver and (value := _assigned(use)):
                yield from _behind(site.at(value), seen)
    else:
        yield site


def _assigned(store: syntax.Mention) -> ast.expr | None:
    value = getattr(store.statement, "value", None)
    if isinstance(store.parent, ast.Tuple):
        pairs = zip(store.parent.elts, getattr(value, "elts", ()), strict=False)
        return next((part for target, part in pairs if target is store.node), None)
    return value


def defaulted_parameter(source: Site) -> str:
    """`width` in `width = width or lengths.max()`, or the same under `if width is None:`."""
    function = source.function
    statement = syntax.statement_among(syntax.parents_of(source.file.source, source.node))
    for name in (getattr(target, "id", "") for target in syntax.stores(statement)):
        if function and syntax.literal(function.defaults.get(name), ...) is None:
            return name
    return ""


def stored_value(program: Program, summary: Summary, source: Site) -> Value | None:
    """That of `self.size`, `options.size` or a global, as a replica reads it."""
    if not (isinstance(source.node, ast.expr) and syntax.is_pure(source.node)):
        return None
    root = program.blueprint(summary.cls).module
    frame = Frame(ReplicaRun(program, root=root), source.file, source.function, {"self": root})
    return frame.eval(source.node)
