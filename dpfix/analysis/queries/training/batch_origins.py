"""Where the arguments of a training call come from, from one step to the next."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpfix.analysis import hints
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Items,
    Loader,
    Module,
    Routine,
    Site,
    Value,
    force,
    forced_leaves,
)
from dpfix.analysis.graph.control import loops_around
from dpfix.analysis.graph.value_graph import ValueGraph, history, operands
from dpfix.analysis.graph.variables import reaching
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.runs.traced import TracedRun

_CONVERSIONS = frozenset(["Variable", "list", "tuple", "len", "int", "float", "dict"])
_REFILLS = ("copy_", "normal_", "uniform_", "random_")
_COUNTERS = frozenset(["range", "xrange", "trange", "count"])


@dataclass(slots=True)
class ArgumentHistory:
    """What goes into one argument."""

    calls: set[ast.AST] = field(default_factory=set)
    """The calls whose results it is computed from, in this step or an earlier one."""
    loaders: list[Loader] = field(default_factory=list)
    varies: bool = False
    """Each step may get another value."""
    has_rows: bool = False
    """It is cut from a larger tensor, drawn at random, or named as a batch by code out of sight."""


def argument_history(run: TracedRun, site: Site, argument: ast.expr) -> ArgumentHistory:
    """Follow an argument of the call at a site back to where its data comes from."""
    graph = run.program.remember(("graph", run), lambda: _RunGraph(run))
    reader = _HistoryReader(run, graph, site.node)
    for step in history(site.at(argument), reader.inputs):
        reader.note(step)
    return reader.history


class _RunGraph(ValueGraph):
    """Knows the attributes that a script's run has stored, as `set_input` stores `self.real`."""

    def __init__(self, run: TracedRun) -> None:
        super().__init__(run.program)
        self._run = run

    def mentions(self, name: str) -> Iterator[tuple[Site, syntax.Mention]]:
        for frame in filter(None, (self._run.start, *self._run.frames.values())):
            uses = frame.function.mentions(name) if frame.function else ()
            yield from ((frame.site(use.node), use) for use in uses if use.is_own)


