"""Matches a call's arguments with a function's parameters."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Value
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function


def positional_names(function: Function) -> list[str]:
    """Return the names of the parameters that a call can fill by position."""
    return [parameter.arg for parameter in function.positional[function.is_method :]]


def given_for(call: ast.AST, function: Function, name: str) -> ast.expr | None:
    """Return what a call gives a parameter. A `*` or `**` that may hold it comes as a `Starred`."""
    if not isinstance(call, ast.Call):
        return None
    if given := syntax.keyword(call, name):
        return given
    names = positional_names(function)
    for position, node in enumerate(call.args if name in names else ()):
        if isinstance(node, ast.Starred) or position == names.index(name):
            return node
    spread = next((keyword.value for keyword in call.keywords if keyword.arg is None), None)
    return spread and syntax.untouchable(spread)


def passed_for(call: ast.AST, function: Function, name: str) -> ast.expr | None:
    """Do the same, but count a literal None as nothing."""
    given = given_for(call, function, name)
    return None if syntax.literal(given) is None else given


def parameter_for(call: ast.Call, function: Function, argument: ast.expr) -> str | None:
    """Return the name of the parameter that gets an argument."""
    names = function.parameter_names
    return next((name for name in names if given_for(call, function, name) is argument), None)


def named_arguments(call: Event, forward: Function) -> Iterator[tuple[str, ast.expr, Value]]:
    """Yield the arguments of a module's call, by the names that forward gives them."""
    names = [parameter.arg for parameter in forward.positional[1:]]
    given = dict(zip(names, call.arguments.positional, strict=False)) | call.arguments.named
    return ((name, node, value) for name, (node, value) in given.items())


def arguments_in(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def is_spread(call: ast.Call) -> bool:
    """Tell whether a `*` or `**` hides how many arguments there are."""
    has_star = any(isinstance(node, ast.Starred) for node in call.args)
    return has_star or any(keyword.arg is None for keyword in call.keywords)


def can_take(function: Function, call: ast.Call) -> bool:
    """Tell whether a call has neither too many arguments nor too few."""
    names = positional_names(function)
    missing = set(names[len(call.args) :]) - {k.arg for k in call.keywords} - {*function.defaults}
    has_room = len(call.args) <= len(names) or bool(function.node.args.vararg)
    return is_spread(call) or (has_room and not missing)
