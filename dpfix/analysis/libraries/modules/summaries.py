"""Calling a module of the project. Its forward runs once, and later calls replay what it showed."""

from dataclasses import replace

from dpfix.analysis.domain.events import Arguments, Event, Happening
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Axis,
    Choice,
    Device,
    Items,
    Lazy,
    Module,
    Place,
    Plain,
    Returned,
    Routine,
    Stale,
    Tensor,
    Value,
    forced_leaves,
    leaves,
    tensors_in,
)
from dpfix.analysis.interpreter.frame import Frame, Names
from dpfix.analysis.interpreter.functions import bind, call_routine
from dpfix.analysis.libraries.modules.result_forms import form_taken, longest_form
from dpfix.analysis.libraries.tensors.mixing import opaque, prove
from dpfix.analysis.libraries.tensors.steps import FORWARD_CALL
from dpfix.analysis.project.scopes import Function


def call_forward(frame: Frame, module: Module, forward: Function, arguments: Arguments) -> Value:
    assert module.cls
    run = frame.run
    summary = run.program.forward(module.cls)
    call = Event(FORWARD_CALL, frame.site(arguments.node), module, arguments)
    if not run.in_replica:
        result = summary.result if summary else UNKNOWN
        return _outside(form_taken(result, call.site) if type(result) is Choice else result, call)
    run.facts.add(Event(Happening.MODULE_CALL, frame.site(arguments.node), module, arguments))
    if summary is None:
        return opaque(frame, arguments.all())
    given = (value for _, value in arguments.all())
    if run.enters_children or is_unusual(summary.result) or any(map(is_unusual, given)):
        return call_routine(frame, Routine(forward, module), arguments)
    run.facts.weight_uses += summary.uses_weights
    bound = bind(frame, forward, arguments, module)
    _replay(frame, summary.facts, bound)
    inputs = [tensor for _, value in arguments.all() for tensor in tensors_in(value)]
    for tensor in inputs:
        for move in tensor.moves:
            move.used_in.append(frame.function)
    run.facts.add(call)
    return _instantiate(summary.result, summary.facts, bound, inputs, 3, call)


def is_unusual(value: Value) -> bool:
    """Tell whether a value holds a stray, a device or a stale layer, which no summary covers."""
    if type(value) is Tensor:
        return bool(value.origins)
    return any(
        isinstance(leaf, Device | Stale) or (type(leaf) is Tensor and bool(leaf.origins))
        for leaf in (forced_leaves(value) if isinstance(value, Lazy) else leaves(value))
    )


def replayed(bound: Names, earlier: Names, result: Value) -> Value | None:
    """Reuse a helper's earlier result, if both calls have ordinary and equal arguments."""
    if is_unusual(result) or any(tensor.moves for tensor in tensors_in(result)):
        return None
    if not all(is_alike(value, earlier.get(name, UNKNOWN)) for name, value in bound.items()):
        return None
    inputs = [tensor for value in bound.values() for tensor in tensors_in(value)]
    return _instantiate(result, Facts(), bound, inputs, 3)


def is_alike(first: Value, second: Value) -> bool:
    """Tell whether a function that is given one value does all that it would with the other."""
    if type(first) is Tensor and type(second) is Tensor:
        return not (first.origins or second.origins)
    if type(first) is Items and type(second) is Items and len(first.members) == len(second.members):
        return all(map(is_alike, first.members, second.members))
    if type(first) is Plain and type(second) is Plain:
        return first.kind == second.kind and (first.constant is True) == (second.constant is True)
    return first is second and not is_unusual(first)


def _replay(frame: Frame, facts: Facts, bound: Names) -> None:
    for name, parameter in facts.arguments.items():
        argument = bound.get(name)
        if type(argument) is Tensor:
            if parameter.is_tensor(()):
                prove(frame, argument)
            for root in argument.roots:
                root.on_device |= parameter.on_device
                root.stays_behind |= parameter.stays_behind
            if argument.subject:
                argument.subject.is_unbatched |= parameter.is_unbatched
    for event in facts.of(Happening.SEQUENCE, Happening.HIDDEN_STATE):
        for tensor in tensors_in(event.receiver)[:1]:
            if source := _argument_behind(tensor, facts, bound):
                axis = _composed(source, tensor.axis)
                frame.run.facts.add(replace(event, receiver=replace(source, axis=axis)))


def _argument_behind(tensor: Tensor, facts: Facts, bound: Names) -> Tensor | None:
    """Return the caller's tensor whose dim 0 a callee's tensor still has."""
    parameter = tensor.axis.argument if tensor.axis else None
    is_a_parameter = parameter and facts.arguments.get(parameter.name) is parameter
    source = bound.get(parameter.name) if parameter and is_a_parameter else None
    return source if type(source) is Tensor else None


def _composed(argument: Tensor, in_callee: Axis | None) -> Axis | None:
    """Find the caller's split dim, given where the callee has put the argument's dim 0."""
    if argument.axis is None or in_callee is None:
        return None
    if argument.axis.dim == 0:
        return Axis(argument.axis.argument, in_callee.dim)
    return argument.axis if in_callee.dim == 0 else None


def _instantiate(
    value: Value,
    facts: Facts,
    bound: dict[str, Value],
    inputs: list[Tensor],
    depth: int,
    call: Event | None = None,
) -> Value:
    """Restate a summary's result in terms of one caller's arguments."""
    if type(value) is Tensor:
        source = _argument_behind(value, facts, bound)
        result = Tensor(value.place, rank=value.rank, otherwise=value.otherwise, tag=value.tag)
        result.axis = _composed(source, value.axis) if source else None
        result.step = call and Returned(call, value)
        if value.axis and value.axis.argument and value.axis.argument.padded_at:
            result.axis = value.axis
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
        members = [_instantiate(member, facts, bound, inputs, depth - 1, call) for member in inner]
        if isinstance(value, Choice):
            return join_all(members)
        return value.holding(members)
    return Plain(value.kind, site=value.site) if type(value) is Plain else UNKNOWN


def _outside(value: Value, call: Event, depth: int = 3) -> Value:
    """Restate a summary's result as a script sees it."""
    if type(value) is Tensor:
        step = Returned(call, value)
        return Tensor(Place.UNKNOWN, rank=value.rank, freed_from=value.origins, step=step)
    if depth and type(value) is Items:
        members = [_outside(member, call, depth - 1) for member in value.members]
        return value.holding(members)
    if depth and type(value) is Choice:
        return _outside(longest_form(value.options), call, depth - 1)
    return UNKNOWN
