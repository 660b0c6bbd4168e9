"""Calls to code outside the project: torch, NumPy and the rest."""

import sys
from dataclasses import replace

from dpfix.analysis import torch_api
from dpfix.analysis.evidence import Subject
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.semantics import devices, factories, layers
from dpfix.analysis.semantics.mixing import (
    combine,
    convert_to_numpy,
    note_escapes,
    opaque,
    use_on_host,
)
from dpfix.analysis.semantics.operations import as_tensor, operate, rnn_utility
from dpfix.analysis.semantics.python_builtins import call_builtin
from dpfix.analysis.values import (
    DATA,
    NUMBER,
    SIZE,
    UNKNOWN,
    Device,
    External,
    Module,
    Place,
    Plain,
    Tensor,
    Value,
    Wrapper,
    force,
    options,
    tensors_in,
)

_NO_MODULES = tuple(f"{name}." for name in sys.stdlib_module_names - {"builtins"})


def call_external(frame: Frame, callee: External, arguments: Arguments) -> Value:
    dotted = callee.name
    library, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
    if library == "torch":
        result = _call_torch(frame, callee, arguments)
    elif library in torch_api.HOST_LIBRARIES:
        for node, value in arguments.all():
            # A helper's other callers may pass arrays, which have no `.cpu()`.
            if library == "numpy" and name not in torch_api.NUMPY_QUERIES and not frame.caller:
                convert_to_numpy(frame, node, value)
            use_on_host(frame, node, value)
        return Plain("array")
    else:
        result = call_builtin(frame, dotted, arguments)
    if result is not None:
        return result
    if not frame.run.in_replica:
        return _call_in_setup(frame, dotted, name, arguments)
    if library in torch_api.TENSOR_LIBRARIES and name[0].islower():
        if combined := combine(frame, arguments.node, arguments.all()):
            return combined if library == "einops" else replace(combined, subject=Subject())
    return opaque(frame, [*arguments.all(), *arguments.spread])


def _call_in_setup(frame: Frame, dotted: str, name: str, arguments: Arguments) -> Value:
    note_escapes(frame, arguments)
    if torch_api.NOT_MODULES.search(dotted):
        return UNKNOWN
    if dotted.startswith(torch_api.MODULE_LIBRARIES):
        builds = name[0].isupper() or name in ("from_pretrained", "create_model")
        certain = builds or dotted.startswith("torchvision.")
        return layers.construct_foreign(frame, arguments, certain=True) if certain else UNKNOWN
    if name[0].isupper() and not dotted.startswith(("torch.", *_NO_MODULES)):
        return layers.construct_foreign(frame, arguments, certain=False)
    return UNKNOWN


def _call_torch(frame: Frame, callee: External, arguments: Arguments) -> Value | None:
    package, _, name = callee.name.rpartition(".")
    if package in torch_api.FUNCTION_PACKAGES and not torch_api.NOT_TENSORS.match(name):
        if name == "device":
            return devices.construct_device(frame, arguments)
        if name == "from_numpy":
            return factories.made_on_cpu(frame, arguments.node, Tensor(Place.CPU))
        if name in torch_api.FACTORIES or name in torch_api.RANDOM_FACTORIES:
            return factories.create(frame, name, arguments)
        return operate(frame, name, arguments)
    if package == "torch.nn":
        return _call_nn(frame, name, arguments)
    if place := devices.legacy_type_place(callee):
        return factories.allocate(frame, place, arguments)
    first = arguments.get(0, "data")
    if name == "Variable" and first:
        return factories.with_gradient(_kept(frame, arguments), arguments)
    if package == "torch.nn.init" and first:
        for tensor in tensors_in(first[1]):
            frame.run.facts.preset += [tensor.made] if tensor.made else []
            for origin in tensor.origins:
                origin.prefers_cpu = True
        return first[1]
    if package == "torch.nn.utils.rnn":
        return rnn_utility(frame, name, arguments)
    if package.startswith("torch.distributions") and name[0].isupper():
        return factories.distribution(frame, arguments)
    if name == "kl_divergence":
        divergence = combine(frame, arguments.node, arguments.all(), pointwise=True)
        return replace(divergence, rank=None) if divergence else Tensor(Place.UNKNOWN)
    if package.startswith("torch.sparse") and name in torch_api.LEGACY_TYPES:
        return operate(frame, "sparse_coo_tensor", arguments)
    if name == "from_pretrained" and package == "torch.nn.Embedding":
        return layers.construct_layer(frame, "Embedding", arguments)
    if torch_api.REPARAMETRIZERS.search(callee.name):
        for option in options(force(arguments.value(0, "module"))):
            if type(option) is Module and option.made_by is frame.run:
                option.weight = None
        return arguments.value(0, "module")
    if package.startswith("torch.nn.parallel") and name in ("data_parallel", "replicate"):
        _replicate_by_hand(frame, arguments)
    if name == "current_device":
        place = Place.CURRENT if frame.run.in_replica else Place.FIXED
        return Device(place, defined=frame.site(arguments.node))
    if name in ("convert_sync_batchnorm", "compile", "script"):
        return arguments.value()
    if name in ("finfo", "iinfo"):
        return DATA
    if name == "generate_square_subsequent_mask" and "device" not in arguments.named:
        size = getattr(arguments.value(), "constant", None)
        return factories.made_on_cpu(
            frame,
            arguments.node,
            Tensor(Place.CPU, rank=2, leading=size if type(size) is int else None),
        )
    if name == "Size":
        return SIZE
    return NUMBER if name.startswith("is_") or name in ("numel", "device_count") else None


def _replicate_by_hand(frame: Frame, arguments: Arguments) -> None:
    """DataParallel's functions replicate a module just as the wrapper does."""
    model = force(arguments.value(0, "module"))
    if not frame.run.in_replica and type(model) is Module and len(arguments.positional) < 4:
        frame.run.facts.wraps.append(Wrapper(frame.site(arguments.node), model))


def _kept(frame: Frame, arguments: Arguments) -> Tensor:
    """The first argument, through a wrapper such as `Variable` that changes nothing."""
    operand = arguments.get(0, "data")
    tensor = as_tensor(frame, operand) if operand else Tensor(Place.CPU)
    if tensor.subject:
        tensor.subject.tensor_on.add(frame.branch)
    return replace(tensor, subject=None, otherwise="")


def _rewraps(frame: Frame, arguments: Arguments) -> None:
    """`Parameter(w.to(device))` makes a Parameter again of what the move had spoiled."""
    moved = frame.run.facts.moved_parameters
    if moved and arguments.positional and moved[-1][0].node is arguments.positional[0][0]:
        moved.pop()


def _call_nn(frame: Frame, name: str, arguments: Arguments) -> Value | None:
    if name in ("Parameter", "Buffer", "UninitializedParameter"):
        tensor = _kept(frame, arguments)
        _rewraps(frame, arguments)
        tensor.tag = "buffer" if name == "Buffer" else "parameter"
        if not frame.run.in_replica:
            tensor.made = frame.site(arguments.node)
        return tensor
    if name == "DataParallel":
        if frame.run.in_replica:
            return arguments.value(0, "module")
        wrapper = Wrapper(frame.site(arguments.node), force(arguments.value(0, "module")))
        wrapper.device_ids = arguments.get(1, "device_ids")
        frame.run.facts.wraps.append(wrapper)
        return wrapper
    if name == "DistributedDataParallel":
        note_escapes(frame, arguments)
        return UNKNOWN
    if name == "Module":
        return layers.construct_foreign(frame, arguments, certain=True)
    return layers.construct_layer(frame, name, arguments) if name[0].isupper() else None