@dataclass(slots=True)
class _HistoryReader:
    """Notes what each step towards one argument says about its batches."""

    run: TracedRun
    graph: ValueGraph
    call: ast.AST
    history: ArgumentHistory = field(default_factory=ArgumentHistory)
    seen: set[tuple[ast.AST, Site | None]] = field(default_factory=set)

    def inputs(self, site: Site) -> list[Site]:
        node = site.node
        if node is self.call or _is_a_size(node):
            return []
        if not _is_a_variable(node):
            is_called = isinstance(node, ast.Call) and not isinstance(node.func, ast.Name)
            return [*operands(site), *([site.at(getattr(node, "func", node))] * is_called)]
        edges = self.graph.sources(site).edges
        given = [edge.source for edge in edges if not isinstance(edge.statement, ast.For)]
        return given + [part for refill in self._refills(site) for part in operands(refill)[1:]]

    def note(self, site: Site) -> None:
        node = site.node
        if _is_a_size(node):
            return
        if isinstance(node, ast.Call):
            self._call(site, node)
        elif isinstance(node, ast.Subscript):
            self._subscript(site, node)
        elif isinstance(node, ast.expr) and _is_a_variable(node):
            self._variable(site, node)

    def _variable(self, site: Site, node: ast.expr) -> None:
        sources, is_hinted = self.graph.sources(site), hints.looks_like_batch_source
        for edge in sources.edges:
            if isinstance(edge.statement, ast.For):
                self._drawn(edge.source, edge.statement.iter)
                if force(self.run.value_at(site, node)) is UNKNOWN:
                    self.history.has_rows |= is_hinted(syntax.last_name(node))
        if sources.is_launched:
            self.history.varies = True
            self.history.has_rows |= is_hinted(syntax.last_name(node))
        for refill in self._refills(site):
            self.history.varies = True
            self.history.has_rows |= syntax.last_name(getattr(refill.node, "func", None)) != "copy_"

    def _call(self, site: Site, call: ast.Call) -> None:
        self.history.calls.add(call)
        if not loops_around(site):
            return
        name, dotted = syntax.last_name(call.func), site.file.dotted(call.func)
        callee = self.run.value_at(site, call.func) if not dotted.startswith("torch") else UNKNOWN
        if dotted.startswith(("torch.rand", "torch.normal", "numpy.random.")):
            self.history.varies = self.history.has_rows = True
        elif name == "next" and call.args:
            self._drawn(site, call.args[0])
        elif dotted.startswith(("torch.", "numpy.")) or name in _CONVERSIONS:
            return
        elif type(callee) is Routine or not (name in torch_api.METHODS or type(callee) is Module):
            self.history.varies = True
            self.history.has_rows |= self._gives_batches(callee, name)

    def _subscript(self, site: Site, node: ast.Subscript) -> None:
        """Note a slice with changing bounds as a batch. `x[i]` is a sample."""
        first = (getattr(node.slice, "elts", None) or [node.slice])[0]
        names = [name for name in ast.walk(first) if isinstance(name, ast.Name)]
        edges = (edge for name in names for edge in self.graph.sources(site.at(name)).edges)
        if loops_around(site) and any(loops_around(edge.source) for edge in edges):
            self.history.varies = True
            self.history.has_rows |= isinstance(first, ast.Slice)

    def _gives_batches(self, callee: Value, name: str) -> bool:
        """Whether a function of the project's slices or stacks, or another's name hints so."""
        if type(callee) is not Routine:
            return hints.looks_like_batch_source(name)
        code = callee.function.node
        slices = (node.slice for node in ast.walk(code) if isinstance(node, ast.Subscript))
        firsts = (cut.elts[0] if isinstance(cut, ast.Tuple) and cut.elts else cut for cut in slices)
        return bool(syntax.calls_in(code, "stack", "pad_sequence", "randint", "choice")) or any(
            isinstance(cut, ast.Slice) and cut.lower and cut.upper for cut in firsts
        )

    def _drawn(self, site: Site, source: ast.expr) -> None:
        """Note that each step takes a member of `source`."""
        if isinstance(source, ast.Call):
            name = syntax.last_name(source.func)
            callee = self.run.value_at(site, source.func)
            if name in _COUNTERS:
                return
            if (
                type(callee) is not Routine
                and source.args
                and not hints.looks_like_batch_source(name)
            ):
                # `enumerate`, `zip`, `iter` and progress bars hand on what they are given.
                for inner in source.args:
                    self._drawn(site, inner)
                return
            self.history.varies = True
            self.history.has_rows |= self._gives_batches(callee, name)
            self.history.loaders += self._loaders_from(site, source)
            if isinstance(source.func, ast.Attribute) and type(callee) is not Routine:
                self._drawn(site, source.func.value)
            return
        if isinstance(source, ast.Constant):
            return
        value = self.run.value_at(site, source)
        loaders = [option for option in forced_leaves(value) if type(option) is Loader]
        edges = reaching(site.at(source)).edges if isinstance(source, ast.Name) else []
        made = [edge.source.node for edge in edges if isinstance(edge.statement, ast.Assign)]
        self.history.loaders += loaders
        self.history.varies = True
        if not loaders and (source, site.caller) not in self.seen:
            self.seen.add((source, site.caller))
            for call in (node for node in made if isinstance(node, ast.Call)):
                self._drawn(site, call)
            if type(force(value)) is not Items:
                self.history.has_rows |= hints.looks_like_batch_source(syntax.last_name(source))

    def _loaders_from(self, site: Site, call: ast.Call) -> Iterator[Loader]:
        """Find the loaders that a call is given or builds."""
        given = [self.run.value_at(site, node) for node in call.args]
        for event in self.run.facts.of("torch.utils.data.DataLoader"):
            if any(step.node is call for step in (event.site, *event.site.callers())):
                given.append(event.result)
        return (value for value in given if type(value) is Loader)

    def _refills(self, variable: Site) -> Iterator[Site]:
        """Find where old code fills one tensor anew for each step: `x.data.copy_(batch)`."""
        for site in self.run.calls_named(*_REFILLS):
            assert isinstance(site.node, ast.Call)
            if site.file is variable.file and loops_around(site):
                if _root(site.node.func) == syntax.last_name(variable.node):
                    yield site


def _is_a_size(node: ast.AST) -> bool:
    return isinstance(node, ast.expr) and syntax.size_query(node)[0] is not None


def _is_a_variable(node: ast.AST) -> bool:
    is_own = isinstance(node, ast.Attribute) and syntax.is_self(node.value)
    return is_own or (isinstance(node, ast.Name) and not syntax.is_self(node))


def _root(node: ast.expr) -> str:
    """Return `x` for `x.data.resize_(n).copy_` and for `self.x.copy_`."""
    while isinstance(node, ast.Call | ast.Attribute):
        inner = node.func if isinstance(node, ast.Call) else node.value
        if syntax.is_self(inner):
            break
        node = inner
    return syntax.last_name(node)
