"""The methods that `getattr(self, "run_" + task)` can be."""

import ast
import re
from fnmatch import fnmatchcase

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Module
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function

_FIELD = re.compile(r"%\w|\{\w*\}")


def methods_named(frame: Frame, call: Event) -> list[str]:
    """Return the methods that fit a computed name, on the forward path."""
    owner, name, function = call["object"], call.operand("name"), frame.function
    if not (frame.run.in_replica and type(owner) is Module and owner.cls and name and function):
        return []
    cls, program = owner.cls, frame.run.program
    patterns = _patterns(name[0], function)
    return [
        method.name
        for ancestor in program.lineage(cls).classes
        for method in ancestor.methods.values()
        if program.lineage(cls).method(method.name) is method
        and not (method.is_property or method is function or method.name.startswith("__"))
        and method.name not in torch_api.MODULE_ATTRIBUTES
        and any(_fits(frame, cls, method, pattern) for pattern in patterns)
    ]


def _fits(frame: Frame, cls: Class, method: Function, pattern: str) -> bool:
    """Match a method's name. `_*` fits nearly anything, so some string has to spell the rest."""
    if not fnmatchcase(method.name, pattern):
        return False
    if pattern.strip("_*"):
        return True
    rest = method.name.removeprefix(pattern.partition("*")[0])
    files = dict.fromkeys([cls.file, method.file, frame.file])
    strings = (string for file in files for _, string in frame.run.program.strings(file, rest))
    return any(syntax.literal(string.node) == rest for string in strings)


def _patterns(node: ast.expr, function: Function, depth: int = 3) -> list[str]:
    """Return the strings that an expression can give, with `*` for what is unknown."""
    if isinstance(node, ast.Constant):
        return [_FIELD.sub("*", str(node.value))]
    if isinstance(node, ast.JoinedStr):
        return ["".join(str(p.value) if isinstance(p, ast.Constant) else "*" for p in node.values)]
    if isinstance(node, ast.IfExp):
        return _patterns(node.body, function, depth) + _patterns(node.orelse, function, depth)
    if isinstance(node, ast.BinOp):
        left = _patterns(node.left, function, 0)
        right = _patterns(node.right, function, 0) if isinstance(node.op, ast.Add) else [""]
        return [start + end for start in left for end in right]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _patterns(node.func.value, function, depth) if node.func.attr == "format" else ["*"]
    if isinstance(node, ast.Name) and depth:
        stores = (use.parent for use in function.mentions(node.id) if use.is_store)
        values = [store.value for store in stores if isinstance(store, ast.Assign)]
        return [text for value in values for text in _patterns(value, function, depth - 1)] or ["*"]
    return ["*"]
