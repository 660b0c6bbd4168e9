"""Strings that are put together, which matter when they name a device."""

import ast

from dpfix.analysis.frame import Frame
from dpfix.analysis.values import TEXT, Device, Plain, Tensor, Value, leaves


def formatted(frame: Frame, node: ast.expr, template: Plain, fields: list[Value]) -> Value:
    """`"cuda:%d" % n` and the like."""
    text = template.constant
    if not (isinstance(text, str) and text.startswith("cuda:")):
        return TEXT
    for field in fields:
        for leaf in leaves(field):
            if type(leaf) is Device:
                return leaf
            if frame.run.in_replica and type(leaf) is Tensor:
                return TEXT
    return Plain("text", "cuda:", frame.site(node))
