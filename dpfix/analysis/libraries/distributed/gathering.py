"""What a script gets back from a wrapper, also where the model cannot be read."""

import ast
from dataclasses import replace

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import (
    UNKNOWN,
    External,
    Gathered,
    Items,
    Place,
    Returned,
    Tensor,
    Value,
    constant_of,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    ITEM,
    METHOD,
    SET_ATTRIBUTE,
    SET_ITEM,
    UNPACK,
    call_method,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.registry import models, returns, within

_SCALER = "torch.amp.GradScaler"
_WRITER = "torch.utils.tensorboard.SummaryWriter"
_OTHER_WRITERS = ("torch.utils.tensorboard.writer.SummaryWriter", "tensorboardX.SummaryWriter")
ADD_SCALAR = f"{_WRITER}.add_scalar"


def gather(call: Event) -> Value:
    """Mark the result of a wrapped call. A scalar comes back with one value for each GPU."""
    if call.result is UNKNOWN or _may_be_a_container(call.result):
        return Gathered(call, call.result)
    for position, tensor in enumerate(dict.fromkeys(tensors_in(call.result))):
        tensor.step = Gathered(call, replace(tensor), (position,))
        if tensor.rank == 0:
            tensor.rank = 1
    return call.result


def _may_be_a_container(result: Value) -> bool:
    """Tell whether forward only hands on what a module that cannot be read gave it."""
    if type(result) is not Tensor or type(result.step) is not Returned or result.freed_from:
        return False
    inner = result.step.value
    return type(inner) is Tensor and inner.subject is not None and inner.step is None


def _part(whole: Gathered, key: object) -> Value:
    return UNKNOWN if whole.is_changed else Gathered(whole.call, UNKNOWN, (*whole.position, key))


@SET_ITEM.of(Gathered)
@SET_ATTRIBUTE.of(Gathered)
def _store(frame: Frame, node: ast.AST, whole: Gathered, key: object, stored: object) -> None:
    whole.is_changed = True


@ITEM.of(Gathered)
def _item(frame: Frame, node: ast.Subscript, whole: Gathered, key: Value) -> Value:
    if isinstance(node.slice, ast.Slice):
        return UNKNOWN if node.slice.lower else whole
    return UNKNOWN if constant_of(key) is ... else _part(whole, constant_of(key))


@UNPACK.of(Gathered)
def _unpack(frame: Frame, node: ast.expr, whole: Gathered, names: list[str]) -> list[Value]:
    return [_part(whole, position) for position in range(len(names))]


@ATTRIBUTE.of(Gathered)
def _attribute(frame: Frame, node: ast.expr, whole: Gathered, name: str) -> Value:
    is_of_a_tensor = name in torch_api.PROPERTIES or name in torch_api.VIEWS or name == "device"
    return UNKNOWN if is_of_a_tensor else _part(whole, name)


@METHOD.of(Gathered)
def _method(frame: Frame, node: ast.Attribute, whole: Gathered, arguments: Arguments) -> Value:
    whole.is_changed |= node.attr == "update"
    if node.attr == "values":
        return Items("iterator", [_part(whole, ...)])
    is_a_tensor = node.attr in torch_api.METHODS
    owner = Tensor(Place.UNKNOWN, step=whole) if is_a_tensor else UNKNOWN
    return call_method(frame, node, owner, arguments)


@models(f"{_SCALER}.scale", signature="outputs")
def _scale(frame: Frame, call: Event) -> Value:
    """Give the loss again, as scaling changes nothing that is known about it."""
    return Tensor(Place.UNKNOWN, step=call)


returns(External(_SCALER), *within("torch", "amp.GradScaler cuda.amp.GradScaler GradScaler"))
returns(External(_WRITER), _WRITER, *_OTHER_WRITERS)
returns(UNKNOWN, ADD_SCALAR, signature="tag scalar_value")
