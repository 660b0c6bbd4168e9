"""Numbers, strings and other data that hold nothing of interest."""

import ast
from collections.abc import Callable

from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.values import (
    DATA,
    NUMBER,
    SIZE,
    TEXT,
    UNKNOWN,
    Items,
    Plain,
    Value,
    constant_of,
    leaves,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    ELEMENT,
    ITEM,
    METHOD,
    NEGATE,
    UNPACK,
    call_attribute,
    element,
    get_attribute,
)
from dpfix.analysis.interpreter.frame import Frame

TRUE, FALSE = Plain("number", True), Plain("number", False)
DOTTED = Plain("text", role="dotted")

FORMATTERS: dict[str, Callable[[Frame, ast.expr, list[Value]], Value]] = {}
"""What a string is if it is put together from fields and starts with this text."""
_SURVIVE_ARITHMETIC = ("batch size", "longest", "dotted")


@ATTRIBUTE.of(Plain)
def _attribute(frame: Frame, node: ast.expr, owner: Plain, name: str) -> Value:
    if owner.kind == "none":
        return get_attribute(frame, node, UNKNOWN, name)
    if name in ("min", "max", "eps", "tiny"):
        return NUMBER
    return SIZE if name == "shape" else owner if name == "T" else UNKNOWN


@METHOD.of(Plain)
def _method(frame: Frame, node: ast.Attribute, owner: Plain, arguments: Arguments) -> Value:
    if owner.kind == "none":
        return call_attribute(frame, node, owner, arguments)
    if node.attr == "format":
        return formatted(frame, arguments.node, owner, [value for _, value in arguments.all()])
    if node.attr in ("item", "tolist"):
        return Plain("data", site=owner.site or frame.site(arguments.node))
    return Plain(owner.kind, site=owner.site)


@ELEMENT.of(Plain)
def _element(frame: Frame, node: ast.expr, value: Plain) -> Value:
    return {"size": NUMBER, "text": TEXT}.get(value.kind, DATA)


@ITEM.of(Plain)
def _item(frame: Frame, node: ast.Subscript, value: Plain, key: Value) -> Value:
    if isinstance(node.slice, ast.Slice) or value.kind == "array":
        return Plain(value.kind) if value.source else value
    return size_along(value, constant_of(key)) if value.source else element(frame, node, value)


@UNPACK.of(Plain)
def _unpack(frame: Frame, node: ast.expr, value: Plain, names: list[str]) -> list[Value]:
    if value.source:
        return [size_along(value, dim) for dim in range(len(names))]
    return [element(frame, node, value)] * len(names)


def size_along(shape: Plain, dim: object) -> Value:
    """Return `x.shape[dim]`, marked as `rows` if that is the batch's dim."""
    if shape.kind != "size":
        return TEXT if shape.kind == "text" else DATA
    axis = getattr(shape.source, "axis", None)
    return Plain("number", role="rows", source=shape.source) if axis and axis.dim == dim else NUMBER


@NEGATE.of(Plain)
def _negate(value: Plain) -> Value:
    return Plain(value.kind)


def plain_arithmetic(left: Plain, right: Plain) -> Value:
    if "array" in (left.kind, right.kind) or "size" in (left.kind, right.kind):
        return Plain(left.kind if left.kind != "number" else right.kind)
    keeps_left = left.role in ("batch size", "longest") or right.role not in _SURVIVE_ARITHMETIC
    marked = left if keeps_left else right
    role = marked.role if marked.role in _SURVIVE_ARITHMETIC else ""
    return Plain("number", ..., marked.site, role) if role or marked.site else NUMBER


def formatted(frame: Frame, node: ast.expr, template: Plain, fields: list[Value]) -> Value:
    """Return the string that `"layer%d" % n` or the like gives."""
    values = [leaf for field in fields for leaf in leaves(field)]
    if frame.run.facts.has(Happening.WRAPPED_CALL):
        frame.note(Happening.FORMAT, node, Items("tuple", fields), template)
    for start, formatter in FORMATTERS.items():
        if isinstance(template.constant, str) and template.constant.startswith(start):
            return formatter(frame, node, values)
    return DOTTED if any(_has_a_dot(part) for part in (template, *values)) else TEXT


def _has_a_dot(value: Value) -> bool:
    if type(value) is not Plain:
        return False
    return value.role == "dotted" or (isinstance(value.constant, str) and "." in value.constant)
