"""Assigning to names, attributes and items."""

import ast

from dpfix.analysis.frame import Frame
from dpfix.analysis.semantics import containers
from dpfix.analysis.semantics.assignments import set_attribute
from dpfix.analysis.syntax import last_name
from dpfix.analysis.values import Items, Value


def assign(frame: Frame, target: ast.expr, value: Value, statement: ast.stmt | None = None) -> None:
    if type(target) is ast.Name:
        frame.names[target.id] = value
    elif type(target) is ast.Attribute:
        set_attribute(frame, statement or target, frame.eval(target.value), target.attr, value)
    elif type(target) is ast.Subscript:
        whole = isinstance(statement, ast.Assign) and target in statement.targets
        containers.store_item(
            frame, target, getattr(statement, "value", None) if whole else None, value
        )
    elif isinstance(target, ast.Tuple | ast.List):
        starred = any(type(element) is ast.Starred for element in target.elts)
        if starred and type(value) is Items:
            value = Items(value.kind, value.members, keys=value.keys)
        members = containers.unpack(frame, target, value, [last_name(e) for e in target.elts])
        for element, member in zip(target.elts, members, strict=True):
            if type(element) is ast.Starred:
                assign(frame, element.value, Items("list", [member]), statement)
            else:
                assign(frame, element, member, statement)
