"""Values that cannot be read, or that callers supply. Here a name may have the last word."""

import ast
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    NUMBER,
    SIZE,
    UNKNOWN,
    External,
    Items,
    Lazy,
    Module,
    Namespace,
    Object,
    Partial,
    Place,
    Plain,
    Routine,
    Stale,
    Tensor,
    Type,
    Value,
    constant_of,
    force,
    options,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    CALL,
    ELEMENT,
    ITEM,
    METHOD,
    SET_ATTRIBUTE,
    UNPACK,
    call_attribute,
    call_method,
    call_value,
    element,
    get_attribute,
    get_item,
    unpack,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.hooks import note_hook
from dpfix.analysis.libraries.modules.layers import foreign_module
from dpfix.analysis.libraries.modules.stored import presume_tensor
from dpfix.analysis.libraries.python.settings import setting
from dpfix.analysis.libraries.tensors.attributes import only_tensors_have
from dpfix.analysis.libraries.tensors.devices import CUDA_TEST, stored_device
from dpfix.analysis.libraries.tensors.mixing import note_escapes, opaque
from dpfix.analysis.project import syntax
from dpfix.analysis.project.syntax import Located

_TEXT_METHODS = ("get", "lower", "upper", "startswith", "endswith", "format", "keys")
_NEED_THE_VALUE = {"eval", "state_dict", "load_state_dict"}
_VIEWS = ("items", "values", "children", "parameters", "copy")


@ATTRIBUTE.of(Value)
def _attribute(frame: Frame, node: ast.expr, owner: Value, name: str) -> Value:
    return setting_by_name(frame, node, name) or (CUDA_TEST if name == "is_cuda" else UNKNOWN)


@ATTRIBUTE.of(Lazy)
def _supplied_attribute(frame: Frame, node: ast.expr, owner: Lazy, name: str) -> Value:
    if name in torch_api.PROPERTIES:
        return SIZE if name == "shape" else UNKNOWN

    def look_up() -> Value:
        return or_guessed(get_attribute(frame, node, force(owner), name), name)

    if _is_setting(node, name) and not isinstance(force(owner), Object | Stale | Namespace | Type):
        return setting_by_name(frame, node, name) or UNKNOWN
    return look_up() if _is_setting(node, name) else Lazy(name, look_up)


def or_guessed(value: Value, name: str) -> Value:
    """Replace what is unknown about a value with what its name suggests."""
    value = force(value)
    if hints.looks_like_batch_size(name) and all(
        option is UNKNOWN or type(option) is Plain for option in options(value)
    ):
        return Plain("number", role="batch size", source=value)
    if hints.looks_like_count(name):
        return join_all(NUMBER if option is UNKNOWN else option for option in options(value))
    return value


def _is_setting(node: ast.expr, name: str) -> bool:
    return (
        isinstance(node, ast.Attribute)
        and (hints.looks_like_device(name) or hints.looks_like_batch_size(name))
        and hints.looks_like_settings(syntax.last_name(node.value))
    )


def setting_by_name(frame: Frame, node: ast.expr, name: str) -> Value | None:
    """Guess `args.device` or `config.batch_size`, where the object itself cannot be read."""
    if not _is_setting(node, name):
        return None
    if hints.looks_like_batch_size(name):
        return Plain("number", site=frame.site(node), role="batch size")
    return device_setting(frame, node, name)


def device_setting(frame: Frame, node: ast.expr, name: str) -> Value:
    value = setting(frame.run.program, frame.file, name)
    return stored_device(value, frame.site(node), certain=True)


@SET_ATTRIBUTE.of(Value)
def _set_attribute(frame: Frame, node: Located, owner: Value, name: str, value: Value) -> None:
    source = getattr(node, "value", None) if isinstance(node, ast.stmt) else None
    if owner is UNKNOWN and name == "forward" and type(value) is Partial:
        frame.note(Happening.REPLACE_FORWARD, node, owner, value)
    elif frame.run.in_replica and isinstance(source, ast.expr):
        opaque(frame, [(source, value)])


@METHOD.of(Value)
def _method(frame: Frame, node: ast.Attribute, owner: Value, arguments: Arguments) -> Value:
    name = node.attr
    note_hook(frame, name, arguments)
    if owner is UNKNOWN and name in ("numpy", "tolist"):
        return Plain("array" if name == "numpy" else "data")
    if owner is UNKNOWN and name in ("to", "cuda") and frame.run.in_replica:
        return call_method(frame, node, Tensor(Place.UNKNOWN, otherwise="other"), arguments)
    return call_attribute(frame, node, owner, arguments)


