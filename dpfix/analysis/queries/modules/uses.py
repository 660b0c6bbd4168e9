"""Every place where the project touches an attribute or calls a function, run or not."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Attribute, Module, Site, Tensor, options
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.index import Reference
from dpfix.analysis.project.packages import CONVENTIONAL_NAMES
from dpfix.analysis.project.scopes import Class, File, Function

_CHANGE_A_CONTAINER = {
    "append",
    "extend",
    "insert",
    "update",
    "pop",
    "remove",
    "reverse",
    "sort",
    "clear",
}
_NO_GRADIENTS = {"no_grad", "inference_mode"}


def attribute_uses(program: Program, cls: Class, name: str) -> list[Reference]:
    """`self.name` in the class's relatives, and `anything.name` that may mean the same."""

    def find() -> list[Reference]:
        ancestors = program.lineage(cls).classes
        found: dict[ast.AST, Reference] = {}
        for file in dict.fromkeys(ancestor.file for ancestor in ancestors):
            uses = program.remember(("uses", file, name), partial(_sort_uses, program, file, name))
            inherited = (
                use for ancestor in ancestors[1:] for use in uses.in_class.get(ancestor, ())
            )
            places = sorted([*uses.of_anything, *uses.in_heirs.get(cls, ()), *inherited])
            found.update((uses.all[place][1].node, uses.all[place]) for place in places)
        return list(found.values())

    return program.remember(("uses", cls, name), find)


@dataclass
class _Uses:
    """Positions in `all`, so that each of a file's classes need not go through them all."""

    all: list[Reference]
    of_anything: list[int] = field(default_factory=list)
    in_class: dict[Class, list[int]] = field(default_factory=dict)
    in_heirs: dict[Class, list[int]] = field(default_factory=dict)
    """In a class, or in any that extends it."""


def _sort_uses(program: Program, home: File, name: str) -> _Uses:
    uses = _Uses(list(program.references(home, name, nearby=True)))
    for place, (file, mention) in enumerate(uses.all):
        if not isinstance(mention.node, ast.Attribute):
            continue
        function = file.enclosing(mention.parents)
        if not syntax.is_self(mention.node.value):
            if _may_be_a_module(program, function, mention):
                uses.of_anything.append(place)
            continue
        while function and not function.owner:
            function = function.outer
        if function is None or function.owner is None:
            uses.of_anything.append(place)
            continue
        uses.in_class.setdefault(function.owner, []).append(place)
        for ancestor in program.lineage(function.owner).classes:
            uses.in_heirs.setdefault(ancestor, []).append(place)
    return uses


def _may_be_a_module(program: Program, function: Function | None, use: syntax.Mention) -> bool:
    """Whether the owner of an attribute, where that is not `self`, may be a module."""
    base = syntax.last_name(use.receiver)
    return not (
        use.call
        or base in CONVENTIONAL_NAMES
        or base == "numpy"
        or hints.looks_like_settings(base)
        or _is_an_autograd_context(program, function, base)
    )


def _is_an_autograd_context(program: Program, function: Function | None, name: str) -> bool:
    if not (function and function.owner and [p.arg for p in function.positional[:1]] == [name]):
        return False
    return "torch.autograd.Function" in program.lineage(function.owner).external


def is_surely_of(cls: Class, file: File, use: syntax.Mention) -> bool:
    """Whether one of `attribute_uses` is on `self`, or on a variable given an instance."""
    name = syntax.last_name(use.receiver)
    stores = (m.parent for m in file.mentions(name) if m.is_store) if name else ()
    return use.is_own or any(syntax.calls_in(statement, cls.name) for statement in stores)


def subclasses(program: Program, cls: Class) -> list[Class]:
    """Find a class's subclasses in the project, at any depth."""
    found = [cls]
    for base in found:
        for file, use in program.references(base.file, base.name):
            if isinstance(use.parent, ast.ClassDef):
                subclass = file.class_at(use.parent, file.enclosing(use.parents[:-1]))
                if subclass not in found and base in program.lineage(subclass).classes:
                    found.append(subclass)
    return found[1:]


def is_reflected(program: Program, cls: Class, name: str, access: Literal["get", "set"]) -> bool:
    """Whether `getattr` or `setattr` may reach an attribute whose name stands in a string."""
    strings = [s for _, s in program.strings_equal_to(cls.file, name)]
    for string in strings:
        reader = getattr(string.parent, "func", None) or getattr(string.parent, "value", None)
        if reader and not syntax.identifiers(reader).isdisjoint(
            (f"{access}attr", "__dict__", "vars")
        ):
            return True
    return bool(strings) and any(
        _takes_any_name(file, call)
        for file, call in program.calls(cls.file, f"{access}attr", nearby=True)
    )


def _takes_any_name(file: File, call: ast.Call) -> bool:
    """Whether a call is `getattr(thing, name)`, where the thing may be a module."""
    if len(call.args) < 2 or not isinstance(call.args[1], ast.Name):
        return False
    owner = call.args[0]
    is_other = (
        syntax.is_self(owner)
        or file.dotted(owner)
        or hints.looks_like_settings(syntax.last_name(owner))
    )
    return not is_other


def has_unseen_callers(program: Program, function: Function, seen: set[ast.AST]) -> bool:
    """Whether anything but the calls in `seen` refers to a function."""
    if function.outer or function.name == "<lambda>":
        return False
    return any(
        mention.parent not in seen
        for _, mention in program.references(function.file, function.name)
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
        and not _is_surely_a_tensor(file, mention.parent.value, attribute.name)
        for file, mention in attribute_uses(program, cls, attribute.name)
    )


def _is_surely_a_tensor(file: File, value: ast.expr, name: str) -> bool:
    """Whether a value comes from torch, a move, or the attribute's earlier value."""
    return any(
        node.attr in ("to", "cuda", name) or file.dotted(node.value) == "torch"
        for node in ast.walk(value)
        if isinstance(node, ast.Attribute)
    )


def is_without_gradients(use: syntax.Mention) -> bool:
    """Whether it stands in a `no_grad` block or function."""
    blocks = (
        part for p in use.parents for part in getattr(p, "items", getattr(p, "decorator_list", ()))
    )
    return any(not _NO_GRADIENTS.isdisjoint(syntax.identifiers(block)) for block in blocks)


def stores_outside_itself(function: Function) -> bool:
    """Whether a function assigns to, or appends to, anything but its own variables."""
    return bool(function.calls("append")) or any(
        isinstance(statement, ast.Global | ast.Nonlocal)
        or any(
            isinstance(target, ast.Subscript) or syntax.is_self(getattr(target, "value", target))
            for target in syntax.stores(statement)
            if not isinstance(statement, ast.AugAssign)
        )
        for statement in syntax.statements(function.node)
    )


def walks_own_children(cls: Class) -> bool:
    return any(
        use.is_own
        and not (syntax.last_name(use.node) == "_modules" and isinstance(use.parent, ast.Subscript))
        for use in cls.mentions("children", "named_children", "_modules")
    )


def is_changed_after(function: Function, variable: ast.Name) -> bool:
    """Whether a local list or dict is changed further down, or by a nested function."""
    return any(
        isinstance(use.node, ast.Name)
        and (
            use.function is not function.node
            or (use.node.lineno, use.node.col_offset) > (variable.lineno, variable.col_offset)
        )
        and (
            syntax.last_name(use.parent) in _CHANGE_A_CONTAINER
            or (isinstance(use.parent, ast.AugAssign) and use.is_store)
            or (isinstance(use.parent, ast.Subscript) and use.outward().is_store)
        )
        for use in function.mentions(variable.id)
    )
