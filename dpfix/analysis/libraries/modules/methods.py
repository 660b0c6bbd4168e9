"""The methods that every `nn.Module` has, and those of the module containers."""

import ast
from dataclasses import replace
from functools import partial

from dpfix.analysis.domain.events import Arguments, Event, Happening, Operand
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Items,
    Module,
    Place,
    Plain,
    Tensor,
    Value,
    constant_of,
    force,
    wrappers_in,
)
from dpfix.analysis.interpreter.behaviours import (
    ELEMENT,
    IN_PLACE,
    ITEM,
    METHOD,
    SET_ITEM,
    call_attribute,
    element,
)
from dpfix.analysis.interpreter.containers import add_member, extend, item_of, store_item
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.objects import ANY_NAME
from dpfix.analysis.interpreter.plain import DOTTED
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.attributes import set_on_module
from dpfix.analysis.libraries.modules.calls import call_module
from dpfix.analysis.libraries.modules.hooks import note_hook
from dpfix.analysis.libraries.modules.layers import register
from dpfix.analysis.libraries.modules.stale import OWN_LAYER
from dpfix.analysis.libraries.registry import apply_model, method_models
from dpfix.analysis.libraries.tensors.devices import Form, destination, move_tensor
from dpfix.analysis.project import syntax

METHOD_CALL = "method call"
"""The event for a script's call to a model's own method, and not one of `nn.Module`'s."""

INSPECT = "inspect wrapper"
"""The event for a question that a wrapper answers about itself. The result is what was asked."""

_module_model = partial(method_models, Module, "torch.nn.Module")
_LISTINGS = ("children", "named_children", "named_modules", "named_parameters")


@METHOD.of(Module)
def _method(frame: Frame, node: ast.Attribute, module: Module, arguments: Arguments) -> Value:
    name, run = node.attr, frame.run
    note_hook(frame, name, arguments)
    if name in torch_api.MODULE_ATTRIBUTES or name not in (module.attributes or ()):
        overridden = (
            module.cls and run.program.lineage(module.cls).declares(name) and name != OWN_LAYER
        )
        if not overridden or (name in torch_api.MODULE_ATTRIBUTES and not run.in_replica):
            if result := module_method(frame, module, name, arguments):
                return result
        if run.has_choices and not run.in_replica and (overridden or not module.cls):
            frame.note(METHOD_CALL, arguments.node, module)
    return call_attribute(frame, node, module, arguments)


def module_method(frame: Frame, module: Module, name: str, arguments: Arguments) -> Value | None:
    """Call a method of `nn.Module` or of its containers. Return None if `name` is no such one."""
    if name in _LISTINGS and frame.run.has_choices:
        # A wrapper hands these calls on to its model, so only the expression still shows it.
        receiver = getattr(arguments.node.func, "value", None)
        if receiver and syntax.is_pure(receiver):
            note_inspection(frame, arguments.node, frame.eval(receiver))
    return apply_model(frame, f"torch.nn.Module.{name}", arguments, module)


def note_inspection(frame: Frame, node: ast.Call, value: Value, asked: Value = UNKNOWN) -> None:
    if wrappers_in(value):
        frame.note(INSPECT, node, value, asked)


@_module_model("forward __call__")
def _call(frame: Frame, call: Event, module: Module) -> Value:
    return call_module(frame, module, call.arguments)


@_module_model("to cuda cpu", "device")
def _move(frame: Frame, call: Event, module: Module) -> Value:
    target = destination(frame, call)
    if target is None:
        return module
    if not frame.run.in_replica:
        frame.note(Happening.MOVE_MODULE, call.node, module, target[0])
        if module.made_by is frame.run:
            module.placed.append((call.site, target[0]))
            module.added_after_move = None
    elif module.made_by is frame.run and module.origin:
        weights = Tensor(Place.CPU, origins=(module.origin,))
        form: Form = "cuda" if call.function == "cuda" else "argument"
        moved = move_tensor(frame, call.node, weights, target[0], form, target[1])
        module.origin = moved.origins[0] if moved.origins else None
    return module


