"""The expressions that the sizes in a call come from."""

import ast

from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Site, Value
from dpfix.analysis.graph.value_graph import history, operands
from dpfix.analysis.graph.variables import local_sources, scope_of
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.runs.replica_run import ReplicaRun

_ARITHMETIC = (ast.BinOp, ast.BoolOp, ast.IfExp, ast.Tuple, ast.List)


def size_sources(site: Site) -> list[Site]:
    """Follow the sizes at a site back through arithmetic, local names and helpers' parameters."""

    def is_a_step(step: Site) -> bool:
        is_local = isinstance(step.node, ast.Name) and scope_of(step.function, step.node.id)
        return bool(is_local) or isinstance(step.node, _ARITHMETIC)

    def inputs(step: Site) -> list[Site]:
        if step is site and isinstance(site.node, ast.Call):
            return [site.at(size) for size in site.node.args]
        if not is_a_step(step):
            return []
        return local_sources(step) if isinstance(step.node, ast.Name) else operands(step)

    return [step for step in history(site, inputs) if not is_a_step(step)]


def defaulted_parameter(source: Site) -> str:
    """Return `width` for `width = width or lengths.max()`, or that under `if width is None`."""
    function = source.function
    statement = syntax.statement_among(syntax.parents_of(source.file.source, source.node))
    for name in (getattr(target, "id", "") for target in syntax.stores(statement)):
        if function and syntax.literal(function.defaults.get(name), ...) is None:
            return name
    return ""


def stored_value(program: Program, summary: Summary, source: Site) -> Value | None:
    """Evaluate `self.size`, `options.size` or a global, as a replica reads it."""
    if not (isinstance(source.node, ast.expr) and syntax.is_pure(source.node)):
        return None
    root = program.blueprint(summary.cls).module
    frame = Frame(ReplicaRun(program, root=root), source.file, source.function, {"self": root})
    return frame.eval(source.node)
