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
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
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


def arguments_in(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def argument_history(run: TracedRun, site: Site, argument: ast.expr) -> ArgumentHistory:
    tracer = _Tracer(run, site.node)
    tracer.follow(site, argument)
    return tracer.history


@dataclass(slots=True)
class _Tracer:
    """Follows names back to their assignments, through loops and callers."""

    run: TracedRun
    call: ast.AST
    history: ArgumentHistory = field(default_factory=ArgumentHistory)
    seen: set[tuple[ast.AST, Site | None]] = field(default_factory=set)

    def follow(self, site: Site, node: ast.AST) -> None:
        if (node, site.caller) in self.seen:
            return
        self.seen.add((node, site.caller))
        if isinstance(node, ast.expr) and syntax.size_query(node)[0]:
            return
        if isinstance(node, ast.Name):
            self._variable(site, node)
        elif isinstance(node, ast.Attribute) and syntax.is_self(node.value):
            self._attribute(site, node)
        else:
            if isinstance(node, ast.Call):
                self._call(site.at(node), node)
            elif isinstance(node, ast.Subscript):
                self._subscript(site.at(node), node)
            if node is not self.call:
                for child in ast.iter_child_nodes(node):
                    self.follow(site, child)

    def _call(self, site: Site, call: ast.Call) -> None:
        self.history.calls.add(call)
        if not _is_repeated(site):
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
        """`x[start:end]` or `x[order]` is a batch, if the bounds change. `x[i]` is a sample."""
        first = (getattr(node.slice, "elts", None) or [node.slice])[0]
        names = [name for name in ast.walk(first) if isinstance(name, ast.Name)]
        stores = (store for name in names for store in _stores_reaching(site, name))
        if _is_repeated(site) and any(
            isinstance(store, ast.For) or _is_repeated(site.at(store)) for store in stores
        ):
            self.history.varies = True
            self.history.has_rows |= isinstance(first, ast.Slice)

    def _gives_batches(self, callee: Value, name: str) -> bool:
        """A function of the project's that slices or stacks, or an unknown one by its name."""
        if type(callee) is not Routine:
            return hints.looks_like_batch_source(name)
        code = callee.function.node
        slices = (node.slice for node in ast.walk(code) if isinstance(node, ast.Subscript))
        firsts = (cut.elts[0] if isinstance(cut, ast.Tuple) and cut.elts else cut for cut in slices)
        return bool(syntax.calls_in(code, "stack", "pad_sequence", "randint", "choice")) or any(
            isinstance(cut, ast.Slice) and cut.lower and cut.upper for cut in firsts
        )

    def _drawn(self, site: Site, source: ast.expr) -> None:
        """Each step takes a member of `source`."""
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
        stores = list(_stores_reaching(site, source)) if isinstance(source, ast.Name) else []
        made = [s.value for s in stores if isinstance(s, ast.Assign) and s.value is not source]
        self.history.loaders += loaders
        self.history.varies = True
        if not loaders and (source, site.caller) not in self.seen:
            self.seen.add((source, site.caller))
            for call in (node for node in made if isinstance(node, ast.Call)):
                self._drawn(site, call)
            if type(force(value)) is not Items:
                self.history.has_rows |= hints.looks_like_batch_source(syntax.last_name(source))

    def _loaders_from(self, site: Site, call: ast.Call) -> Iterator[Loader]:
        """Those that a call is given or builds."""
        given = [self.run.value_at(site, node) for node in call.args]
        for event in self.run.facts.of("torch.utils.data.DataLoader"):
            if any(step.node is call for step in (event.site, *event.site.callers())):
                given.append(event.result)
        return (value for value in given if type(value) is Loader)

    def _variable(self, site: Site, name: ast.Name) -> None:
        for parent in reversed(syntax.parents_of(site.file.source, name)):
            for clause in getattr(parent, "generators", ()):
                if name.id in syntax.identifiers(clause.target):
                    self.follow(site, clause.iter)
                    return
        self._refills(site.file, name.id)
        for store in _stores_reaching(site, name):
            if isinstance(store, ast.For):
                self._drawn(site, store.iter)
                if force(self.run.value_at(site, name)) is UNKNOWN:
                    self.history.has_rows |= hints.looks_like_batch_source(name.id)
            elif isinstance(store, ast.FunctionDef):
                self._parameter(site, name.id)
            elif value := _value_for(store, name.id):
                self.follow(site, value)

    def _refills(self, file: File, name: str) -> None:
        """Old code keeps one tensor, and fills it for each step: `x.data.copy_(batch)`."""
        for site in self.run.calls_named(*_REFILLS):
            call = site.node
            assert isinstance(call, ast.Call)
            if site.file is file and name == _root(call.func) and _is_repeated(site):
                self.history.varies = True
                self.history.has_rows |= syntax.last_name(call.func) != "copy_"
                for source in call.args:
                    self.follow(site, source)

    def _parameter(self, site: Site, name: str) -> None:
        function, caller = site.function, site.caller
        if not (function and name in function.parameter_names):
            # A global, or a variable of the function around a closure.
            outer = function.outer if function else None
            for step in site.callers():
                if step.function is outer and step.file is site.file:
                    self._variable(step, ast.copy_location(ast.Name(name), step.node))
        elif caller and isinstance(caller.node, ast.Call):
            position = function.parameter_names.index(name) - function.is_method
            spread = [node for node in caller.node.args if isinstance(node, ast.Starred)]
            given = syntax.argument(caller.node, position, name) if position >= 0 else None
            for node in spread or filter(None, [given]):
                self.follow(caller, node)
        else:
            self.history.varies = True
            self.history.has_rows |= hints.looks_like_batch_source(name)

    def _attribute(self, site: Site, read: ast.Attribute) -> None:
        """`self.real`, which a method such as `set_input` may have stored."""
        self._refills(site.file, read.attr)
        for frame in filter(None, (self.run.start, *self.run.frames.values())):
            for use in frame.function.mentions(read.attr) if frame.function else ():
                if use.is_own and use.is_store and (value := _value_for(use.statement, read.attr)):
                    self.follow(frame.site(value), value)


def _root(node: ast.expr) -> str:
    """`x` in `x.data.resize_(n).copy_` and in `self.x.copy_`."""
    while isinstance(node, ast.Call | ast.Attribute):
        inner = node.func if isinstance(node, ast.Call) else node.value
        if syntax.is_self(inner):
            break
        node = inner
    return syntax.last_name(node)


def _is_repeated(site: Site) -> bool:
    return any(
        isinstance(parent, ast.For | ast.While)
        for step in (site, *site.callers())
        for parent in syntax.parents_of(step.file.source, step.node)
    )


def _value_for(statement: ast.AST, name: str) -> ast.expr | None:
    """What a statement computes a name from: `b` for `y` in `x, y = a, b`."""
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Assign) and isinstance(value, ast.Tuple):
        for target, part in zip(
            getattr(statement.targets[0], "elts", ()), value.elts, strict=False
        ):
            if syntax.last_name(target) == name:
                return part
    return value


