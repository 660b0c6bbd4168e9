"""Functions that create tensors."""

import ast
from dataclasses import replace

from dpfix.analysis import naming, syntax, torch_api
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.semantics import devices
from dpfix.analysis.semantics.mixing import combine, new_origin
from dpfix.analysis.values import (
    UNKNOWN,
    Device,
    Items,
    Place,
    Plain,
    Tensor,
    Value,
    force,
    leaves,
    tensors_in,
)


def create(frame: Frame, name: str, arguments: Arguments) -> Tensor:
    """`torch.zeros(...)` and its relatives."""
    rank, leading = _shape(name, arguments)
    tensor = Tensor(Place.CPU, rank=rank, leading=leading)
    takes_device = name in torch_api.FACTORIES and "out" not in arguments.named
    if name in torch_api.FROM_DATA:
        data = force(arguments.value(0, "data"))
        if type(data) is Tensor and (name != "tensor" or _is_known_tensor(data)):
            tensor = replace(data, subject=None, tag="", otherwise="")
            return on_requested_device(frame, arguments, tensor) or tensor
        takes_device = type(data) is not Tensor
    else:
        note_sizes(frame, arguments)
    if "out" in arguments.named and (out := tensors_in(arguments.named["out"][1])):
        return out[0].derived(rank)
    tensor = with_gradient(tensor, arguments)
    if placed := on_requested_device(frame, arguments, tensor):
        return placed
    if frame.run.creates_on_device:
        return replace(tensor, place=Place.MODEL)
    if any(keyword.arg is None for keyword in arguments.node.keywords):
        takes_device = False
        if arguments.open_ended:
            tensor.place, tensor.made = Place.UNKNOWN, frame.site(arguments.node)
            return tensor
    return made_on_cpu(frame, arguments.node, tensor, takes_device=takes_device)


def _is_known_tensor(tensor: Tensor) -> bool:
    return not tensor.subject or tensor.subject.is_tensor_somewhere()


def allocate(frame: Frame, place: Place, arguments: Arguments) -> Tensor:
    """`torch.FloatTensor(...)`, `torch.cuda.FloatTensor(...)` and their relatives."""
    first = arguments.value()
    note_sizes(frame, arguments)
    sizes = all(type(v) is Plain and v.kind == "number" for _, v in arguments.positional)
    rank = len(arguments.positional) if sizes and not arguments.open_ended else _data_rank(first)
    tensor = Tensor(Place.CPU, rank=rank or None)
    if "device" in arguments.named:
        return Tensor(Place.UNKNOWN)
    if place is Place.CPU:
        return made_on_cpu(frame, arguments.node, tensor)
    return devices.move(frame, arguments.node, tensor, Device(place), "allocation")


def made_on_cpu(frame: Frame, call: ast.Call, tensor: Tensor, takes_device: bool = False) -> Tensor:
    if not frame.run.in_replica:
        tensor.made = frame.site(call)
    elif frame.run.program.defaults_to_gpu(frame.file):
        tensor.place = Place.MODEL
    else:
        tensor.origins = (new_origin(frame, "factory" if takes_device else "created", call),)
    return tensor


def on_requested_device(frame: Frame, arguments: Arguments, tensor: Tensor) -> Tensor | None:
    """The tensor after a `device=` argument, if the call has one."""
    if "device" not in arguments.named:
        return None
    node, value = arguments.named["device"]
    device = devices.as_device(value, certain=True, site=frame.site(node))
    if device is None:
        if type(value) is Plain and value.constant is None:
            return None
        device = devices.FOLLOWING if frame.run.in_replica else Device(Place.UNKNOWN)
    tied = "generator" in arguments.named
    return devices.move(
        frame, arguments.node, tensor, device, "allocation" if tied else "argument", node
    )


def with_gradient(tensor: Tensor, arguments: Arguments) -> Tensor:
    flag = arguments.named.get("requires_grad")
    if flag and not tensor.tag and getattr(flag[1], "constant", ...) is not False:
        return replace(tensor, tag="trainable")
    return tensor


def note_sizes(frame: Frame, arguments: Arguments) -> None:
    """Records the arguments as sizes."""
    for _, value in arguments.positional:
        for size in leaves(value) if type(value) is Items else (value,):
            if type(size) is Plain:
                if size.role in ("batch size", "longest"):
                    frame.run.facts.sizes.append((frame.site(arguments.node), size))
            elif type(size) is Tensor:
                if size.tag == "longest":
                    frame.run.facts.sizes.append((frame.site(arguments.node), size))
                if size.subject:
                    size.subject.is_number = True


def distribution(frame: Frame, arguments: Arguments) -> Tensor:
    """A distribution stands for the tensors that it holds."""
    held = combine(frame, arguments.node, arguments.all(), pointwise=True)
    if held is None:
        known = all(type(force(value)) is Plain for _, value in arguments.all())
        return Tensor(Place.CPU if known else Place.UNKNOWN, rank=0, tag="distribution")
    return replace(held, tag="distribution", subject=None)


def _shape(name: str, arguments: Arguments) -> tuple[int | None, int | None]:
    """The rank and the size of dim 0, where they are plain to see."""
    if name in torch_api.FACTORY_RANKS:
        size = getattr(arguments.value(), "constant", None) if name == "eye" else None
        return torch_api.FACTORY_RANKS[name], size if type(size) is int else None
    if name in torch_api.FROM_DATA:
        node, data = arguments.get(0, "data") or (None, UNKNOWN)
        # An array's origin is nearly always known, so unknown arithmetic gives a number.
        is_scalar = force(data) is UNKNOWN and (
            isinstance(node, ast.BinOp) or naming.NUMBER.match(syntax.last_name(node))
        )
        return 0 if is_scalar else _data_rank(force(data)), None
    values = [value for _, value in arguments.positional]
    shape = next((v for v in [*values, arguments.value(9, "size")] if type(v) is Items), None)
    if shape is not None and shape.exact:
        sizes = shape.members
    elif name in torch_api.SIZED_BY_ARGUMENTS and values and not arguments.spread:
        if len(values) == 1 and getattr(values[0], "kind", "") != "number":
            return None, None
        sizes = values
    else:
        return None, None
    leading = getattr(sizes[0], "constant", None) if sizes else None
    return len(sizes), leading if type(leading) is int else None


def _data_rank(data: Value, depth: int = 4) -> int | None:
    if type(data) is Plain and data.kind == "number":
        return 0
    if type(data) is Items and depth:
        inner = _data_rank(data.members[0], depth - 1) if data.members else 0
        return None if inner is None else inner + 1
    return None