@METHOD.of(Lazy)
def _supplied_method(frame: Frame, node: ast.Attribute, lazy: Lazy, arguments: Arguments) -> Value:
    name, in_replica = node.attr, frame.run.in_replica
    if name in _TEXT_METHODS:
        return UNKNOWN
    if not in_replica and name not in _NEED_THE_VALUE and name not in torch_api.METHODS:
        note_hook(frame, name, arguments)

        def call() -> Value:
            owner = force(lazy)
            is_followed = name in _VIEWS or type(owner) is Object
            return call_method(frame, node, owner, arguments) if is_followed else UNKNOWN

        return Lazy(lazy.name, call)
    if (value := force(lazy)) is not UNKNOWN:
        return call_method(frame, node, value, arguments)
    if only_tensors_have(name) and name not in torch_api.RETURNS_MODULE:
        tensor = presume_tensor(frame, node.value, lazy) or Tensor(Place.UNKNOWN)
        return call_method(frame, node, tensor, arguments)
    if name in ("to", "cuda") and not in_replica:
        frame.note(Happening.MOVE_MODULE, arguments.node, Module(None, certain=False))
    if name in ("to", "cuda", "float", "eval") and not in_replica:
        return lazy
    return call_method(frame, node, UNKNOWN, arguments)


@CALL.of(Value)
def _call(frame: Frame, callee: Value, arguments: Arguments) -> Value:
    result = frame.run.call_unknown(frame, arguments)
    if frame.run.root is None and _is_built_by_a_factory(frame, arguments.node):
        return foreign_module(frame, arguments, certain=False)
    return result


def _is_built_by_a_factory(frame: Frame, call: ast.Call) -> bool:
    """Recognise `return classes[name](**options)` in a function such as `get_model`."""
    function = frame.function
    if function is None or not hints.looks_like_model(function.name):
        return False
    is_given = any(p.arg == getattr(call.func, "id", "") for p in function.parameters)
    if is_given or isinstance(call.func, ast.Attribute):
        return False
    statements = list(syntax.statements(function.node))
    holders = (s for s in statements if isinstance(s, ast.Assign) and s.value is call)
    names = {store.id for s in holders for store in s.targets if isinstance(store, ast.Name)}
    returned = (s.value for s in statements if isinstance(s, ast.Return))
    return any(value is call or getattr(value, "id", "") in names for value in returned)


@CALL.of(Lazy)
def _call_supplied(frame: Frame, callee: Lazy, arguments: Arguments) -> Value:
    if frame.run.in_replica:
        return call_value(frame, force(callee), arguments)
    note_escapes(frame, arguments)

    def construct() -> Value:
        """Call `block(...)`, where a caller supplies `block`."""
        known = [v for v in options(force(callee)) if isinstance(v, Type | External | Routine)]
        built = [call_value(frame, option, arguments) for option in known]
        return join_all(built) if built else foreign_module(frame, arguments, certain=False)

    return Lazy(callee.name, construct)


@ELEMENT.of(Lazy)
def _element(frame: Frame, node: ast.expr, value: Lazy) -> Value:
    return Lazy(value.name, lambda: element(frame, node, force(value)), value.attribute)


@UNPACK.of(Lazy)
def _unpack(frame: Frame, node: ast.expr, value: Lazy, names: list[str]) -> list[Value]:
    whole = Lazy(value.name, lambda: Items("tuple", unpack(frame, node, force(value), names), True))
    return [
        Lazy(name, partial(_member, whole, position), value.attribute)
        for position, name in enumerate(names)
    ]


def _member(whole: Lazy, position: int) -> Value:
    items = force(whole)
    return items.members[position] if type(items) is Items else UNKNOWN


@ITEM.of(Value, Lazy)
def _item(frame: Frame, node: ast.Subscript, value: Value, key: Value) -> Value:
    name = constant_of(key)
    if isinstance(name, str) and hints.looks_like_device(name):
        if hints.looks_like_settings(syntax.last_name(node.value)):
            if type(force(value)) is Items:
                return get_item(frame, node, force(value), key)
            return device_setting(frame, node, name)
    if type(value) is not Lazy:
        return UNKNOWN
    if frame.run.in_replica and type(force(value)) is Tensor:
        return get_item(frame, node, force(value), key)
    return Lazy(value.name, lambda: get_item(frame, node, force(value), key), value.attribute)
