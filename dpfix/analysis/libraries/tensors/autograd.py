"""The project's `autograd.Function`s, and gradient hooks. Both run on the replica's device."""

import ast
from dataclasses import dataclass, field

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.joins import join
from dpfix.analysis.domain.values import (
    NONE,
    UNKNOWN,
    Items,
    Partial,
    Place,
    Routine,
    Tensor,
    Value,
)
from dpfix.analysis.interpreter.behaviours import ATTRIBUTE, METHOD, SET_ATTRIBUTE, call_value
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.functions import call_routine
from dpfix.analysis.libraries.tensors.mixing import opaque
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class

_SAVED = ("saved_tensors", "saved_variables")


@dataclass(slots=True, eq=False)
class SavedForBackward(Value):
    """The `ctx` of one application."""

    attributes: dict[str, Value] = field(default_factory=dict)


@ATTRIBUTE.of(SavedForBackward)
def _attribute(frame: Frame, node: ast.expr, context: SavedForBackward, name: str) -> Value:
    return context.attributes.get(name, UNKNOWN)


@SET_ATTRIBUTE.of(SavedForBackward)
def _store(
    frame: Frame, node: syntax.Located, context: SavedForBackward, name: str, value: Value
) -> None:
    context.attributes[name] = join(context.attributes.get(name, value), value)


@METHOD.of(SavedForBackward)
def _method(
    frame: Frame, node: ast.Attribute, context: SavedForBackward, arguments: Arguments
) -> Value:
    if node.attr != "save_for_backward" or arguments.open_ended:
        return opaque(frame, [*arguments.all(), *arguments.spread])
    saved = Items("tuple", [value for _, value in arguments.positional], exact=True)
    for name in _SAVED:
        _store(frame, node, context, name, saved)
    return NONE


def apply_function(frame: Frame, cls: Class, arguments: Arguments) -> Value:
    """Run an autograd function's two passes. Both are static, and take `ctx` first."""
    lineage = frame.run.program.lineage(cls)
    forward, backward = lineage.method("forward"), lineage.method("backward")
    if forward is None:
        return opaque(frame, arguments.all())
    if not frame.run.in_replica:
        return UNKNOWN
    context = SavedForBackward()
    receiver = None if lineage.declares("setup_context") else context
    result = call_routine(frame, Routine(forward, receiver), arguments)
    if backward:
        gradients = _gradients(arguments.node, len(backward.positional) - 1)
        call_routine(frame, Routine(backward, context), gradients)
    return result if result is not UNKNOWN else opaque(frame, arguments.all())


def run_gradient_hook(frame: Frame, call: Event) -> None:
    if frame.run.in_replica and isinstance(call.arguments.first, Routine | Partial):
        call_value(frame, call.arguments.first, _gradients(call.node, 1))


def _gradients(node: ast.Call, count: int) -> Arguments:
    return Arguments(
        node, [(syntax.untouchable(node), Tensor(Place.MODEL)) for _ in range(count)], {}
    )
