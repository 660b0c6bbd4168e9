"""`torch.optim`."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import UNKNOWN, Items, Module, Optimizer, Routine, Value, options
from dpfix.analysis.interpreter.behaviours import METHOD, call_value
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.registry import apply_model, models, returns


@models("torch.optim.**", signature="params")
def _optimizer(frame: Frame, call: Event) -> Value | None:
    is_a_helper = ".lr_scheduler." in call.name or ".swa_utils." in call.name
    if is_a_helper or not call.function[0].isupper():
        return None
    return Optimizer(call, list(dict.fromkeys(_owners(call["params"]))))


def _owners(value: Value, depth: int = 4) -> Iterator[Module]:
    """Yield the `model` of each `model.parameters()`, also inside parameter groups."""
    for option in options(value):
        if type(option) is Items and option.parameters_of:
            yield option.parameters_of
        elif type(option) is Items and depth:
            for member in option.members:
                yield from _owners(member, depth - 1)


@METHOD.of(Optimizer)
def _method(frame: Frame, node: ast.Attribute, optimizer: Optimizer, arguments: Arguments) -> Value:
    return apply_model(frame, f"torch.optim.Optimizer.{node.attr}", arguments, optimizer) or UNKNOWN


@models("torch.optim.Optimizer.step", signature="closure")
def _step(frame: Frame, call: Event) -> Value:
    closure = call["closure"]
    if type(closure) is not Routine:
        return UNKNOWN
    return call_value(frame, closure, Arguments(call.node, [], {}))


returns(UNKNOWN, "torch.optim.Optimizer.*")
