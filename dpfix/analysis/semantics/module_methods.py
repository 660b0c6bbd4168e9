"""The methods that every `nn.Module`, and so every wrapper, has."""

from dataclasses import replace

from dpfix.analysis import torch_api
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.semantics import containers, devices
from dpfix.analysis.semantics.assignments import set_attribute
from dpfix.analysis.semantics.attributes import ANY_NAME
from dpfix.analysis.semantics.layers import call_module, register
from dpfix.analysis.semantics.texts import DOTTED
from dpfix.analysis.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Checkpoint,
    Items,
    Module,
    Place,
    Tensor,
    Value,
    Wrapper,
    options,
)

_CONTAINER_METHODS = torch_api.LIST_METHODS | torch_api.DICT_METHODS


def module_method(frame: Frame, module: Module, name: str, arguments: Arguments) -> Value | None:
    """The result, or None if `name` is no method of `nn.Module` or of its containers."""
    run = frame.run
    if name in ("to", "cuda", "cpu"):
        return _move(frame, module, name, arguments)
    if name in ("forward", "__call__"):
        return call_module(frame, module, arguments)
    if name in torch_api.RETURNS_MODULE:
        freezes = name == "eval" or getattr(arguments.value(), "constant", ...) is False
        if freezes and module.site:
            run.facts.frozen.append(module.site)
        elif name == "apply" and module.site and module is not run.root:
            run.facts.preset.append(module.site)
        return module
    if name in ("parameters", "buffers", "named_parameters"):
        place = Place.MODEL if run.in_replica else Place.UNKNOWN
        weight: Value = Tensor(place, tag="parameter", made=module.site)
        if name == "named_parameters":
            weight = Items("tuple", [DOTTED, weight], exact=True)
        return Items("iterator", [weight], parameters_of=None if name == "buffers" else module)
    if name in ("register_buffer", "register_parameter", "add_module", "register_module"):
        _register(frame, module, name, arguments)
        return NONE
    if name in ("state_dict", "load_state_dict"):
        return checkpoint_method(frame, module, name, arguments)
    if name in ("children", "named_children"):
        member = containers.child(module)
        return Items(
            "iterator", [member if name == "children" else Items("tuple", [TEXT, member], True)]
        )
    if module.children is not None and name in _CONTAINER_METHODS:
        return _container_method(frame, module, module.children, name, arguments)
    return UNKNOWN if name in torch_api.MODULE_ATTRIBUTES else None


def checkpoint_method(frame: Frame, owner: Value, name: str, arguments: Arguments) -> Value:
    site = frame.site(arguments.node)
    if name == "state_dict":
        frame.run.facts.saves.append((site, owner))
        return Checkpoint(site, owner)
    frame.run.facts.loads.append((site, owner, arguments.value(0, "state_dict")))
    return UNKNOWN


def _move(frame: Frame, module: Module, method: str, arguments: Arguments) -> Value:
    target = devices.destination(frame, method, arguments)
    if target is None:
        return module
    call = arguments.node
    if frame.run.in_replica:
        if module.made_by is frame.run and module.origin:
            weights = Tensor(Place.CPU, origins=(module.origin,))
            form: devices.Form = "cuda" if method == "cuda" else "argument"
            moved = devices.move(frame, call, weights, target[0], form, target[1])
            module.origin = moved.origins[0] if moved.origins else None
    else:
        frame.run.facts.placements.append((frame.site(call), module))
        if module.made_by is frame.run:
            module.placed.append((frame.site(call), target[0]))
            module.added_after_move = None
    return module


def _register(frame: Frame, module: Module, method: str, arguments: Arguments) -> None:
    operands = arguments.all()
    name = getattr(arguments.value(0, "name"), "constant", ...)
    value = operands[1][1] if len(operands) > 1 else UNKNOWN
    is_tensor = method in ("register_buffer", "register_parameter")
    if is_tensor and frame.run.in_replica and type(value) is Tensor:
        value = replace(value, tag="buffer")
    if module.children is not None and not is_tensor and module.made_by is frame.run:
        containers.add(module.children, value)
    if module.attributes is None:
        register(frame, value, direct=False)
    key = name if isinstance(name, str) else ANY_NAME
    set_attribute(frame, arguments.node, module, key, value, registers=is_tensor)


def _container_method(
    frame: Frame, module: Module, children: Items, name: str, arguments: Arguments
) -> Value:
    if name in ("values", "items", "keys"):
        member = containers.child(module)
        pair = Items("tuple", [TEXT, member], exact=True)
        return Items("iterator", [{"values": member, "items": pair, "keys": TEXT}[name]])
    if module.made_by is frame.run and arguments.positional:
        added = arguments.positional[-1][1]
        members = [added]
        if name in ("extend", "update"):
            members = (
                list(added.members)
                if type(added) is Items
                else [containers.element(frame, arguments.node, added)]
            )
        for member in members:
            containers.add(children, member)
            register(frame, member, direct=False)
    return module


def wrapper_method(frame: Frame, wrapper: Wrapper, name: str, arguments: Arguments) -> Value | None:
    if name in ("state_dict", "load_state_dict"):
        return checkpoint_method(frame, wrapper, name, arguments)
    if name not in torch_api.MODULE_ATTRIBUTES:
        return None
    for inner in options(wrapper.inner):
        if type(inner) is Module:
            module_method(frame, inner, name, arguments)
        elif type(inner) is Wrapper:
            wrapper_method(frame, inner, name, arguments)
    return wrapper if name in torch_api.RETURNS_MODULE or name in ("to", "cuda", "cpu") else UNKNOWN
