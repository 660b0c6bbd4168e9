"""Constructing torch's layers, and calling them."""

import ast

from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.events import Arguments, Event, Happening, Operand
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    External,
    Items,
    Module,
    Place,
    Plain,
    Tensor,
    Value,
    force,
    leaves,
    options,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import element
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.registry import apply_model, models, within
from dpfix.analysis.libraries.tensors.functions import reduced_rank
from dpfix.analysis.libraries.tensors.mixing import combine, new_origin, prove
from dpfix.analysis.project import syntax
from dpfix.analysis.project.syntax import Located

_SIGNATURES = {
    "Linear": "in_features out_features bias",
    "Conv1d Conv2d Conv3d": (
        "in_channels out_channels kernel_size stride padding dilation groups bias"
    ),
    "ConvTranspose1d ConvTranspose2d ConvTranspose3d": (
        "in_channels out_channels kernel_size stride padding output_padding groups bias"
    ),
    "LSTM GRU": "input_size hidden_size num_layers bias batch_first",
    "RNN": "input_size hidden_size num_layers nonlinearity bias batch_first",
    "TransformerEncoderLayer TransformerDecoderLayer": (
        "d_model nhead dim_feedforward dropout activation layer_norm_eps batch_first"
    ),
    "BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm": "num_features eps momentum affine",
    "InstanceNorm1d InstanceNorm2d InstanceNorm3d": (
        "num_features eps momentum affine track_running_stats"
    ),
    "GroupNorm": "num_groups num_channels eps affine",
    "LayerNorm": "normalized_shape eps elementwise_affine",
    "CrossEntropyLoss NLLLoss NLLLoss2d BCELoss BCEWithLogitsLoss": "weight",
    "MultiLabelSoftMarginLoss": "weight",
    "MultiMarginLoss": "p margin weight",
}
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")


def is_layer_class(value: Value) -> bool:
    name = value.name if type(value) is External else ""
    return name.startswith("torch.nn.") and name[9:10].isupper()


@models("torch.nn.*", "torch.nn.Embedding.from_pretrained")
def _construct(frame: Frame, call: Event) -> Value | None:
    """Build one of torch's layers. With a receiver, a subclass is calling its base's `__init__`."""
    name = call.name.split(".")[2]
    if name == "Module" and call.receiver is UNKNOWN:
        kinds = _recurrent_kinds(frame, call)
        built = [
            apply_model(frame, f"torch.nn.{kind}", call.arguments) or UNKNOWN for kind in kinds
        ]
        return join_all(built) if built else foreign_module(frame, call.arguments, certain=True)
    if not name[0].isupper():
        return None
    module = call.receiver if type(call.receiver) is Module else Module(None, made_by=frame.run)
    module.layer, module.site, module.built = name, call.site, call
    module.weight = torch_api.WEIGHTS.get(name)
    if name in _CONTAINERS:
        module.children = _members(frame, name, call.arguments)
        for member in module.children.members:
            register(frame, call.node, member, direct=False)
    elif name.startswith("InstanceNorm"):
        switches = (call.constant(switch, False) for switch in ("affine", "track_running_stats"))
        module.has_state = any(switch is not False for switch in switches)
    elif switch := next((name for name in call.signature.marks if name.endswith("affine")), None):
        module.weight = "weight" if call.constant(switch, True) is True else None
    elif not module.weight and not module.cls:
        has_weights = name.endswith("Loss") and _weighs_classes(call)
        module.has_state = has_weights or bool(torch_api.STATEFUL_LAYERS.match(name))
    return module if module is call.receiver else note_if_fresh(frame, module, call.arguments)


for _names, _signature in _SIGNATURES.items():
    models(*within("torch.nn", _names), signature=_signature)(_construct)


def _weighs_classes(loss: Event) -> bool:
    """Tell whether a loss holds weights to move. A CPU `pos_weight` with no dims needs no move."""
    positive = tensors_in(force(loss["pos_weight"]))
    return bool(tensors_in(force(loss["weight"]))) or any(
        tensor.rank != 0 or tensor.place is not Place.CPU for tensor in positive
    )


def _recurrent_kinds(frame: Frame, call: Event) -> list[str]:
    """Name what `getattr(nn, kind)(...)` builds, if a test or a keyword shows it is an RNN."""
    if syntax.last_name(getattr(call.node.func, "func", None)) != "getattr":
        return []
    passed = (test for test, result in simple_tests(frame.branch) if result)
    named = {getattr(node, "value", None) for test in passed for node in ast.walk(test)}
    has_options = not call.arguments.named.keys().isdisjoint(("bidirectional", "num_layers"))
    return sorted(torch_api.RECURRENT & named) or (["GRU", "LSTM"] if has_options else [])


