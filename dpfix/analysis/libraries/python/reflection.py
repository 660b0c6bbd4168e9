"""Python's functions that ask what a value is, or reach an attribute by its name."""

from collections.abc import Callable

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    NONE,
    NUMBER,
    UNKNOWN,
    Distributed,
    External,
    Items,
    Lazy,
    Module,
    Object,
    Plain,
    Stale,
    Tensor,
    Type,
    TypeTest,
    Value,
    Wrapper,
    constant_of,
    force,
    leaves,
    options,
    wrappers_in,
)
from dpfix.analysis.interpreter.behaviours import get_attribute, set_attribute
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.objects import ANY_NAME
from dpfix.analysis.interpreter.plain import FALSE, TRUE
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.distributed.parallel import is_a_plain_wrapper, is_set_on_a_wrapper
from dpfix.analysis.libraries.modules.methods import note_inspection
from dpfix.analysis.libraries.python.dispatch import methods_named
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.project import syntax

_WRAPPER_CLASSES = {
    Wrapper: "torch.nn.DataParallel",
    Distributed: "torch.nn.DistributedDataParallel",
}
_NOT_TENSORS = {"numpy.ndarray", *within("builtins", "int float str dict")}
_NOT_MODULES = ("builtins.", "collections.", "typing.", "numpy.", "torch.Tensor")


@models("builtins.isinstance", signature="object classinfo")
def _is_instance(frame: Frame, call: Event) -> Value:
    classes = call.operand("classinfo")
    if classes is None:
        return NUMBER
    asked = {_class_name(leaf) for leaf in leaves(classes[1])}
    if "" in asked and any(map(hints.looks_like_wrapper_class, syntax.identifiers(classes[0]))):
        asked.update(_WRAPPER_CLASSES.values())
    value = call["object"]
    if type(value) is Tensor:
        return _test_tensor(value, asked)
    if asked == {"torch.Tensor"} and _is_converted(value):
        return FALSE
    wrappers = {*_WRAPPER_CLASSES.values(), *_wrapper_subclasses(frame, classes[1])}
    if not asked.isdisjoint(wrappers):
        value = force(value)
    else:
        note_inspection(frame, call.node, value, classes[1])
    return _type_test(frame, value, lambda option: _is_one_of(option, asked, wrappers))


def _wrapper_subclasses(frame: Frame, classes: Value) -> list[str]:
    own = (leaf.cls for leaf in leaves(classes) if type(leaf) is Type)
    return [cls.name for cls in own if is_a_plain_wrapper(frame.run.program.lineage(cls))]


@models("torch.is_tensor", signature="obj")
def _is_tensor(frame: Frame, call: Event) -> Value:
    value = call["obj"]
    if _is_converted(value):
        return FALSE
    return TypeTest((), (), proves=value.subject) if type(value) is Tensor else NUMBER


def _is_converted(value: Value) -> bool:
    """Recognise the result of `tolist()` or the like. Other plain values may be settings."""
    return type(value) is Plain and value.kind == "data" and value.site is not None


def _class_name(value: Value) -> str:
    """Return a class's name, or "" if it cannot be told."""
    if type(value) is Type:
        return value.cls.name
    is_known = type(value) is External and value.name.startswith(("torch.", *_NOT_MODULES))
    return value.name if is_known and isinstance(value, External) else ""


def _test_tensor(tensor: Tensor, asked: set[str]) -> Value:
    """Answer `isinstance` for a tensor, so that a helper follows only the side that it needs."""
    if not (tensor.subject or tensor.otherwise or tensor.tag):
        if "torch.Tensor" in asked or asked <= _NOT_TENSORS:
            return TRUE if "torch.Tensor" in asked else FALSE
    return TypeTest((), (), proves=tensor.subject) if asked == {"torch.Tensor"} else NUMBER


def _is_one_of(value: Value, asked: set[str], wrappers: set[str]) -> bool | None:
    if own := _WRAPPER_CLASSES.get(type(value)):
        subclasses = [cls.name for cls in value.subclasses] if type(value) is Wrapper else []
        if not asked.isdisjoint((*subclasses, own, "torch.nn.Module", "builtins.object")):
            return True
        return None if "" in asked else False
    is_bare = isinstance(value, Items | Plain) or (type(value) is Module and value.certain)
    return False if is_bare and asked <= wrappers else None


@models("builtins.hasattr", signature="object name")
def _has_attribute(frame: Frame, call: Event) -> Value:
    name = call.constant("name")
    value = force(call["object"]) if name == "module" else call["object"]
    note_inspection(frame, call.node, value, call["name"])
    if not (isinstance(name, str) and any(type(v) in _WRAPPER_CLASSES for v in options(value))):
        return NUMBER

    def has(option: Value) -> bool | None:
        if type(option) is Wrapper and option.passes_reads_on:
            return True if name in torch_api.WRAPPER_ATTRIBUTES else None
        if type(option) in _WRAPPER_CLASSES:
            return name in torch_api.WRAPPER_ATTRIBUTES or is_set_on_a_wrapper(frame, name)
        return False if name == "module" and type(option) is Module else None

    return _type_test(frame, value, has)


def _type_test(frame: Frame, value: Value, passes: Callable[[Value], bool | None]) -> Value:
    answers = {option: passes(option) for option in options(value)}
    if all(answer is None for answer in answers.values()):
        return NUMBER
    frame.run.has_choices |= any(type(option) in _WRAPPER_CLASSES for option in answers)
    passing, failing = (
        tuple(v for v, got in answers.items() if got is side) for side in (True, False)
    )
    # A model that is bare in this run may be wrapped by callers out of sight.
    is_complete = None not in answers.values() and all(type(v) is not Module for v in answers)
    return TypeTest(passing, failing, is_complete)


@models("builtins.type", signature="object")
def _type(frame: Frame, call: Event) -> Value | None:
    instance = call["object"]
    note_inspection(frame, call.node, instance)
    return Type(instance.cls) if isinstance(instance, Module | Object) and instance.cls else None


@models("builtins.setattr", signature="object name value")
def _set_by_name(frame: Frame, call: Event) -> Value:
    set_attribute(frame, call.node, call["object"], _attribute_name(call), call["value"])
    return NONE


@models("builtins.getattr", signature="object name default")
def _get_by_name(frame: Frame, call: Event) -> Value:
    owner, name = call["object"], _attribute_name(call)
    if name == "module" and call.operand("default"):
        is_unwrapping = call["default"] is owner
        if is_unwrapping and not wrappers_in(force(owner)):
            return join_all(v.inner if type(v) is Distributed else v for v in options(force(owner)))
        owner = force(owner)
    if wrappers_in(owner):
        if call.operand("default") and name != "module":
            note_inspection(frame, call.node, owner, call["name"])
            return UNKNOWN
        first = constant_of(options(call["name"])[0])
        name = first if isinstance(first, str) else name
    if name == ANY_NAME and not isinstance(owner, Module | Stale):
        is_nn = type(owner) is External and owner.name == "torch.nn"
        return External("torch.nn.Module") if is_nn else UNKNOWN
    if name == ANY_NAME and (methods := methods_named(frame, call)):
        return join_all(get_attribute(frame, call.node, owner, method) for method in methods)
    value = get_attribute(frame, call.node, owner, name)
    if name == ANY_NAME and any(isinstance(leaf, Items | Lazy) for leaf in leaves(value)):
        return UNKNOWN
    return value


def _attribute_name(call: Event) -> str:
    name = call.constant("name")
    return name if isinstance(name, str) else ANY_NAME
