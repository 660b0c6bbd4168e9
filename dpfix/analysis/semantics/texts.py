"""Strings that are put together. They matter as devices, and as keys of a ModuleDict."""

import ast

from dpfix.analysis.frame import Frame
from dpfix.analysis.values import TEXT, Device, Plain, Tensor, Value, leaves

DOTTED = Plain("text", role="dotted")


def formatted(frame: Frame, node: ast.expr, template: Plain, fields: list[Value]) -> Value:
    """`"cuda:%d" % n` and the like."""
    text = template.constant
    values = [leaf for field in fields for leaf in leaves(field)]
    if not (isinstance(text, str) and text.startswith("cuda:")):
        return DOTTED if any(_has_a_dot(part) for part in (template, *values)) else TEXT
    for value in values:
        if type(value) is Device:
            return value
        if frame.run.in_replica and type(value) is Tensor:
            return TEXT
    return Plain("text", "cuda:", frame.site(node))


def _has_a_dot(value: Value) -> bool:
    if type(value) is not Plain:
        return False
    return value.role == "dotted" or (isinstance(value.constant, str) and "." in value.constant)
