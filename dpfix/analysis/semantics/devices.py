"""Devices, and moving tensors between them."""

import ast
import re
from dataclasses import replace
from typing import Literal

from dpfix.analysis import naming, syntax, torch_api
from dpfix.analysis.facts import Move, Operand
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import join_all, union
from dpfix.analysis.semantics.mixing import new_origin
from dpfix.analysis.values import (
    UNKNOWN,
    Choice,
    Device,
    External,
    Items,
    Lazy,
    Place,
    Plain,
    Site,
    Tensor,
    Value,
    force,
    options,
)

Form = Literal["argument", "cuda", "allocation"]

CPU = Device(Place.CPU)
FOLLOWING = Device(Place.INPUT)
_CUDA_TEXT = re.compile(r"cuda(:(\d+)?)?")


def as_device(value: Value, *, certain: bool, site: Site | None = None) -> Device | None:
    """The device that a value names. With `certain`, it stands where only a device can."""
    stored = value.attribute if type(value) is Lazy else None
    found = [d for option in options(force(value)) if (d := _device(force(option), certain, site))]
    if found:
        # Beside a real device, a number is more likely a size that a tuple mixed in.
        device = join_all(
            [d for d in found if d.of or d is FOLLOWING] if _is_mixed_up(value) else found
        )
        assert isinstance(device, Device)
        return device
    if certain and stored and force(value) is UNKNOWN:
        return Device(
            Place.UNKNOWN, defined=stored.assignments[0].site if stored.assignments else site
        )
    return None


def _is_mixed_up(value: Value) -> bool:
    found = options(force(value))
    devices = [option for option in found if type(option) is Device]
    return bool(devices) and all(device.of for device in devices) and len(devices) < len(found)


def _device(value: Value, certain: bool, site: Site | None) -> Device | None:
    if type(value) is Device:
        return value
    if type(value) is Tensor:
        return device_of(value) if not value.subject else FOLLOWING if certain else None
    if type(value) is not Plain:
        return None
    constant, defined = value.constant, value.site or site
    if isinstance(constant, str):
        if match := _CUDA_TEXT.match(constant):
            index = int(match[2]) if match[2] else None
            return Device(Place.FIXED if match[1] else Place.CURRENT, index, defined)
        return CPU if constant.startswith("cpu") else None
    if type(constant) is int:
        return Device(Place.FIXED, constant, defined) if constant >= 0 else None
    if certain and value.kind in ("number", "text") and value.site:
        return Device(Place.UNKNOWN, defined=defined)
    return None


def device_of(tensor: Tensor) -> Device:
    return Device(tensor.place, defined=tensor.made, of=tensor)


def stored_device(value: Value, site: Site | None) -> Value:
    """A global or attribute with a device's name is one, unless its value says otherwise.

    What a caller supplies may be a GPU, even if every caller in sight passes the CPU.
    """
    supplied = type(value) is Lazy
    known = options(force(value))
    device = as_device(value, certain=False, site=site)
    if device and device.place is not Place.CPU:
        place = Place.UNKNOWN if device.place in (Place.MODEL, Place.INPUT) else device.place
        return Device(place, device.index, device.defined or site)
    if supplied or any(option is UNKNOWN or type(option) is External for option in known):
        if all(_may_be_a_device(option) for option in known):
            return Device(Place.UNKNOWN, defined=site)
    return value


def _may_be_a_device(value: Value) -> bool:
    return value is UNKNOWN or isinstance(value, Plain | Device | External | Lazy)


def construct_device(frame: Frame, arguments: Arguments) -> Value:
    """`torch.device(...)`."""
    site = frame.site(arguments.node)
    device = as_device(arguments.value(0, "type"), certain=True, site=site)
    index = arguments.get(1, "index")
    if index and device and device.place is Place.CURRENT:
        unknown = FOLLOWING if frame.run.in_replica else Device(Place.FIXED)
        device = as_device(index[1], certain=True, site=site) or unknown
    if device is None:
        return UNKNOWN if frame.run.in_replica else Device(Place.UNKNOWN, defined=site)
    return device if device.of or device is FOLLOWING else replace(device, defined=site)


