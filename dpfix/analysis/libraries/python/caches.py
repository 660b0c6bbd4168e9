"""Notes what forward stores in a place that all replicas share."""

import ast

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import (
    Items,
    Module,
    Object,
    Place,
    Stale,
    Type,
    Value,
    tensors_in,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project import syntax

SHARED_STORE = "shared store"
"""Under some test, forward assigned a tensor of the replica's here. The result is the value."""
OWN_STORE = "own store"
"""The same for an attribute of the module itself. It lasts only if the bare module is called."""


def note_shared_store(frame: Frame, node: ast.Assign, value: Value) -> None:
    for target in node.targets:
        if type(target) is not ast.Name or target.id in frame.file.global_words:
            if _is_the_replicas(value) and (name := _kind_of_store(frame, target)):
                frame.run.facts.add(Event(name, frame.snapshot(target), result=value))


def _kind_of_store(frame: Frame, target: ast.expr) -> str:
    owner = target.value if isinstance(target, ast.Attribute) else None
    if isinstance(owner, ast.Name) and frame.names.get(owner.id) is frame.run.root:
        return OWN_STORE
    return SHARED_STORE if _is_shared(frame, target) else ""


def _is_the_replicas(value: Value) -> bool:
    tensors = tensors_in(value)
    return bool(tensors) and all(
        tensor.place in (Place.MODEL, Place.INPUT) and not tensor.origins for tensor in tensors
    )


def _is_shared(frame: Frame, target: ast.expr) -> bool:
    """Tell whether all replicas share a target. They copy attributes, but not what those hold."""
    if isinstance(target, ast.Name):
        return _is_global(frame, target.id)
    holder = getattr(target, "value", None)
    if not isinstance(holder, ast.Name | ast.Attribute) or not syntax.is_pure(holder):
        return False
    if isinstance(target, ast.Attribute):
        owner = frame.eval(holder)
        return type(owner) is Type or (type(owner) is Stale and type(owner.value) is Object)
    if isinstance(holder, ast.Name) and holder.id in frame.names:
        return False
    if isinstance(holder, ast.Attribute):
        owner = frame.eval(holder.value)
        if (
            not isinstance(owner, Module | Stale | Type)
            or (owner, holder.attr) in frame.run.written
        ):
            return False
    container = frame.eval(holder)
    return type(container) is Items and container.kind == "dict" and not tensors_in(container)


def _is_global(frame: Frame, name: str) -> bool:
    statements = syntax.statements(frame.function.node) if frame.function else ()
    return any(isinstance(node, ast.Global) and name in node.names for node in statements)