@_module_model(torch_api.RETURNS_MODULE)
def _change(frame: Frame, call: Event, module: Module) -> Value:
    if call.function == "eval" or constant_of(call.arguments.first) is False:
        frame.note(Happening.FREEZE, call.node, module)
    elif call.function == "apply" and module is not frame.run.root:
        frame.note(Happening.PRESET, call.node, module)
    return module


@_module_model("parameters buffers named_parameters")
def _weights(frame: Frame, call: Event, module: Module) -> Value:
    place = Place.MODEL if frame.run.in_replica else Place.UNKNOWN
    weight: Value = Tensor(place, tag="parameter", made=module.site)
    if call.function == "named_parameters":
        weight = Items("tuple", [DOTTED, weight], exact=True)
    return Items("iterator", [weight], parameters_of=None if call.function == "buffers" else module)


@_module_model("children named_children")
def _children(frame: Frame, call: Event, module: Module) -> Value:
    child = _any_child(module)
    is_named = call.function == "named_children"
    return Items("iterator", [Items("tuple", [TEXT, child], exact=True) if is_named else child])


@_module_model("register_buffer register_parameter add_module register_module", "name")
def _register(frame: Frame, call: Event, module: Module) -> Value:
    operands, name = call.arguments.all(), call.constant("name")
    value = operands[1][1] if len(operands) > 1 else UNKNOWN
    is_tensor = call.function in ("register_buffer", "register_parameter")
    if is_tensor and frame.run.in_replica and type(value) is Tensor:
        value = replace(value, tag="buffer")
    if module.children is not None and not is_tensor and module.made_by is frame.run:
        add_member(module.children, value)
    if module.attributes is None:
        register(frame, call.node, value, direct=False)
    key = name if isinstance(name, str) else ANY_NAME
    set_on_module(frame, call.node, module, key, value, registers=is_tensor)
    return NONE


@_module_model(torch_api.LIST_METHODS | torch_api.DICT_METHODS)
def _container_method(frame: Frame, call: Event, module: Module) -> Value | None:
    name, given = call.function, call.arguments.positional
    if module.children is None:
        return None
    if name in ("values", "items", "keys"):
        child = _any_child(module)
        pair = Items("tuple", [TEXT, child], exact=True)
        return Items("iterator", [{"values": child, "items": pair, "keys": TEXT}[name]])
    if module.made_by is frame.run and given:
        added = given[-1][1]
        members = [added]
        if name in ("extend", "update"):
            members = (
                list(added.members) if type(added) is Items else [element(frame, call.node, added)]
            )
        for member in members:
            add_member(module.children, member)
            register(frame, call.node, member, direct=False)
    return module


@_module_model("*")
def _other(frame: Frame, call: Event, module: Module) -> Value | None:
    return UNKNOWN if call.function in torch_api.MODULE_ATTRIBUTES else None


def _any_child(module: Module) -> Value:
    """Return any one of a container module's members."""
    if module.layer.startswith("Parameter"):
        return Tensor(Place.MODEL, tag="parameter")
    members = module.children.members if module.children else []
    known = [member for member in members if type(force(member)) is not Plain]
    return join_all(known) if known else Module(module.site, within=module)


@ELEMENT.of(Module)
def _element(frame: Frame, node: ast.expr, module: Module) -> Value:
    return TEXT if module.layer.endswith("Dict") else _any_child(module)


@ITEM.of(Module)
def _item(frame: Frame, node: ast.Subscript, module: Module, key: Value) -> Value:
    children = module.children
    if children and children.exact and not children.keys and type(constant_of(key)) is int:
        return item_of(node, children, key)
    return module if isinstance(node.slice, ast.Slice) else _any_child(module)


@SET_ITEM.of(Module)
def _store(frame: Frame, node: ast.Subscript, module: Module, key: Value, stored: Operand) -> None:
    if module.children and module.made_by is frame.run:
        module.has_state = True
        frame.note(Happening.REGISTER_WITHIN, node, stored[1])
        store_item(frame, node, module.children, key, stored)


@IN_PLACE.of(Module)
def _extend(frame: Frame, node: ast.AugAssign, module: Module, value: Value) -> bool:
    if module.children is not None and module.made_by is frame.run:
        extend(frame, node.value, module.children, value)
        register(frame, node, element(frame, node.value, value), direct=False)
    return True
