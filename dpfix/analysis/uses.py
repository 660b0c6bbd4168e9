"""Every place where the project touches an attribute or calls a function, run or not."""

import ast

from dpfix.analysis import naming, syntax
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.syntax import Mention

_LIBRARY_ALIASES = {"torch", "nn", "F", "np", "numpy"}


def attribute_uses(program: Program, cls: Class, name: str) -> list[tuple[File, Mention]]:
    """`self.name` in the class's relatives, and `anything.name` that may mean the same."""

    def find() -> list[tuple[File, Mention]]:
        files = dict.fromkeys(ancestor.file for ancestor in program.lineage(cls).classes)
        found = {m.node: (f, m) for file in files for f, m in program.mentions(file, name)}
        return [(file, m) for file, m in found.values() if _may_mean(program, cls, file, m)]

    return program.remember(("uses", cls, name), find)


def _may_mean(program: Program, cls: Class, file: File, mention: Mention) -> bool:
    node = mention.node
    if not isinstance(node, ast.Attribute):
        return False
    if not syntax.is_self(node.value):
        base = syntax.last_name(node.value)
        return not (mention.call or base in _LIBRARY_ALIASES or naming.SETTINGS.match(base))
    function = file.enclosing(mention.parents)
    while function and not function.owner:
        function = function.outer
    if function is None or function.owner is None:
        return True
    return are_related(program, cls, function.owner)


def are_related(program: Program, first: Class, second: Class) -> bool:
    return first in program.lineage(second).classes or second in program.lineage(first).classes


def has_unseen_callers(program: Program, function: Function, seen: set[ast.AST]) -> bool:
    """Whether anything but the calls in `seen` refers to a function."""
    if function.outer or function.name == "<lambda>":
        return False
    return any(
        mention.parent not in seen
        for _, mention in program.mentions(function.file, function.name)
        if isinstance(mention.node, ast.Attribute) or not function.owner
    )
