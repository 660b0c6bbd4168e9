"""The places where interpretation starts: constructors, forward methods and scripts."""

import ast
from functools import partial

from dpfix.analysis.domain.facts import Blueprint, StaleUse, Summary
from dpfix.analysis.domain.joins import join_results
from dpfix.analysis.domain.values import Module, Object, Place, Routine, Value, options
from dpfix.analysis.interpreter.frame import Analysis, Frame, Run
from dpfix.analysis.interpreter.functions import run_body
from dpfix.analysis.libraries.tensors.mixing import meet, parts
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function, Lineage
from dpfix.analysis.runs.parameters import forward_arguments, supplied_arguments
from dpfix.analysis.runs.replica_run import ReplicaRun
from dpfix.analysis.runs.setup_run import SetupRun

_NOT_SETUP = {"__init__", "forward", "__call__", "__setstate__"}


def start_blueprint(program: Analysis, cls: Class) -> tuple[Blueprint, Run]:
    run = SetupRun(program)
    run.root = Module(None, cls, attributes={}, made_by=run)
    return Blueprint(run.root, run.facts), run


def fill_blueprint(run: Run, cls: Class) -> None:
    lineage = run.program.lineage(cls)
    initialiser = lineage.method("__init__")
    if initialiser and not run.program.is_library_to(cls.file, initialiser):
        _enter(run, initialiser, run.root)
    elif run.root:
        run.root.layer = lineage.torch_layer or ""
    run.late = run.initialised = True
    for ancestor in lineage.classes:
        if ancestor.file is cls.file or not run.program.imports.is_crowded(ancestor.file.path):
            for method in ancestor.methods.values():
                if _finishes_construction(run, lineage, method):
                    _enter(run, method, run.root)


def _finishes_construction(run: Run, lineage: Lineage, method: Function) -> bool:
    """Tell whether a method assigns attributes and only other code calls it, as with `build`."""
    name = method.name
    return (
        name not in _NOT_SETUP
        and method not in run.facts.entered
        and lineage.method(name) is method
        and method.is_method
        and run.program.remember(("assigns", method), partial(_assigns_an_attribute, method))
        and not any(use.is_own for cls in lineage.classes for use in cls.mentions(name))
    )


def _assigns_an_attribute(method: Function) -> bool:
    for statement in syntax.statements(method.node):
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            name = syntax.last_name(call.func)
            sets_own = name == "setattr" and any(map(syntax.is_self, call.args[:1]))
            if sets_own or name in ("register_buffer", "add_module"):
                return True
        elif not isinstance(statement, ast.AugAssign):
            stores = (t for t in syntax.stores(statement) if isinstance(t, ast.Attribute))
            if any(syntax.is_self(store.value) for store in stores):
                return True
    return False


def run_forward(program: Analysis, cls: Class, entry: Function) -> Summary:
    module = program.blueprint(cls).module
    run = ReplicaRun(program, root=module)
    rebound = (module.attributes or {}).get("forward")
    routines = [v for v in options(rebound.value) if type(v) is Routine] if rebound else []
    results = []
    for function in [routine.function for routine in routines if routine.receiver] or [entry]:
        frame = Frame(run, function.file, function, forward_arguments(function, run.facts))
        if function.positional:
            frame.names[function.positional[0].arg] = module
        results.append(run_body(frame))
        _gather(frame)
    if rebound and routines and run.facts.weight_uses:
        run.facts.stale_uses.append(StaleUse(rebound.assignments[0].site, rebound, routines[0]))
    return Summary(cls, entry, run.facts, join_results(results), run.facts.weight_uses > 0)


def _gather(frame: Frame) -> None:
    """Report a CPU tensor in what forward returns as a meeting, as DataParallel accepts none."""
    frame.run.facts.returns += frame.returns
    for site, value in frame.returns:
        frame.names, frame.branch, frame.maybe_unbound = site.names, site.branch, frozenset()
        node: ast.expr = site.node  # type: ignore[assignment]
        for part in parts(node, value):
            if any(origin.place is Place.CPU for origin in part[2].origins):
                meet(frame, node, part, [], "returned")


def run_setup(run: Run, start: Function | File) -> None:
    """Run a script's top level, or a function with whatever its callers supply."""
    if isinstance(start, File):
        run.top = Frame(run, start)
        run.top.execute(start.source.tree.body)
        run.facts.names = run.top.names
        return
    receiver: Value | None = None
    if start.owner and start.is_method:
        lineage = run.program.lineage(start.owner)
        if lineage.is_module:
            receiver = Module(None, start.owner)
        else:
            receiver = Object(start.owner, None, run)
            initialiser = lineage.method("__init__")
            if initialiser and initialiser is not start:
                _enter(run, initialiser, receiver)
    run.facts.names = _enter(run, start, receiver).names


def _enter(run: Run, function: Function, receiver: Value | None) -> Frame:
    frame = Frame(run, function.file, function, supplied_arguments(run.program, function))
    if receiver and function.positional:
        frame.names[function.positional[0].arg] = receiver
    run_body(frame)
    return frame
