"""Every place where the project touches an attribute or calls a function, run or not."""

import ast
import re
from collections.abc import Iterable
from typing import Literal

from dpfix.analysis import naming, syntax
from dpfix.analysis.program import Program
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.syntax import Mention
from dpfix.analysis.values import Attribute, Module, Site, Tensor, options

_LIBRARY_ALIASES = {"torch", "nn", "F", "np", "numpy"}
_REFLECTS = {access: re.compile(rf"{access}attr\(|__dict__") for access in ("get", "set")}
_REFLECTS_ANY = {
    access: re.compile(
        rf"{access}attr\((?!self|torch|nn|F\b|args|opt|cfg|config)[\w.]+, *\w+ *[,)]"
    )
    for access in ("get", "set")
}


def attribute_uses(program: Program, cls: Class, name: str) -> list[tuple[File, Mention]]:
    """`self.name` in the class's relatives, and `anything.name` that may mean the same."""

    def find() -> list[tuple[File, Mention]]:
        files = dict.fromkeys(ancestor.file for ancestor in program.lineage(cls).classes)
        found = {m.node: (f, m) for file in files for f, m in program.mentions_nearby(file, name)}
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


def is_reflected(program: Program, cls: Class, name: str, access: Literal["get", "set"]) -> bool:
    """Whether `getattr` or `setattr` may reach an attribute whose name stands in a string."""
    if not program.shows_nearby(cls.file, _REFLECTS[access]):
        return False
    quoted = rf"""['"]{re.escape(name)}['"]"""
    if program.shows_nearby(cls.file, _REFLECTS_ANY[access]):
        return program.shows(cls.file, re.compile(quoted))
    return program.shows(
        cls.file, re.compile(rf"(?:{access}attr\([\w.]+, *|__dict__.{{1,5}}){quoted}")
    )


def has_unseen_callers(program: Program, function: Function, seen: set[ast.AST]) -> bool:
    """Whether anything but the calls in `seen` refers to a function."""
    if function.outer or function.name == "<lambda>":
        return False
    return any(
        mention.parent not in seen
        for _, mention in program.mentions(function.file, function.name)
        if isinstance(mention.node, ast.Attribute) or not function.owner
    )


def is_shared_helper(program: Program, function: Function, sites: Iterable[Site]) -> bool:
    """Whether a function that forward calls, to reach `sites`, has other callers too."""
    callers: set[ast.AST] = {site.caller.node for site in sites if site.caller}
    return (
        bool(callers)
        and function.name != "forward"
        and has_unseen_callers(program, function, callers)
    )


def may_be_reassigned(program: Program, attribute: Attribute) -> bool:
    """Whether code that no run has followed may give a tensor attribute a value of another kind."""
    cls = attribute.owner
    if cls is None:
        return False
    computed = program.attributes(cls).get("*") if program.lineage(cls).is_module else None
    if computed and any(type(v) not in (Module, Tensor) for v in options(computed.value)):
        return True
    summary = program.forward(cls)
    seen = {assignment.site.node for assignment in attribute.assignments if not assignment.late}
    seen.update(write.site.node for write in (summary.facts.writes if summary else ()))
    return any(
        mention.is_store
        and isinstance(mention.parent, ast.Assign)
        and mention.parent not in seen
        and not re.search(
            rf"torch\.|\.(?:to|cuda|{attribute.name})\b", ast.unparse(mention.parent.value)
        )
        for _, mention in attribute_uses(program, cls, attribute.name)
    )
