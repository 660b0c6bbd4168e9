"""The calls that have to follow when a fix changes what a forward takes or gives."""

import ast

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.argument_uses import passed_for
from dpfix.analysis.queries.batches.inputs import Input
from dpfix.analysis.queries.modules.forward_calls import all_forward_calls
from dpfix.analysis.runs.starts import Summary
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, signatures
from dpfix.transforms.edits.attempts import NoFixError, line_of

UNSEEN = "Callers outside the project have to follow."
_EVALUATED_ONCE = (ast.Call, ast.keyword, ast.Attribute, ast.Subscript, ast.Compare, ast.BinOp)


def every_call(program: Program, path: Summary, *, may_fail_silently: bool = False) -> list[Event]:
    """Wrapped or not. A change that would raise nothing in a caller it misses must miss none."""
    found = all_forward_calls(program, path.cls)
    for site in found.doubtful:
        raise NoFixError(f"{line_of(site)} may call this forward or another")
    if may_fail_silently and not (found.calls and found.is_complete):
        raise NoFixError("not every call to forward can be found")
    return found.calls


def every_passing(given: Input) -> list[tuple[Site, ast.expr]]:
    """Each call to forward, with what it passes for the same parameter."""
    calls = (given.call, *every_call(given.program, given.path))
    sites = {call.site.node: call.site for call in calls}.values()
    passings = ((site, passed_at(site, given.path, given.name)) for site in sites)
    return [(site, node) for site, node in passings if node]


def passed_at(call: Site, path: Summary, name: str) -> ast.expr | None:
    """The expression for one of forward's parameters, if it gets anything but None."""
    node = passed_for(call.node, path.entry, name)
    if isinstance(node, ast.Starred):
        raise NoFixError(f"{line_of(call)} passes `{name}` with `*`")
    return node


def require_a_value(given: Input) -> None:
    if given.may_be_none:
        raise NoFixError("it may be None")


def keyword_of(call: Site, node: ast.expr) -> ast.keyword | None:
    assert isinstance(call.node, ast.Call)
    return next((keyword for keyword in call.node.keywords if keyword.value is node), None)


def named(call: Site, node: ast.expr, wish: str) -> tuple[str, list[Edit]]:
    """Code for an argument that can be repeated, after assigning it first if it has effects."""
    source = call.file.source
    if syntax.is_pure(node):
        return source.segment(node), []
    parents = syntax.parents_of(source, node)
    statement = syntax.statement_among(parents)
    is_simple = isinstance(statement, ast.Assign | ast.Expr | ast.Return | ast.Assert)
    between = parents[parents.index(statement) + 1 :]
    if not (is_simple and all(isinstance(parent, _EVALUATED_ONCE) for parent in between)):
        raise NoFixError(f"{line_of(call)} builds it inside a larger statement")
    if not rewrite.stands_alone(source, statement):
        raise NoFixError(f"{line_of(call)} has several statements")
    name = signatures.free_name(call, wish, "inputs", f"model_{wish}", f"{wish}_{node.lineno}")
    return name, rewrite.insert_before(source, statement, f"{name} = {source.segment(node)}")
