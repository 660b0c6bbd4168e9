"""Runs of the code that no forward reaches. They follow strays as a replica's run does."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.events import Arguments
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Meeting,
    Module,
    Object,
    Place,
    Routine,
    Stale,
    Tensor,
    Type,
    Value,
    force,
)
from dpfix.analysis.interpreter.frame import Analysis, Frame
from dpfix.analysis.interpreter.functions import run_body
from dpfix.analysis.libraries.modules.summaries import is_unusual
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.runs.outside_starts import cpu_tensor_makers
from dpfix.analysis.runs.parameters import forward_arguments, supplied_arguments
from dpfix.analysis.runs.replica_run import ReplicaRun


@dataclass(slots=True, eq=False)
class OutsideRun(ReplicaRun):
    """A run in which `Place.MODEL` is where the code sends tensors, or where its weights are."""

    on_the_way: frozenset[Function] = frozenset()
    """The functions by which the start may reach the one that is asked about."""

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        """Skip a call unless it may create or receive a stray, or is on the way to one."""
        function, given = callee.function, arguments.all()
        assert function
        if (
            function in self.on_the_way
            or (self.root and self.root in callee.names.values())
            or function in cpu_tensor_makers(self.program, function.file)
            or any(is_unusual(value) for _, value in given)
        ):
            return ReplicaRun.enter(self, frame, callee, arguments, run)
        return self.call_unknown(frame, arguments)

    def follows(self, frame: Frame, routine: Routine, arguments: Arguments) -> bool:
        """Skip a module's methods unless the run started in a module, as its device is unknown."""
        return self.root is not None or not isinstance(routine.receiver, Module | Stale)

    def construct(self, frame: Frame, cls: Class, arguments: Arguments) -> Value | None:
        """Leave a new module unknown. What it does is judged on its own forward path."""
        is_a_module = self.program.lineage(cls).is_module
        return UNKNOWN if is_a_module else ReplicaRun.construct(self, frame, cls, arguments)

    def call_unknown(self, frame: Frame, arguments: Arguments) -> Value:
        """Keep the result on the GPU if the first argument is, as in `model(x.cuda())`."""
        result, given = ReplicaRun.call_unknown(self, frame, arguments), arguments.first
        if type(result) is Tensor and type(given) is Tensor and given.place is Place.MODEL:
            return Tensor(Place.MODEL, result.subject, result.roots)
        return result


def run_outside(
    program: Analysis, start: Function | File, on_the_way: frozenset[Function] = frozenset()
) -> Facts:
    run = OutsideRun(program, on_the_way=on_the_way)
    if isinstance(start, File):
        run.top = Frame(run, start)
        run.top.execute(start.source.tree.body)
    else:
        run_body(_entry(run, start))
    for origin in run.facts.origins:
        # After `parts[i] = parts[i].cuda()`, the list seems to hold the CPU tensor still.
        origin.meetings = [] if origin.moved else list(filter(_is_certain, origin.meetings))
    return run.facts


def _is_certain(meeting: Meeting) -> bool:
    """Tell whether a meeting must fail. An unreadable module may want an argument on the CPU."""
    site = meeting.operation
    is_torchs = isinstance(site.node, ast.Call) and site.file.dotted(site.node.func) != ""
    return is_torchs or meeting.with_weights or meeting.kind != "optional"


def _entry(run: OutsideRun, function: Function) -> Frame:
    program, cls = run.program, function.owner
    names = forward_arguments(function, run.facts)
    if not function.is_method and function.positional:
        subject = Subject(function.positional[0].arg, 0, from_caller=True)
        names[subject.name] = Tensor(Place.INPUT, subject, (subject,))
    if cls and function.is_method and function.positional:
        if program.lineage(cls).is_module:
            run.root = program.blueprint(cls).module
        instance = run.root or _constructed(run, cls, function)
        names[function.positional[0].arg] = (
            Type(cls) if "classmethod" in function.decorators else instance
        )
    if function.name == "__init__":
        run.root = None  # Its weights are not on any GPU yet.
        names.update(_gpu_arguments(program, function))
    return Frame(run, function.file, function, names)


def _constructed(run: OutsideRun, cls: Class, method: Function) -> Value:
    """Return an instance as its constructor leaves it, which tells where `self.device` is."""
    constructor = run.program.lineage(cls).method("__init__")
    if constructor is None or constructor is method or not constructor.positional:
        return Object(cls, None, run)
    return run.program.quick_setup(constructor).names.get(constructor.positional[0].arg, UNKNOWN)


def _gpu_arguments(program: Analysis, function: Function) -> Iterator[tuple[str, Tensor]]:
    supplied = supplied_arguments(program, function)
    for name in function.parameter_names[1:]:
        given = force(supplied[name])
        if type(given) is Tensor and given.place in (Place.FIXED, Place.CURRENT):
            yield name, Tensor(Place.MODEL, rank=given.rank)
