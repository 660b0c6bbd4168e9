"""The attributes and methods of a tensor, or of a value that may be one."""

import ast
from dataclasses import replace
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Arguments, Event, Happening
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.values import (
    DATA,
    DTYPE,
    NUMBER,
    SIZE,
    UNKNOWN,
    Device,
    Items,
    Place,
    Plain,
    Role,
    Tensor,
    Value,
    constant_of,
    force,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import ATTRIBUTE, METHOD, SET_ATTRIBUTE, set_attribute
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.plain import size_along
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.registry import apply_model, has_own_model, method_models
from dpfix.analysis.libraries.tensors.autograd import run_gradient_hook
from dpfix.analysis.libraries.tensors.devices import (
    CUDA_TEST,
    Form,
    destination,
    device_of,
    legacy_type_place,
    move_tensor,
)
from dpfix.analysis.libraries.tensors.distributions import distribution_method
from dpfix.analysis.libraries.tensors.factories import made_on_cpu
from dpfix.analysis.libraries.tensors.mixing import (
    convert_to_numpy,
    note_array_use,
    opaque,
    prove,
    use_on_host,
)
from dpfix.analysis.project import syntax
from dpfix.analysis.project.syntax import Located

_tensor_method = partial(method_models, Tensor, "torch.Tensor")
"""For the methods that are not also functions of `torch`."""


def part_of(tensor: Tensor, name: str = "", *, inherits_kind: bool = True) -> Tensor:
    """Make an element, a field or a slice of a value of unknown kind."""
    assert tensor.subject
    wholes = (tensor.subject,) if inherits_kind else ()
    subject = Subject(name, any_of=wholes, from_caller=tensor.subject.from_caller)
    tensor.subject.has_parts = True
    roots = (*tensor.roots, subject) if tensor.roots and inherits_kind else (subject,)
    return Tensor(tensor.place, subject, roots, tensor.origins, moves=tensor.moves)


def note_text(value: Value) -> None:
    for root in value.roots if type(value) is Tensor else ():
        root.holds_text = True


def only_tensors_have(method: str) -> bool:
    return method in torch_api.METHODS and not _others_have(method)


def _others_have(method: str) -> bool:
    return method in torch_api.SHARED_WITH_NUMPY or method in torch_api.SHARED_WITH_OBJECTS


def shows_a_tensor(receiver: Value, method: str, arguments: Arguments) -> bool:
    """Tell whether a method call proves its receiver a tensor, and not an array or the like."""
    if type(receiver) is not Tensor or not receiver.subject or not _others_have(method):
        return True
    return "dim" in arguments.named or "keepdim" in arguments.named


@ATTRIBUTE.of(Tensor)
def _attribute(frame: Frame, node: ast.expr, tensor: Tensor, name: str) -> Value:
    subject = tensor.subject
    if name == "device":
        if subject:
            note_array_use(frame, subject, arithmetic=False)
        return device_of(tensor)
    if name in torch_api.PROPERTIES:
        if subject and name in ("shape", "ndim", "dtype"):
            note_array_use(frame, subject, arithmetic=False)
        else:
            prove(frame, tensor)
        if name == "shape":
            return _shape_of(tensor)
        return {"dtype": DTYPE, "is_cuda": CUDA_TEST}.get(name, NUMBER)
    if name == "data" and subject and not subject.is_tensor(frame.branch):
        # Many wrapper classes keep their tensor in `.data`.
        return replace(part_of(tensor), axis=tensor.axis)
    if name in torch_api.VIEWS:
        return tensor.derived(tensor.rank, keeps_dims=name == "data")
    if tensor.tag == "packed":
        return UNKNOWN
    if subject is None or name in torch_api.METHODS or name.startswith("_"):
        return tensor.derived() if tensor.tag == "distribution" else UNKNOWN
    if name not in subject.fields:
        subject.fields[name] = (Subject(name), frame.site(node))
    field = subject.fields[name][0]
    field.from_caller = subject.from_caller
    return Tensor(tensor.place, field, (field,))


def _shape_of(tensor: Tensor) -> Plain:
    return Plain("size", source=tensor) if tensor.axis else SIZE


@SET_ATTRIBUTE.of(Tensor)
def _set_attribute(frame: Frame, node: Located, tensor: Tensor, name: str, value: Value) -> None:
    if frame.run.in_replica:
        if name == "data" and _stores_input_in_a_weight(node, tensor, value):
            frame.note(Happening.STORE_IN_WEIGHT, node, tensor, value)
        else:
            set_attribute(frame, node, UNKNOWN, name, value)
    elif name == "requires_grad" and constant_of(value) is not False:
        tensor.tag = tensor.tag or "trainable"
    elif name in ("requires_grad", "data", "weight"):
        frame.note(Happening.FREEZE if name == "requires_grad" else Happening.PRESET, node, tensor)


def _stores_input_in_a_weight(node: syntax.Located, target: Value, value: Value) -> bool:
    """Recognise `self.bias.data = -x.mean(0)`, which changes only the replica's Parameter."""
    stored = node.targets[0] if isinstance(node, ast.Assign) else None
    weight = stored.value if isinstance(stored, ast.Attribute) else None
    return (
        isinstance(weight, ast.Attribute)
        and type(target) is Tensor
        and target.place is Place.MODEL
        and target.tag != "buffer"
        and any(tensor.roots for tensor in tensors_in(value))
    )


@METHOD.of(Tensor)
def _method(frame: Frame, node: ast.Attribute, tensor: Tensor, arguments: Arguments) -> Value:
    name, subject, receiver = node.attr, tensor.subject, node.value
    if name not in ("to", "cuda", "cpu"):
        if name == "split" and (
            not arguments.all() or getattr(arguments.first, "kind", "") == "text"
        ):
            note_text(tensor)
        if tensor.tag == "distribution":
            return distribution_method(frame, receiver, tensor, name, arguments)
        if subject and name not in torch_api.METHODS and name[-1] != "_":
            if not subject.is_tensor(frame.branch):
                return _foreign_method(frame, receiver, tensor, name, arguments)
        if shows_a_tensor(tensor, name, arguments):
            prove(frame, tensor)
        elif subject and name not in ("split", "sort"):
            note_array_use(frame, subject, arithmetic=False)
    if has_own_model(f"torch.Tensor.{name}") or name.startswith("is_"):
        return apply_model(frame, f"torch.Tensor.{name}", arguments, tensor) or UNKNOWN
    result = apply_model(frame, f"torch.{name}", arguments.after((receiver, tensor)), tensor)
    return result or Tensor(Place.UNKNOWN)


def _foreign_method(
    frame: Frame, receiver: ast.expr, tensor: Tensor, name: str, arguments: Arguments
) -> Value:
    """Call a method that tensors lack: the value is a container, an array or another object."""
    assert tensor.subject
    tensor.subject.has_methods = True
    if name in torch_api.STRING_METHODS:
        note_text(tensor)
    if name in torch_api.NUMPY_ONLY or hints.looks_like_settings(tensor.subject.name):
        return UNKNOWN
    if name in ("get", "pop", "copy"):
        return part_of(tensor, inherits_kind=False)
    if name in ("items", "values", "keys"):
        member = part_of(tensor, inherits_kind=False)
        pair = Items("tuple", [DATA, member], exact=True)
        return Items("iterator", [{"items": pair, "values": member, "keys": DATA}[name]])
    return opaque(frame, [(receiver, tensor), *arguments.all()])


@_tensor_method("to cuda cpu", "device")
def _move(frame: Frame, call: Event, tensor: Tensor) -> Value:
    target = destination(frame, call)
    if tensor.subject:
        note_array_use(frame, tensor.subject, arithmetic=False)
    if target is None:
        return tensor.derived(tensor.rank, keeps_dims=True)
    form: Form = "cuda" if call.function == "cuda" else "argument"
    return move_tensor(frame, call.node, tensor, target[0], form, target[1])


@_tensor_method(torch_api.QUERIES, "dim")
def _query(frame: Frame, call: Event, tensor: Tensor) -> Value:
    if call.function == "register_hook":
        run_gradient_hook(frame, call)
    if call.function != "size":
        return NUMBER
    shape = _shape_of(tensor)
    return size_along(shape, call.constant("dim")) if call.arguments.all() else shape


@_tensor_method(torch_api.TO_PYTHON)
def _to_python(frame: Frame, call: Event, tensor: Tensor) -> Value:
    role: Role = "longest" if tensor.tag == "longest" else ""
    return Plain("number" if call.function == "item" else "data", site=call.site, role=role)


@_tensor_method("numpy")
def _to_numpy(frame: Frame, call: Event, tensor: Tensor) -> Value:
    convert_to_numpy(frame, getattr(call.node.func, "value", call.node), tensor)
    use_on_host(frame, call.node, tensor)
    return Plain("array", site=call.site)


@_tensor_method("get_device")
def _get_device(frame: Frame, call: Event, tensor: Tensor) -> Value:
    return device_of(tensor)


@_tensor_method("copy_")
def _copy_into(frame: Frame, call: Event, tensor: Tensor) -> Value:
    frame.note(Happening.PRESET, call.node, tensor)
    for origin in tensor.origins:
        origin.writes.append(call.site)
    return replace(tensor, subject=None)


@_tensor_method("type type_as")
def _convert(frame: Frame, call: Event, tensor: Tensor) -> Value:
    """Model `type` and `type_as`, which change the device along with the type."""
    tensor = replace(tensor, subject=None)
    if not call.arguments.all():
        return device_of(tensor)
    target = force(call.arguments.all()[0][1])
    if call.function == "type_as":
        other = target if type(target) is Tensor else Tensor(Place.UNKNOWN)
        prove(frame, other)
        target = device_of(other)
    place = legacy_type_place(target)
    if place is Place.CURRENT:
        target = Device(place)
    if type(target) is Device:
        return move_tensor(frame, call.node, tensor, target, "allocation")
    if place is Place.CPU:
        return made_on_cpu(frame, call.node, Tensor(Place.CPU, rank=tensor.rank))
    if tensor.origins and getattr(target, "kind", "") != "dtype":
        return Tensor(Place.UNKNOWN, rank=tensor.rank)  # An unknown type may be a CUDA one.
    return tensor.derived(tensor.rank, keeps_dims=True)
