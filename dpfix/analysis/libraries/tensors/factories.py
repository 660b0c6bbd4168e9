"""Functions that create tensors."""

import ast
from dataclasses import replace

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Arguments, Event, Happening, Operand
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Choice,
    Device,
    External,
    Items,
    Module,
    Place,
    Plain,
    Tensor,
    Value,
    constant_of,
    force,
    options,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import CALL, METHOD, call_attribute
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.stored import presume_tensor
from dpfix.analysis.libraries.registry import apply_model, models, within
from dpfix.analysis.libraries.tensors.devices import (
    FOLLOWING,
    Form,
    as_device,
    defaults_to_gpu,
    legacy_type,
    move_tensor,
)
from dpfix.analysis.libraries.tensors.mixing import (
    is_known_tensor,
    new_origin,
    opaque,
    parts,
    prove,
)
from dpfix.analysis.libraries.tensors.sizes import note_sizes, sizes_in
from dpfix.analysis.project import syntax

_FROM_DATA = {"tensor", "as_tensor", "asarray"}
_SIZED_BY_ARGUMENTS = {"zeros", "ones", "empty", "rand", "randn"}
_RANKS = {
    "scalar_tensor": 0,
    **dict.fromkeys(("arange", "range", "linspace", "logspace", "randperm", "fftfreq"), 1),
    **dict.fromkeys(("hann_window", "hamming_window"), 1),
    **dict.fromkeys(("eye", "tril_indices", "triu_indices"), 2),
}
_STATE_DIMS = 3
"""A recurrent layer's state has the batch in the second of these."""


@models(*within("torch", torch_api.FACTORIES | torch_api.RANDOM_FACTORIES), signature="data")
def create(frame: Frame, call: Event) -> Value:
    """Model `torch.zeros(...)` and its relatives."""
    name, arguments = call.function, call.arguments
    rank, rows = _shape(call)
    tensor = Tensor(Place.CPU, rank=rank, rows=rows)
    takes_device = name in torch_api.FACTORIES and "out" not in arguments.named
    if name in _FROM_DATA:
        data = force(call["data"])
        if type(data) is Tensor and (name != "tensor" or is_known_tensor(data)):
            tensor = replace(data, subject=None, tag="", otherwise="")
            return on_requested_device(frame, arguments, tensor) or tensor
        takes_device = type(data) is not Tensor
    else:
        sizes = sizes_in(arguments.positional)
        note_sizes(frame, call.node, sizes, 1 if rank == _STATE_DIMS else None)
    if out := tensors_in(call["out"]):
        return out[0].derived(rank)
    tensor = _with_gradient(tensor, call)
    if placed := on_requested_device(frame, arguments, tensor):
        return placed
    if frame.run.in_replica and any(map(_follows_the_replica, frame.run.contexts)):
        return replace(tensor, place=Place.MODEL)
    if any(keyword.arg is None for keyword in call.node.keywords):
        takes_device = False
        if arguments.open_ended:
            tensor.place, tensor.made = Place.UNKNOWN, call.site
            return tensor
    return made_on_cpu(frame, call.node, tensor, takes_device=takes_device)


def _follows_the_replica(context: Value) -> bool:
    """Recognise a context such as `with torch.device(x.device):`."""
    return type(context) is Device and context.place not in (Place.CPU, Place.FIXED)


@models("torch.from_numpy")
def _from_numpy(frame: Frame, call: Event) -> Value:
    return made_on_cpu(frame, call.node, Tensor(Place.CPU))


@models("torch.onnx.operators.shape_as_tensor", "torch._shape_as_tensor")
def _shape_as_tensor(frame: Frame, call: Event) -> Value:
    """Give a CPU tensor, wherever the measured tensor is."""
    return made_on_cpu(frame, call.node, Tensor(Place.CPU, rank=1))


@models("torch.onnx.operators.reshape_from_tensor_shape", signature="x shape")
def _reshape_from_tensor(frame: Frame, call: Event) -> Value | None:
    source = call["x"]
    return source.derived() if type(source) is Tensor else None


@models(*within("torch", torch_api.LEGACY_TYPES), *within("torch.cuda", torch_api.LEGACY_TYPES))
def _allocate(frame: Frame, call: Event) -> Value:
    """Model `torch.FloatTensor(...)`, `torch.cuda.FloatTensor(...)` and their relatives."""
    given = call.arguments
    note_sizes(frame, call.node, sizes_in(given.positional))
    are_sizes = all(getattr(value, "kind", "") == "number" for _, value in given.positional)
    rank = len(given.positional) if are_sizes and not given.open_ended else _data_rank(given.first)
    tensor = Tensor(Place.CPU, rank=rank or None)
    if "device" in given.named:
        return Tensor(Place.UNKNOWN)
    if not call.name.startswith("torch.cuda."):
        return made_on_cpu(frame, call.node, tensor)
    return move_tensor(frame, call.node, tensor, Device(Place.CURRENT), "allocation")


@CALL.of_choices_with(External, Plain)
def _allocate_either(frame: Frame, choice: Choice, arguments: Arguments) -> Value | None:
    """Call `torch.cuda.FloatTensor if gpu else torch.FloatTensor` once, as one type."""
    name = legacy_type(choice)
    return apply_model(frame, name, arguments) if name else None


