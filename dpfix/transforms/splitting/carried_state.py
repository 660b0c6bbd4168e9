"""Finds a recurrent state that a caller only hands from one call to the next.

It can keep its new layout all the way round, so that only its first value needs a transpose.
"""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Routine, Site
from dpfix.analysis.graph.calls import named_arguments
from dpfix.analysis.graph.variables import scope_of
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File, Function
from dpfix.analysis.queries.batches.layouts import Layout
from dpfix.transforms.edits.signatures import is_none_test

_ANY_LAYOUT = {
    *("detach", "detach_", "clone", "data", "to", "cuda", "numel"),
    *("tuple", "list", "Variable", "isinstance", "type"),
}
"""The methods and functions that do the same wherever the batch is."""


@dataclass(frozen=True, slots=True)
class CarriedState:
    file: File
    layout: Layout
    initial: list[ast.expr]
    """Its first values, other than None."""
    unchanged: set[ast.expr]
    """The arguments that pass it, and the targets that receive it."""


def find(
    program: Program,
    calls: list[Event],
    forward: Function,
    arguments: dict[str, Layout],
    results: dict[int | None, Layout],
) -> list[CarriedState]:
    """Find the variables that receive a state from these calls, and only pass it back."""
    receiving: dict[tuple[File, Function | None, str], dict[ast.expr, Layout]] = {}
    passing: dict[ast.expr, Layout] = {}
    for call in calls:
        site = call.site
        for position, node in enumerate(_unpacked_to(site)):
            if isinstance(node, ast.Name) and (layout := results.get(position)) and layout.is_state:
                receiving.setdefault((site.file, site.function, node.id), {})[node] = layout
        named = named_arguments(call, forward)
        passing.update((node, arguments[name]) for name, node, _ in named if name in arguments)
    found = (_follow(program, *variable, nodes, passing) for variable, nodes in receiving.items())
    return [state for state in found if state]


def _unpacked_to(call: Site) -> list[ast.expr]:
    """Return `a` and `b` for `a, b = call()`."""
    parent = syntax.parents_of(call.file.source, call.node)[-1]
    targets = parent.targets if isinstance(parent, ast.Assign) else []
    return syntax.unpacked_parts(targets[0]) if len(targets) == 1 else []


def _follow(
    program: Program,
    file: File,
    function: Function | None,
    name: str,
    targets: dict[ast.expr, Layout],
    passing: dict[ast.expr, Layout],
) -> CarriedState | None:
    """Go through a local variable's uses. Return None if any depends on its layout."""
    is_local = name not in file.global_words and scope_of(function, name) is function
    if not is_local or (function and name in function.parameter_set):
        return None
    state = CarriedState(file, next(iter(targets.values())), [], set(targets))
    for use in file.mentions(name, function.node if function else None):
        if use.receiver or scope_of(file.enclosing(use.parents), name) is not function:
            continue
        rebinding = _value_given_to(use.statement, name)
        argument = next((n for n in (use.node, *use.parents) if n in passing), None)
        if use.is_store:
            if rebinding is None and use.node not in targets:
                return None
            is_new = rebinding and name not in syntax.identifiers(rebinding)
            if rebinding and is_new and syntax.literal(rebinding) is ...:
                state.initial.append(rebinding)
        elif isinstance(argument, ast.expr):
            if passing[argument] != state.layout or not _keeps_the_layout(program, file, argument):
                return None
            state.unchanged.add(argument)
        elif not (is_none_test(use) or syntax.last_name(use.parent) == "numel"):
            if rebinding is None or not _keeps_the_layout(program, file, rebinding):
                return None
    return state


def _value_given_to(statement: ast.stmt, name: str) -> ast.expr | None:
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return statement.value if getattr(statement.targets[0], "id", "") == name else None
    return None


def _keeps_the_layout(
    program: Program, file: File, node: ast.AST, helper: Function | None = None
) -> bool:
    """Return whether code does no more than `state.detach()` does, itself or in one helper."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.BinOp):
            return False
        if isinstance(inner, ast.Subscript) and not _is_a_member(file, inner):
            return False
        if isinstance(inner, ast.Call) and syntax.last_name(inner.func) not in _ANY_LAYOUT:
            is_named = isinstance(inner.func, ast.Name | ast.Attribute)
            callee = program.top_level(file).eval(inner.func) if is_named else None
            if type(callee) is not Routine or helper not in (None, callee.function):
                return False
            found = callee.function
            if not (helper or _keeps_the_layout(program, found.file, found.node, found)):
                return False
    return True


def _is_a_member(file: File, item: ast.Subscript) -> bool:
    """Tell `state[0]` in `(state[0].detach(), state[1].detach())` from a layer of a tensor."""
    is_in_a_tuple = any(isinstance(p, ast.Tuple) for p in syntax.parents_of(file.source, item))
    return is_in_a_tuple and type(syntax.literal(item.slice)) is int