def _members(frame: Frame, name: str, arguments: Arguments) -> Items:
    first = arguments.first
    is_mapping = type(first) is Items and first.kind == "dict"
    if name == "Sequential" and not is_mapping:
        members = [value for _, value in arguments.positional]
        members += [element(frame, node, value) for node, value in arguments.spread]
        return Items("list", members, exact=not arguments.open_ended)
    if type(first) is Items:
        return Items("list", list(first.members), first.exact, list(first.keys))
    if arguments.positional:
        return Items("list", [element(frame, arguments.node, first)])
    return Items("list", [])


def foreign_module(frame: Frame, arguments: Arguments, *, certain: bool) -> Module:
    """Make a module of a library that cannot be read. Without `certain`, it may be no module."""
    site = frame.site(arguments.node)
    return Module(
        site, certain=certain, built=Event("", site, arguments=arguments), made_by=frame.run
    )


def note_if_fresh(frame: Frame, module: Module, arguments: Arguments) -> Module:
    """Mark a layer that forward builds as being on the CPU, like any new tensor."""
    if not frame.run.in_replica or module.layer.endswith("Loss"):
        return module
    members = [leaf for leaf in leaves(module.children or UNKNOWN) if type(leaf) is Module]
    if module.children is None:
        module.is_fresh = frame.run.program.has_state(module)
    else:  # A Sequential may only group layers that exist already.
        module.is_fresh = any(member.is_fresh for member in members)
    if module.is_fresh:
        frame.note(Happening.BUILD, arguments.node, module)
        for member in members:
            if member.made_by is frame.run:  # From now on it is moved with its container.
                member.origin = None
        if "device" not in arguments.named:
            module.origin = new_origin(frame, "layer", arguments.node)
    return module


def register(frame: Frame, node: Located, value: Value, *, direct: bool) -> None:
    if not frame.run.in_replica and type(value) is not Plain:
        frame.note(Happening.REGISTER if direct else Happening.REGISTER_WITHIN, node, value)
        for option in options(value):
            if type(option) is Module and option.made_by is frame.run:
                option.registered = True


@models(
    *within("torch.nn.utils", "weight_norm spectral_norm remove_weight_norm remove_spectral_norm"),
    *within(
        "torch.nn.utils", "parametrize.* parametrizations.* prune.* weight_norm.* spectral_norm.*"
    ),
    *within("torch", "quantization.quantize_dynamic ao.quantization.quantize_dynamic"),
    signature="module",
)
def _reparametrize(frame: Frame, call: Event) -> Value:
    """Forget the layer's `.weight`, which becomes a plain attribute."""
    for option in options(force(call["module"])):
        if type(option) is Module and option.made_by is frame.run:
            option.weight = None
    return call["module"]


@models("torch.compile", "torch.jit.script", "torch.nn.SyncBatchNorm.convert_sync_batchnorm")
@models("torch.nn.Identity.forward")
def _unchanged(frame: Frame, call: Event) -> Value:
    return call.arguments.first


def apply_layer(
    frame: Frame,
    call: Event,
    *,
    required: int,
    proves: bool = True,
    operands: list[Operand] | None = None,
) -> Tensor | None:
    """Let a layer's arguments meet its weights. The first `required` of them are tensors."""
    layer = call.receiver
    assert type(layer) is Module
    operands = call.arguments.all() if operands is None else operands
    for _, value in operands[:required] if proves else ():
        if type(value) is Tensor:
            prove(frame, value)
    # A loss that forward builds holds its weights where the caller made them.
    built = layer.built if layer.layer.endswith("Loss") and layer.made_by is frame.run else None
    scalar = built.operand("pos_weight") if built else None
    result = combine(
        frame,
        call.node,
        [*operands, *(built.arguments.all() if built else ())],
        required=[node for node, _ in operands[:required]],
        weights=layer.has_state and not built,
        cpu_scalars=[scalar[0]] if scalar else (),
    )
    if result is not None:
        result.subject = None
    return result


@models("torch.nn.**", signature="input")
def _call_layer(frame: Frame, call: Event) -> Value | None:
    layer = call.receiver
    if type(layer) is not Module or call.function != "forward":
        return None
    name, first = layer.layer, call["input"]
    operands = call.arguments.all()[: 1 if name == "CTCLoss" else None]
    result = apply_layer(frame, call, required=2 if name.endswith("Loss") else 1, operands=operands)
    if result is None:
        return Tensor(Place.UNKNOWN)
    if type(first) is Tensor and torch_api.KEEPS_LEADING_DIMS.search(name):
        result.axis = first.axis
    if name.endswith("Loss"):
        result.rank = reduced_rank(layer.built) if layer.built else None
    return (
        Items("tuple", [result, result], exact=True) if name in torch_api.TUPLE_LAYERS else result
    )