def _binds(statement: ast.AST, name: str) -> bool:
    targets = [statement.target] if isinstance(statement, ast.For) else syntax.stores(statement)
    nodes = (node for target in targets for node in ast.walk(target))
    return any(type(n) is ast.Name and n.id == name and type(n.ctx) is ast.Store for n in nodes)


def _stores_reaching(site: Site, name: ast.Name) -> Iterator[ast.stmt]:
    """The statements that may have given a name its value. A `def` stands for its callers."""
    parents = syntax.parents_of(site.file.source, name)
    parents = parents or syntax.parents_of(site.file.source, site.node)
    for parent, child in zip(parents[-2::-1], parents[::-1], strict=False):
        for block in (getattr(parent, part, ()) for part in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and child in block:
                for earlier in reversed(block[: block.index(child)]):
                    yield from _stores_in(earlier, name.id)
                    if isinstance(earlier, ast.Assign) and _binds(earlier, name.id):
                        return
        if isinstance(parent, ast.FunctionDef) or (
            isinstance(parent, ast.For) and _binds(parent, name.id)
        ):
            yield parent
            return
        if isinstance(parent, ast.For | ast.While):
            yield from _stores_in(parent, name.id)


def _stores_in(statement: ast.stmt, name: str) -> Iterator[ast.stmt]:
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        for inner in (statement, *syntax.statements(statement)):
            if isinstance(inner, ast.stmt) and _binds(inner, name):
                yield inner
