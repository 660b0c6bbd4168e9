"""Things of the original module's, which a replica reaches through a plain attribute."""

import ast

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.facts import StaleUse
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Module,
    Object,
    Partial,
    Stale,
    Tensor,
    Value,
    force,
    options,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    CALL,
    ELEMENT,
    ITEM,
    METHOD,
    call_attribute,
    call_method,
    call_value,
    element,
    get_attribute,
    get_item,
)
from dpfix.analysis.interpreter.calls import call_special, item_by_method
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.objects import ANY_NAME, class_attribute, is_property
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.stored import read_stored
from dpfix.analysis.libraries.registry import models

OWN_LAYER = "_own_layer"
"""The method that a DPF202 fix adds. It maps a layer of the original to the replica's copy."""


def note_stale_use(frame: Frame, node: ast.expr, stale: Stale) -> None:
    value = stale.value
    if type(value) is Module and not (value.certain or stale.attribute.owner):
        return
    if type(value) is not Module or frame.run.program.has_state(value):
        frame.run.facts.stale_uses.append(
            StaleUse(frame.snapshot(node), stale.attribute, stale.value)
        )


@ATTRIBUTE.of(Stale)
def _attribute(frame: Frame, node: ast.expr, owner: Stale, name: str) -> Value:
    if type(owner.value) is Object:
        return _object_attribute(frame, node, owner, owner.value, name)
    value = get_attribute(frame, node, owner.value, name)
    if type(value) is Tensor or (name == ANY_NAME and type(value) is not Module):
        note_stale_use(frame, node.value if isinstance(node, ast.Attribute) else node, owner)
    return _still_stale(value, owner)


def _object_attribute(frame: Frame, node: ast.expr, owner: Stale, held: Object, name: str) -> Value:
    attribute = held.attributes.get(name)
    if attribute is None or is_property(frame, held.cls, name):
        found = class_attribute(frame, node, held.cls, owner, name)
        return found or get_attribute(frame, node, UNKNOWN, name)
    value = read_stored(frame, node, attribute, replicated=False)
    return Stale(value.value, owner.attribute) if type(value) is Stale else value


@ELEMENT.of(Stale)
def _element(frame: Frame, node: ast.expr, owner: Stale) -> Value:
    return _still_stale(element(frame, node, owner.value), owner)


@ITEM.of(Stale)
def _item(frame: Frame, node: ast.Subscript, owner: Stale, key: Value) -> Value:
    if type(owner.value) is Object:
        return item_by_method(frame, node, owner, owner.value.cls, key)
    inner = owner.value if type(owner.value) is Module else UNKNOWN
    return _still_stale(get_item(frame, node, inner, key), owner)


def _still_stale(part: Value, whole: Stale) -> Value:
    return Stale(part, whole.attribute) if type(part) is Module else part


@CALL.of(Stale)
def _call_stale(frame: Frame, callee: Stale, arguments: Arguments) -> Value:
    run, inner = frame.run, callee.value
    if type(inner) is Module:
        given = arguments.first
        if type(given) is Tensor and any(origin.kind == "sent" for origin in given.origins):
            # A layer that is fed with `x.cpu()` is kept on the CPU on purpose.
            return given.derived()
        note_stale_use(frame, arguments.node.func, callee)
        return call_value(frame, inner, arguments)
    if type(inner) is Object:
        return call_special(frame, callee, inner.cls, "__call__", arguments)
    before = run.facts.weight_uses
    result = call_value(frame, inner, arguments)
    bound = inner.arguments.all() if type(inner) is Partial else []
    if run.facts.weight_uses > before or any(
        t.tag == "parameter" for _, v in bound for t in tensors_in(v)
    ):
        note_stale_use(frame, arguments.node.func, callee)
    return result


@METHOD.of(Stale)
def _call_stale_method(
    frame: Frame, node: ast.Attribute, stale: Stale, arguments: Arguments
) -> Value:
    if type(stale.value) is not Module:
        return call_attribute(frame, node, stale, arguments)
    before = frame.run.facts.weight_uses
    result = call_method(frame, node, stale.value, arguments)
    if result is stale.value:
        return stale
    is_own_code = getattr(stale.value, "cls", None) and node.attr not in torch_api.MODULE_ATTRIBUTES
    if frame.run.facts.weight_uses > before or is_own_code:
        note_stale_use(frame, node.value, stale)
    return result


@models(f"torch.nn.Module.{OWN_LAYER}", signature="layer")
def _own_layer(frame: Frame, call: Event) -> Value | None:
    if not frame.run.in_replica:
        return None
    layers = [force(option) for option in options(force(call["layer"]))]
    site = call.site.at(call.node.func)
    for layer in layers:
        if type(layer) is Stale:
            frame.run.facts.stale_uses.append(StaleUse(site, layer.attribute, layer.value, True))
    return join_all(layer.value if type(layer) is Stale else layer for layer in layers)


@models("torch.jit.trace", signature="func")
def _trace(frame: Frame, call: Event) -> Value | None:
    """Note a stale layer that is traced, as tracing runs it and the trace shares its weights."""
    node, traced = call.operand("func") or (call.node, UNKNOWN)
    for layer in options(force(traced)) if frame.run.in_replica else ():
        if type(layer) is Stale:
            note_stale_use(frame, node, layer)
    return None
