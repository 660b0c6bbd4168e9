"""What forward computes that never gets to the loss."""

import ast

from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.aliases import reads_of
from dpfix.analysis.graph.calls import named_arguments
from dpfix.analysis.graph.control import guards_at, local_parents
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function


def is_a_dead_end(read: Site, forward: Function | None, calls: list[Event], hops: int = 4) -> bool:
    """Whether what comes of a read ends in a variable that is never used, here or in the loop."""
    chain = local_parents(read)
    statement = syntax.statement_among(tuple(chain))
    if read.function is None or read.function.name != "forward" or not hops:
        return False
    if read.function is forward and _is_turned_off(read, read.function, calls):
        return True
    if isinstance(statement, ast.Return) and isinstance(statement.value, ast.Tuple):
        parts = statement.value.elts
        if read.function is not forward or any(isinstance(p, ast.Starred) for p in parts):
            return False
        position = next(i for i, part in enumerate(parts) if part in chain)
        return all(_drops_result(call.site, position, len(parts)) for call in calls)
    if isinstance(statement, ast.Return) and isinstance(statement.value, ast.Dict):
        pairs = zip(statement.value.keys, statement.value.values, strict=True)
        key = next((syntax.literal(key, ...) for key, part in pairs if part in chain), ...)
        return (
            read.function is forward
            and key is not ...
            and all(_drops_key(c.site, key) for c in calls)
        )
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    if len(targets) != 1 or not isinstance(targets[0], ast.Name):
        return False
    return all(
        is_a_dead_end(use, forward, calls, hops - 1) for use in _uses_of(read, targets[0].id)
    )


def _is_turned_off(read: Site, forward: Function, calls: list[Event]) -> bool:
    """Whether a parameter that keeps its default, such as `labels=None`, skips a read."""
    for test, outcome in simple_tests(tuple((t.node, way) for t, way in guards_at(read))):
        match test:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                is_off = _default(forward, name, calls) is None and outcome == isinstance(
                    op, ast.IsNot
                )
            case ast.Name(name):
                is_off = outcome and not _default(forward, name, calls)
            case _:
                is_off = False
        if is_off:
            return True
    return False


def _default(forward: Function, name: str, calls: list[Event]) -> object:
    """The constant that a parameter has in every training call, for want of an argument."""
    if name not in forward.defaults or any(
        use.is_store and not use.receiver for use in forward.mentions(name)
    ):
        return ...
    for call in calls:
        if call.arguments.open_ended or any(
            n == name for n, _, _ in named_arguments(call, forward)
        ):
            return ...
    return syntax.literal(forward.defaults[name])


def _drops_key(call: Site, key: object) -> bool:
    """Whether the dict that a call returns is only ever asked for other keys."""
    parent = local_parents(call)[-2]
    variable = (
        parent.targets[0] if isinstance(parent, ast.Assign) and len(parent.targets) == 1 else None
    )
    uses = _uses_of(call, variable.id) if isinstance(variable, ast.Name) else [call]
    asked = (syntax.literal(getattr(local_parents(use)[-2], "slice", None), ...) for use in uses)
    return all(other not in (key, ...) for other in asked)


def _uses_of(site: Site, name: str) -> list[Site]:
    scope = site.function.node if site.function else None
    return [site.at(use.node) for use in reads_of(site.file, scope, name)]


def _drops_result(call: Site, position: int, count: int) -> bool:
    """Whether a caller drops a result, as `out, _ = model(x)` drops the second."""
    parent = local_parents(call)[-2]
    if isinstance(parent, ast.Subscript):
        index = syntax.literal(parent.slice)
        return type(index) is int and index != position
    names = getattr(parent.targets[0], "elts", []) if isinstance(parent, ast.Assign) else []
    if len(names) != count or not all(isinstance(name, ast.Name) for name in names):
        return False
    return not any(_uses_of(call, names[position].id))
