"""Reaches the model inside a wrapper, also where there is a wrapper on some paths only."""

import ast
from collections.abc import Sequence

from dpfix.analysis.domain.values import Distributed, Site, Value, Wrapper
from dpfix.analysis.project import syntax
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, line_of

Visits = Sequence[tuple[Site, Value]]
"""The value of one expression, each time that a run reaches it."""

_WORTH_A_NAME = 2


def is_always_wrapped(visits: Visits) -> bool:
    """Return whether the model is never bare. A helper's unseen callers may pass a bare one."""
    return all(isinstance(v, Wrapper | Distributed) and not site.caller for site, v in visits)


def unwrap(model: ast.expr, visits: Visits) -> list[Edit]:
    """Return the edits that turn an expression into the model inside it."""
    site = visits[0][0]
    if is_always_wrapped(visits):
        return rewrite.append(site.file.source, model, ".module")
    method = getattr(model, "func", None)
    if isinstance(method, ast.Attribute) and method.attr in ("cpu", "eval"):
        return unwrap(method.value, visits)
    if not syntax.is_pure(model):
        raise NoFixError(f"the model on {line_of(site)} is not always wrapped, and has no variable")
    return rewrite.replace(site.file.source, model, _bare(site, model))


def _bare(site: Site, model: ast.expr) -> str:
    code = site.file.source.segment(model)
    return f"getattr({code}, {spelling.string(site, 'module')}, {code})"


def unwrap_once(site: Site, model: ast.expr, uses: list[ast.expr]) -> list[Edit]:
    """Name the bare model ahead of all `uses`, and put that name in place of `model`, one of them.

    Return no edits where such a name is of no use, or would not hold the model at each use.
    """
    source, name = site.file.source, f"bare_{syntax.last_name(model).lstrip('_')}"
    is_a_variable = syntax.is_pure(model) and not isinstance(model, ast.Subscript)
    if len(uses) < _WORTH_A_NAME or model not in uses or not is_a_variable:
        return []
    scope = site.function.node if site.function else None
    block = _statements_around([syntax.parents_of(source, use) for use in uses])
    if not block or isinstance(scope, ast.Lambda) or site.file.mentions(name, scope):
        return []
    line_start, start = rewrite.line_span(source, block[0])[0], source.span(block[0])[0]
    if source.text[line_start:start].strip() or source.text.startswith("elif", start):
        return []
    parts = syntax.identifiers(model)
    for node in (node for statement in block for node in ast.walk(statement)):
        if isinstance(getattr(node, "ctx", None), ast.Store) and syntax.last_name(node) in parts:
            return []
    named = rewrite.insert_before(source, block[0], f"{name} = {_bare(site.at(block[0]), model)}")
    return named + rewrite.replace(source, model, name)


def _statements_around(chains: list[tuple[ast.AST, ...]]) -> list[ast.stmt]:
    """Find the shortest run of sibling statements that holds the ends of all the chains."""
    for parent in reversed(chains[0]):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(parent, field, None)
            if isinstance(block, list):
                held = [i for i, s in enumerate(block) for chain in chains if s in chain]
                if len(held) == len(chains):
                    return block[held[0] : held[-1] + 1]
    return []
