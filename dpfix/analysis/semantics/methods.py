"""The attributes and methods of a tensor, or of a value that may be one."""

import ast
from dataclasses import replace

from dpfix.analysis import naming, torch_api
from dpfix.analysis.evidence import Subject
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.semantics import devices, factories
from dpfix.analysis.semantics.mixing import (
    combine,
    convert_to_numpy,
    note_array_use,
    opaque,
    prove,
    use_on_host,
)
from dpfix.analysis.semantics.operations import operate
from dpfix.analysis.values import (
    DATA,
    DTYPE,
    NUMBER,
    SIZE,
    UNKNOWN,
    Device,
    Items,
    Place,
    Plain,
    Tensor,
    Value,
    force,
)


def part_of(tensor: Tensor, name: str = "", *, inherits_kind: bool = True) -> Tensor:
    """An element, a field or a slice of a value of unknown kind."""
    assert tensor.subject
    subject = Subject(name, any_of=(tensor.subject,) if inherits_kind else ())
    subject.from_caller = tensor.subject.from_caller
    tensor.subject.has_parts = True
    roots = (*tensor.roots, subject) if tensor.roots and inherits_kind else (subject,)
    return Tensor(tensor.place, subject, roots, tensor.origins, moves=tensor.moves)


def note_text(value: Value) -> None:
    for root in value.roots if type(value) is Tensor else ():
        root.holds_text = True


def tensor_attribute(frame: Frame, node: ast.expr, tensor: Tensor, name: str) -> Value:
    subject = tensor.subject
    if name == "device":
        if subject:
            note_array_use(frame, subject, arithmetic=False)
        return devices.device_of(tensor)
    if name in torch_api.PROPERTIES:
        if subject and name in ("shape", "ndim", "dtype"):
            note_array_use(frame, subject, arithmetic=False)
        else:
            prove(frame, tensor)
        return SIZE if name == "shape" else DTYPE if name == "dtype" else NUMBER
    if name == "data" and subject and not subject.is_tensor(frame.branch):
        # Many wrapper classes keep their tensor in `.data`.
        return replace(part_of(tensor), leading=tensor.leading)
    if name in torch_api.VIEWS:
        return tensor.derived(tensor.rank, keeps_leading=name == "data")
    if tensor.tag == "packed":
        return UNKNOWN
    if subject is None or name in torch_api.METHODS or name.startswith("_"):
        return tensor.derived() if tensor.tag == "distribution" else UNKNOWN
    if name not in subject.fields:
        subject.fields[name] = (Subject(name), frame.site(node))
    field = subject.fields[name][0]
    field.from_caller = subject.from_caller
    return Tensor(tensor.place, field, (field,))


def tensor_method(
    frame: Frame, receiver: ast.expr, tensor: Tensor, name: str, arguments: Arguments
) -> Value:
    subject = tensor.subject
    if name in ("to", "cuda", "cpu"):
        return _move(frame, tensor, name, arguments)
    if name == "split" and (
        not arguments.all() or getattr(arguments.value(), "kind", "") == "text"
    ):
        note_text(tensor)
    if tensor.tag == "distribution":
        return _distribution_method(frame, receiver, tensor, name, arguments)
    is_known = name in torch_api.METHODS or name[-1] == "_"
    if subject and not is_known and not subject.is_tensor(frame.branch):
        return _foreign_method(frame, receiver, tensor, name, arguments)
    shared = name in torch_api.SHARED_WITH_NUMPY or name in torch_api.SHARED_WITH_OBJECTS
    proves = not subject or not shared or "dim" in arguments.named or "keepdim" in arguments.named
    if proves:
        prove(frame, tensor)
    elif subject and name not in ("split", "sort"):
        note_array_use(frame, subject, arithmetic=False)

    call = arguments.node
    if name in torch_api.QUERIES:
        if name == "backward":
            frame.run.facts.backwards.append((frame.site(call), tensor))
        return SIZE if name == "size" and not arguments.all() else NUMBER
    if name in torch_api.TO_PYTHON:
        role = "longest" if tensor.tag == "longest" else ""
        return Plain("number" if name == "item" else "data", site=frame.site(call), role=role)  # type: ignore[arg-type]
    if name == "numpy":
        convert_to_numpy(frame, receiver, tensor)
        use_on_host(frame, call, tensor)
        return Plain("array", site=frame.site(call))
    if name == "get_device":
        return devices.device_of(tensor)
    if name in ("type", "type_as"):
        return _convert(frame, replace(tensor, subject=None), name, arguments)
    if name == "copy_":
        frame.run.facts.preset += [tensor.made] if tensor.made else []
        for origin in tensor.origins:
            origin.writes.append(frame.site(call))
        return replace(tensor, subject=None)
    return operate(frame, name, arguments.after((receiver, tensor)), proves=proves)


