"""Assigning to names, attributes and items."""

import ast

from dpfix.analysis.domain.values import Items, Value
from dpfix.analysis.interpreter.behaviours import SET_ITEM, set_attribute, unpack
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project import syntax


def assign(frame: Frame, target: ast.expr, value: Value, statement: ast.stmt | None = None) -> None:
    if type(target) is ast.Name:
        frame.names[target.id] = (
            frame.run.as_seen(frame, target, value) if frame.file.seen else value
        )
    elif type(target) is ast.Attribute:
        set_attribute(frame, statement or target, frame.eval(target.value), target.attr, value)
    elif type(target) is ast.Subscript:
        whole = isinstance(statement, ast.Assign) and target in statement.targets
        source = getattr(statement, "value", target) if whole else syntax.untouchable(target)
        container, key = frame.eval(target.value), frame.eval(target.slice)
        SET_ITEM[type(container)](frame, target, container, key, (source, value))
    elif isinstance(target, ast.Tuple | ast.List):
        starred = any(type(element) is ast.Starred for element in target.elts)
        if starred and type(value) is Items:
            value = Items(value.kind, value.members, keys=value.keys)
        members = unpack(frame, target, value, [syntax.last_name(e) for e in target.elts])
        for element, member in zip(target.elts, members, strict=True):
            if type(element) is ast.Starred:
                assign(frame, element.value, Items("list", [member]), statement)
            else:
                assign(frame, element, member, statement)