@METHOD.of_choices_with(External)
def _allocate_in_either(
    frame: Frame, node: ast.Attribute, choice: Choice, arguments: Arguments
) -> Value | None:
    """Call `(torch.cuda if gpu else torch).FloatTensor(...)` once, as one type."""
    is_type = node.attr in torch_api.LEGACY_TYPES
    return call_attribute(frame, node, choice, arguments) if is_type else None


@models(
    "torch.nn.Transformer.generate_square_subsequent_mask",
    "torch.nn.Module.generate_square_subsequent_mask",
    signature="sz",
)
def _causal_mask(frame: Frame, call: Event) -> Value | None:
    owner, size = call.receiver, call.constant("sz")
    is_torchs = owner is UNKNOWN or (
        type(owner) is Module and owner.layer == "Transformer" and not owner.cls
    )
    if not is_torchs:
        return None
    if "device" in call.arguments.named:
        return opaque(frame, call.arguments.all())
    mask = Tensor(Place.CPU, rank=2, rows=size if type(size) is int else None)
    return made_on_cpu(frame, call.node, mask)


@models("torch.autograd.Variable", "torch.Variable", signature="data")
def _variable(frame: Frame, call: Event) -> Value | None:
    return _with_gradient(_wrapped_data(frame, call), call) if call.operand("data") else None


@models(*within("torch.nn", "Parameter Buffer UninitializedParameter"), signature="data")
def _weight(frame: Frame, call: Event) -> Value:
    tensor = _wrapped_data(frame, call)
    # `Parameter(w.to(device))` makes a Parameter again of what the move had spoiled.
    moved = frame.run.facts.events.get(Happening.MOVE_PARAMETER)
    if moved and moved[-1].site.node in call.node.args[:1]:
        moved.pop()
    tensor.tag = "buffer" if call.function == "Buffer" else "parameter"
    if not frame.run.in_replica:
        tensor.made = call.site
    return tensor


def _wrapped_data(frame: Frame, call: Event) -> Tensor:
    operand = call.operand("data")
    tensor = as_tensor(frame, operand) if operand else Tensor(Place.CPU)
    prove(frame, tensor)
    return replace(tensor, subject=None, otherwise="")


def as_tensor(frame: Frame, operand: Operand) -> Tensor:
    """Take an operand for a tensor, where nothing else can stand."""
    value = operand[1]
    if type(value) is not Tensor:
        found = [tensor for _, _, tensor in parts(*operand)]
        value = join_all(found) if found else presume_tensor(frame, *operand) or UNKNOWN
    return value if type(value) is Tensor else Tensor(Place.UNKNOWN)


def made_on_cpu(frame: Frame, call: ast.Call, tensor: Tensor, takes_device: bool = False) -> Tensor:
    if not frame.run.in_replica:
        tensor.made = frame.site(call)
    elif defaults_to_gpu(frame.run.program, frame.file):
        tensor.place = Place.MODEL
    else:
        tensor.origins = (new_origin(frame, "factory" if takes_device else "created", call),)
    return tensor


def on_requested_device(frame: Frame, arguments: Arguments, tensor: Tensor) -> Tensor | None:
    """Return the tensor after a `device=` argument, if the call has one."""
    if "device" not in arguments.named:
        return None
    node, value = arguments.named["device"]
    device = as_device(value, certain=True, site=frame.site(node))
    if device is None:
        if type(value) is Plain and value.constant is None:
            return None
        device = FOLLOWING if frame.run.in_replica else Device(Place.UNKNOWN)
    form: Form = "allocation" if "generator" in arguments.named else "argument"
    return move_tensor(frame, arguments.node, tensor, device, form, node)


def _with_gradient(tensor: Tensor, call: Event) -> Tensor:
    asks = call.operand("requires_grad") and call.constant("requires_grad") is not False
    return replace(tensor, tag="trainable") if asks and not tensor.tag else tensor


def _shape(call: Event) -> tuple[int | None, int | None]:
    """Return the rank and the size of dim 0, where they are plain to see."""
    name, arguments = call.function, call.arguments
    if name in _RANKS:
        size = constant_of(arguments.first) if name == "eye" else None
        return _RANKS[name], size if type(size) is int else None
    if name in _FROM_DATA:
        node, data = call.operand("data") or (None, UNKNOWN)
        # An array's origin is nearly always known, so unknown arithmetic gives a number.
        is_scalar = force(data) is UNKNOWN and (
            isinstance(node, ast.BinOp) or hints.looks_like_number(syntax.last_name(node))
        )
        return 0 if is_scalar else _data_rank(force(data)), None
    values = [value for _, value in arguments.positional]
    shape = next((value for value in [*values, call["size"]] if type(value) is Items), None)
    if shape is not None and shape.exact:
        sizes = shape.members
    elif name in _SIZED_BY_ARGUMENTS and values and not arguments.spread:
        if len(values) == 1 and getattr(values[0], "kind", "") != "number":
            return None, None
        sizes = values
    else:
        return None, None
    rows = constant_of(sizes[0]) if sizes else None
    return len(sizes), rows if type(rows) is int else None


def _data_rank(data: Value, depth: int = 4) -> int | None:
    if all(getattr(option, "kind", "") == "number" for option in options(data)):
        return 0
    if type(data) is Items and depth:
        inner = _data_rank(data.members[0], depth - 1) if data.members else 0
        return None if inner is None else inner + 1
    return None