def _move(frame: Frame, tensor: Tensor, method: str, arguments: Arguments) -> Tensor:
    target = devices.destination(frame, method, arguments)
    if tensor.subject:
        note_array_use(frame, tensor.subject, arithmetic=False)
    if target is None:
        return tensor.derived(tensor.rank, keeps_leading=True)
    form: devices.Form = "cuda" if method == "cuda" else "argument"
    return devices.move(frame, arguments.node, tensor, target[0], form, target[1])


def _convert(frame: Frame, tensor: Tensor, method: str, arguments: Arguments) -> Value:
    """`.type(...)` and `.type_as(...)`, which change the device along with the type."""
    call = arguments.node
    if not arguments.all():
        return devices.device_of(tensor)
    target = force(arguments.all()[0][1])
    if method == "type_as":
        other = target if type(target) is Tensor else Tensor(Place.UNKNOWN)
        prove(frame, other)
        target = devices.device_of(other)
    if type(target) is Device:
        return devices.move(frame, call, tensor, target, "allocation")
    place = devices.legacy_type_place(target)
    if place is Place.CURRENT:
        return devices.move(frame, call, tensor, Device(place), "allocation")
    if place is Place.CPU:
        return factories.made_on_cpu(frame, call, Tensor(Place.CPU, rank=tensor.rank))
    result = tensor.derived(tensor.rank, keeps_leading=True)
    if target is not DTYPE and not (type(target) is Plain and target.kind == "dtype"):
        # An unknown type may be a CUDA one.
        return Tensor(Place.UNKNOWN, rank=tensor.rank) if tensor.origins else result
    return result


def _distribution_method(
    frame: Frame, receiver: ast.expr, tensor: Tensor, name: str, arguments: Arguments
) -> Value:
    if name in ("sample", "rsample", "sample_n"):
        for origin in tensor.origins:
            origin.prefers_cpu = True
        sample = tensor.derived(None if arguments.all() else tensor.rank)
        if tensor.place is Place.CPU and not tensor.origins:
            return factories.made_on_cpu(frame, arguments.node, sample)
        return sample
    if name == "expand":
        return replace(tensor, rank=None)
    operands = [(receiver, tensor), *arguments.all()]
    result = combine(frame, arguments.node, operands, pointwise=True)
    return replace(result, rank=None) if result else UNKNOWN


def _foreign_method(
    frame: Frame, receiver: ast.expr, tensor: Tensor, name: str, arguments: Arguments
) -> Value:
    """A method that tensors lack: the value is a container, an array or some other object."""
    assert tensor.subject
    tensor.subject.has_methods = True
    if name in torch_api.STRING_METHODS:
        note_text(tensor)
    if name in torch_api.NUMPY_ONLY or naming.SETTINGS.match(tensor.subject.name):
        return UNKNOWN
    if name in ("get", "pop", "copy"):
        return part_of(tensor, inherits_kind=False)
    if name in ("items", "values", "keys"):
        member = part_of(tensor, inherits_kind=False)
        pair = Items("tuple", [DATA, member], exact=True)
        return Items("iterator", [{"items": pair, "values": member, "keys": DATA}[name]])
    return opaque(frame, [(receiver, tensor), *arguments.all()])
