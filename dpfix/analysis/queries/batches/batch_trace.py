"""Runs a forward path again, to follow the batch's dim to every function and result.

The usual run follows dim 0 of each argument, and knows a child module only by its summary. This
one is told where the batch is, and is made only for a path that has a fault or a suspect.
"""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.facts import Facts, Summary
from dpfix.analysis.domain.values import (
    Axis,
    Items,
    Place,
    Site,
    Tensor,
    Value,
    constant_of,
    tensors_in,
)
from dpfix.analysis.interpreter.frame import Frame, Names
from dpfix.analysis.interpreter.functions import run_body
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.rnn import PACK, RECURRENT_CALLS, UNPACK_SEQUENCE
from dpfix.analysis.libraries.tensors.axes import after_swap, position_of_rows, with_axis_at
from dpfix.analysis.libraries.tensors.sizes import sizes_in
from dpfix.analysis.program import Program
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.runs.parameters import forward_arguments
from dpfix.analysis.runs.replica_run import ReplicaRun

FOLDED = Subject()
"""Stands for the argument of an axis that holds every time step of the batch, step after step."""

_SIZED = torch_api.FACTORIES | torch_api.RANDOM_FACTORIES | torch_api.LEGACY_TYPES | torch_api.NEW
_KEEP_DIM_0 = {"bmm", "baddbmm", "linear", "embedding", "layer_norm", "batch_norm"}


class Squeezed(Subject):
    """Stands for the argument of an axis that a bare `squeeze()` drops if it has one row."""

    __slots__ = ("by",)

    def __init__(self, by: Event) -> None:
        super().__init__()
        self.by = by


@dataclass(frozen=True, slots=True)
class Entry:
    """One call of a function, or with no caller, the call of forward itself."""

    function: Function
    names: Names
    caller: Site | None


@dataclass(frozen=True, slots=True)
class Trace:
    facts: Facts
    entries: list[Entry]


def trace_batch(program: Program, summary: Summary, dims: Mapping[str, int | None]) -> Trace:
    """Run a forward with the batch in the given dims.

    `dims` names the arguments in which that is not 0. None is no batch.
    """

    def run() -> Trace:
        root, forward = program.blueprint(summary.cls).module, summary.entry
        tracing = _TracingRun(program, root=root, facts=_Refining())
        names = forward_arguments(forward, tracing.facts)
        for name, dim in dims.items():
            if type(argument := names.get(name)) is Tensor:
                argument.axis = None if dim is None else Axis(argument.subject, dim)
        names.update((parameter.arg, root) for parameter in forward.positional[:1])
        tracing.entries = [Entry(forward, dict(names), None)]
        frame = Frame(tracing, forward.file, forward, names)
        run_body(frame)
        tracing.facts.returns += frame.returns
        return Trace(tracing.facts, tracing.entries)

    moved = frozenset(item for item in dims.items() if item[1] != 0)
    return program.remember(("trace", summary, moved), run)


class _TracingRun(ReplicaRun):
    __slots__ = ("entries",)
    enters_children = True
    entries: list[Entry]

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        assert callee.function
        self.entries.append(Entry(callee.function, dict(callee.names), callee.caller))
        return super().enter(frame, callee, arguments, run)


class _Refining(Facts):
    """Gives results the axes that are right only once an axis is known to be the batch's."""

    __slots__ = ()

    def add(self, event: Event) -> None:
        if event.name.startswith("torch.") and (results := tensors_in(event.result)):
            if (result := results[-1]).axis is None:
                result.axis = _axis_of_result(self, event)
            if event.name in RECURRENT_CALLS:  # It is presumed that no caller has packed it.
                results[0].subject = None
        super().add(event)


def _axis_of_result(facts: Facts, call: Event) -> Axis | None:
    name, given = call.function, call.arguments
    sizes = sizes_in(given.positional[type(call.receiver) is Tensor :])
    if name in _SIZED:
        return position_of_rows(sizes)
    source = given.first
    axis = (source.axis or _presumed_axis(facts, call, source)) if type(source) is Tensor else None
    if axis is None or not isinstance(source, Tensor):
        return None
    if call.name in RECURRENT_CALLS:
        return Axis(axis.argument, 1)
    if call.name == UNPACK_SEQUENCE:
        packed_as = {packing.constant("batch_first", False) for packing in facts.of(PACK)}
        both = packed_as | {call.constant("batch_first", False)}
        if ... in both or len(packed_as) != 1:
            return None
        return axis if len(both) == 1 else with_axis_at(source, None, after_swap(source, 0, 1)).axis
    if is_bare_squeeze(call):
        # Other dims before the batch's may stay or go. A state's is taken to be of one layer.
        return Axis(Squeezed(call), 0) if axis.dim == 0 or source.tag == "hidden" else None
    if name in ("view", "reshape") and axis.dim == 1 and len(sizes) == 2:
        is_merged = constant_of(sizes[0]) == -1 or isinstance(given.positional[1][0], ast.BinOp)
        return Axis(FOLDED, 0) if is_merged and source.tag != "hidden" else None
    if name in torch_api.EXTREMES and type(call.result) is Items:
        dim = call.constant("dim")
        if type(dim) is not int or dim == axis.dim or (dim < 0 and axis.dim):
            return None
        moves_up = 0 <= dim < axis.dim and not call.constant("keepdim")
        return Axis(axis.argument, axis.dim - moves_up)
    is_per_sample = name in _KEEP_DIM_0 or "pool" in name or name.startswith("conv")
    return axis if call.name == PACK or (is_per_sample and axis.dim == 0) else None


def _presumed_axis(facts: Facts, call: Event, source: Tensor) -> Axis | None:
    """Take dim 0 for the batch in images, and in what an unread backbone makes of them."""
    subject = source.subject
    is_from_backbone = subject in source.roots and source.place is Place.MODEL
    if not ("pool2d" in call.name.lower() or (is_bare_squeeze(call) and is_from_backbone)):
        return None
    # `image.unsqueeze(0)` shows that forward takes one sample.
    is_single = any(event.constant("dim") == 0 for event in facts.of("torch.unsqueeze"))
    return None if is_single else Axis(None, 0)


def is_bare_squeeze(call: Event) -> bool:
    given = call.arguments
    return call.function == "squeeze" and len(given.all()) == 1 and not given.open_ended