def destination(
    frame: Frame, method: str, arguments: Arguments
) -> tuple[Device, ast.expr | None] | None:
    """Where `.to`, `.cuda` or `.cpu` sends its receiver, and the argument that says so."""
    if method == "cpu":
        return CPU, None
    named = arguments.named.get("device") or arguments.named.get("device_id")
    operand = named or arguments.get(0, "device")
    if operand is None or (method == "cuda" and syntax.literal(operand[0]) is None):
        bare = method == "cuda" and not arguments.open_ended
        return (Device(Place.CURRENT), None) if bare else None
    node, value = operand
    certain = method == "cuda" or bool(named) or bool(naming.DEVICE.match(syntax.last_name(node)))
    device = as_device(value, certain=certain, site=frame.site(node))
    if device:
        return device, node
    if _is_dtype(node, value):
        return None
    if frame.run.in_replica:
        return (device_of(value) if type(value) is Tensor else FOLLOWING), node
    return Device(Place.UNKNOWN, defined=frame.site(node)), node


def _is_dtype(node: ast.expr, value: Value) -> bool:
    kinds = {option.kind for option in options(force(value)) if type(option) is Plain}
    return "dtype" in kinds or "type" in syntax.last_name(node).lower()


def move(
    frame: Frame,
    call: ast.Call,
    tensor: Tensor,
    device: Device,
    form: Form,
    device_node: ast.expr | None = None,
) -> Tensor:
    result = Tensor(
        device.place,
        tensor.subject,
        rank=tensor.rank,
        leading=tensor.leading,
        tag=tensor.tag,
        made=device.defined or tensor.made,
    )
    if not frame.run.in_replica:
        if (
            tensor.tag == "parameter"
            and tensor.place is Place.CPU
            and device.place is not Place.CPU
        ):
            frame.run.facts.moved_parameters.append((frame.site(call), tensor, device))
        result.made = tensor.made if tensor.tag == "parameter" else result.made or frame.site(call)
        return result

    result.left = union(tensor.left, tensor.origins)
    result.made = (
        frame.site(call) if result.left or tensor.moves or tensor.place is Place.CPU else None
    )
    for origin in tensor.origins:
        origin.moved = True
    if device.place is Place.CPU and not device.of:
        result.origins = (new_origin(frame, "sent", call),)
        return result
    for root in tensor.roots:
        root.stays_behind |= not (device.of and root in device.of.roots)
    if device.of or device is FOLLOWING:
        for earlier in tensor.moves:
            earlier.superseded = True
        if device.of:
            result.roots, result.origins = device.of.roots, device.of.origins
            result.moves = device.of.moves
        return result
    if isinstance(device_node, ast.Starred):
        form = "cuda" if form == "cuda" else "allocation"
    record = device.passed or Move(frame.snapshot(call), form, device, device_node, tensor, call)
    if record not in frame.run.facts.moves[-8:]:
        frame.run.facts.moves.append(record)
    record.inspected |= bool(device.passed) and form == "cuda"
    result.place, result.moves = Place.MODEL, (record,)
    return result


def arrived(value: Value, depth: int = 3) -> Value:
    """The value once every tensor in it is on the replica's device."""
    if type(value) is Tensor and value.origins:
        for origin in value.origins:
            origin.moved = True
        return replace(value, place=Place.MODEL, origins=(), left=union(value.left, value.origins))
    if type(value) is Items and depth:
        return replace(value, members=[arrived(member, depth - 1) for member in value.members])
    if type(value) is Choice and depth:
        return join_all(arrived(option, depth - 1) for option in value.options)
    return value


def hand_over(frame: Frame, call: ast.Call, operand: Operand) -> Value:
    """Marks a stored device as it is passed to a helper, so that its moves lead back here."""
    node, value = operand
    if type(value) is not Device or value.of or value.passed or value is FOLLOWING:
        return value
    if value.place is Place.CPU or isinstance(node, ast.Starred):
        return value
    return replace(value, passed=Move(frame.snapshot(call), "argument", value, node))


def legacy_type_place(value: Value) -> Place | None:
    """Where `torch.FloatTensor`, `torch.cuda.LongTensor` or such a name in a string allocates."""
    places = set()
    for option in options(force(value)):
        name = option.name if type(option) is External else getattr(option, "constant", "")
        package, _, kind = name.rpartition(".") if isinstance(name, str) else ("", "", "")
        if kind in torch_api.LEGACY_TYPES and package in ("torch", "torch.cuda"):
            places.add(Place.CPU if package == "torch" else Place.CURRENT)
    return Place.CURRENT if Place.CURRENT in places else places.pop() if places else None
