"""The places where interpretation starts: constructors, forward methods and scripts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpfix.analysis import parameters
from dpfix.analysis.facts import Facts, StaleUse
from dpfix.analysis.frame import Frame, Run
from dpfix.analysis.joins import join_results
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.semantics.functions import run_body
from dpfix.analysis.semantics.mixing import meet, parts
from dpfix.analysis.values import Module, Object, Place, Routine, Value, options

if TYPE_CHECKING:
    import ast

    from dpfix.analysis.program import Program

_ASSIGNS_ATTRIBUTE = re.compile(r"self\.\w+\s*=[^=]|register_buffer|add_module|setattr\(\s*self")
_NOT_SETUP = {"__init__", "forward", "__call__", "__setstate__"}


@dataclass(slots=True, eq=False)
class Blueprint:
    """What a module's constructor builds."""

    module: Module
    facts: Facts


@dataclass(slots=True, eq=False)
class Summary:
    """What a module's forward path does in a replica."""

    cls: Class
    entry: Function
    facts: Facts
    result: Value
    uses_weights: bool


def start_blueprint(program: Program, cls: Class) -> tuple[Blueprint, Run]:
    run = Run(program, in_replica=False)
    run.root = Module(None, cls, attributes={}, made_by=run)
    return Blueprint(run.root, run.facts), run


def fill_blueprint(run: Run, cls: Class) -> None:
    lineage = run.program.lineage(cls)
    if initialiser := lineage.method("__init__"):
        _enter(run, initialiser, run.root)
    elif run.root:
        run.root.layer = lineage.torch_layer or ""
    # Methods such as `build` or `set_mask` that only other code calls finish the construction.
    run.late = run.initialised = True
    for ancestor in lineage.classes:
        for name, method in ancestor.methods.items():
            if name not in _NOT_SETUP and method.is_method and method not in run.facts.entered:
                if _ASSIGNS_ATTRIBUTE.search(method.text) and lineage.method(name) is method:
                    if not any(f"self.{name}" in other.text for other in lineage.classes):
                        _enter(run, method, run.root)


def run_forward(program: Program, cls: Class, entry: Function) -> Summary:
    module = program.blueprint(cls).module
    run = Run(program, in_replica=True, root=module)
    rebound = (module.attributes or {}).get("forward")
    routines = [v for v in options(rebound.value) if type(v) is Routine] if rebound else []
    results = []
    for function in [routine.function for routine in routines if routine.receiver] or [entry]:
        frame = Frame(
            run, function.file, function, parameters.forward_arguments(function, run.facts)
        )
        if function.positional:
            frame.names[function.positional[0].arg] = module
        results.append(run_body(frame))
        _gather(frame)
    if rebound and routines and run.weight_uses:
        run.facts.stale_uses.append(StaleUse(rebound.assignments[0].site, rebound, routines[0]))
    return Summary(cls, entry, run.facts, join_results(results), run.weight_uses > 0)


def _gather(frame: Frame) -> None:
    """DataParallel merges what the replicas return, and accepts no CPU tensor."""
    frame.run.facts.returns += frame.returns
    for site, value in frame.returns:
        frame.names, frame.branch, frame.maybe_unbound = site.names, site.branch, frozenset()
        node: ast.expr = site.node  # type: ignore[assignment]
        for part in parts(node, value):
            if any(origin.place is Place.CPU for origin in part[2].origins):
                meet(frame, node, part, [], "returned")


def run_setup(run: Run, start: Function | File) -> None:
    """A script's top level, or a function with whatever its callers supply."""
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
    frame = Frame(
        run, function.file, function, parameters.supplied_arguments(run.program, function)
    )
    if receiver and function.positional:
        frame.names[function.positional[0].arg] = receiver
    run_body(frame)
    return frame
