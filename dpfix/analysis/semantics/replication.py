"""Calling a module of the project. Its forward runs once, and later calls replay what it showed."""

from dataclasses import replace

from dpfix.analysis.evidence import Subject
from dpfix.analysis.facts import Facts
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import join_all
from dpfix.analysis.scopes import Function
from dpfix.analysis.semantics.functions import bind, call_routine
from dpfix.analysis.semantics.mixing import opaque, prove
from dpfix.analysis.values import (
    UNKNOWN,
    Choice,
    Device,
    Items,
    Lazy,
    Module,
    Place,
    Plain,
    Routine,
    Stale,
    Tensor,
    Value,
    forced_leaves,
    leaves,
    tensors_in,
)


def call_forward(frame: Frame, module: Module, forward: Function, arguments: Arguments) -> Value:
    assert module.cls
    run = frame.run
    summary = run.program.forward(module.cls)
    if not run.in_replica:
        return _outside(summary.result) if summary else UNKNOWN
    run.facts.children.append(module)
    if summary is None:
        return opaque(frame, arguments.all())
    if _is_unusual(summary.result) or any(_is_unusual(value) for _, value in arguments.all()):
        return call_routine(frame, Routine(forward, module), arguments)
    run.weight_uses += summary.uses_weights
    bound = bind(frame, forward, arguments, module)
    _replay(frame, summary.facts, bound)
    inputs = [tensor for _, value in arguments.all() for tensor in tensors_in(value)]
    for tensor in inputs:
        for move in tensor.moves:
            move.used_in.append(frame.function)
    return _instantiate(summary.result, summary.facts, bound, inputs, 3)


def _is_unusual(value: Value) -> bool:
    """Whether it holds anything that a run with ordinary arguments says nothing about."""
    if type(value) is Tensor:
        return bool(value.origins)
    return any(
        isinstance(leaf, Device | Stale) or (type(leaf) is Tensor and bool(leaf.origins))
        for leaf in (forced_leaves(value) if isinstance(value, Lazy) else leaves(value))
    )


def _replay(frame: Frame, facts: Facts, bound: dict[str, Value]) -> None:
    for name, parameter in facts.arguments.items():
        argument = bound.get(name)
        if type(argument) is Tensor:
            if parameter.is_tensor(()):
                prove(frame, argument)
            for root in argument.roots:
                root.on_device |= parameter.on_device
                root.stays_behind |= parameter.stays_behind
    for value in facts.unbatched:
        frame.run.facts.unbatched += filter(None, [_argument_behind(value, facts, bound)])
    for recurrence in facts.recurrences:
        sequence, state = (
            _argument_behind(v, facts, bound) for v in (recurrence.sequence, recurrence.state)
        )
        if sequence or state:
            frame.run.facts.recurrences.append(
                replace(recurrence, sequence=sequence or UNKNOWN, state=state)
            )


def _argument_behind(value: Value | None, facts: Facts, bound: dict[str, Value]) -> Value | None:
    """The caller's value whose dim 0 a callee's tensor still has."""
    leading = value.leading if type(value) is Tensor else None
    if isinstance(leading, Subject) and facts.arguments.get(leading.name) is leading:
        return bound.get(leading.name)
    return None


def _instantiate(
    value: Value, facts: Facts, bound: dict[str, Value], inputs: list[Tensor], depth: int
) -> Value:
    """A summary's result, in terms of one caller's arguments."""
    if type(value) is Tensor:
        source = _argument_behind(value, facts, bound)
        result = Tensor(value.place, rank=value.rank, otherwise=value.otherwise, tag=value.tag)
        result.leading = source.leading if type(source) is Tensor else None
        if isinstance(value.leading, Subject) and value.leading.padded_at:
            result.leading = value.leading
        if value.subject and not value.subject.is_tensor(()):
            result.subject = Subject()
        if value.place is Place.INPUT:
            if any(tensor.place is Place.MODEL for tensor in inputs):
                result.place = Place.MODEL
            elif len(inputs) == 1:
                result.roots = inputs[0].roots
        return result
    if depth and isinstance(value, Items | Choice):
        inner = value.members if isinstance(value, Items) else value.options
        members = [_instantiate(member, facts, bound, inputs, depth - 1) for member in inner]
        if isinstance(value, Choice):
            return join_all(members)
        return Items(value.kind, members, value.exact, list(value.keys))
    return Plain(value.kind, site=value.site) if type(value) is Plain else UNKNOWN


def _outside(value: Value, depth: int = 3) -> Value:
    """A summary's result as a script sees it. `left` names any CPU tensor that forward returns."""
    if type(value) is Tensor:
        return Tensor(Place.UNKNOWN, rank=value.rank, left=value.origins)
    if depth and type(value) is Items:
        members = [_outside(member, depth - 1) for member in value.members]
        return Items(value.kind, members, value.exact, list(value.keys))
    if depth and type(value) is Choice:
        # Of results that differ in length, training asks for the longest: the one with the loss.
        return _outside(max(value.options, key=lambda v: len(getattr(v, "members", ()))), depth - 1)
    return UNKNOWN
