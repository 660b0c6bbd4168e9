"""Reaches the model inside a wrapper, also where there is a wrapper on some paths only."""

import ast
from collections.abc import Sequence

from dpfix.analysis.domain.values import Distributed, Site, Value, Wrapper
from dpfix.analysis.project import syntax
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling

Sightings = Sequence[tuple[Site, Value]]
"""What one expression is, each time that a run reaches it."""

_WORTH_A_NAME = 2


def is_always_wrapped(sightings: Sightings) -> bool:
    """A helper may have callers out of sight, which pass a bare model."""
    return all(isinstance(v, Wrapper | Distributed) and not site.caller for site, v in sightings)


def unwrap(model: ast.expr, sightings: Sightings) -> list[Edit] | None:
    site = sightings[0][0]
    source = site.file.source
    if is_always_wrapped(sightings):
        return rewrite.append(source, model, ".module")
    if isinstance(model, ast.Call) and syntax.last_name(model.func) in ("cpu", "eval"):
        return (
            unwrap(model.func.value, sightings) if isinstance(model.func, ast.Attribute) else None
        )
    if not syntax.is_pure(model):
        return None
    return rewrite.replace(source, model, _either(site, source.segment(model)))


def _either(site: Site, model: str) -> str:
    return f"getattr({model}, {spelling.string(site, 'module')}, {model})"


def unwrap_once(site: Site, model: ast.expr, uses: list[ast.expr]) -> list[Edit] | None:
    """Names the bare model ahead of a function's `uses`, and puts that name in place of one."""
    source, name = site.file.source, f"bare_{syntax.last_name(model).lstrip('_')}"
    if len(uses) < _WORTH_A_NAME or isinstance(model, ast.Subscript) or not syntax.is_pure(model):
        return None
    scope = site.function.node if site.function else None
    block = _statements_around([syntax.parents_of(source, use) for use in uses])
    if not block or isinstance(scope, ast.Lambda) or site.file.mentions(name, scope):
        return None
    start = rewrite.line_span(source, block[0])[0]
    if source.text[start : source.span(block[0])[0]].strip() or source.text.startswith(
        "elif", source.span(block[0])[0]
    ):
        return None
    parts = syntax.identifiers(model)
    for node in (node for statement in block for node in ast.walk(statement)):
        if isinstance(getattr(node, "ctx", None), ast.Store) and syntax.last_name(node) in parts:
            return None
    bare = _either(site.at(block[0]), source.segment(model))
    named = rewrite.insert_before(source, block[0], f"{name} = {bare}")
    return named + rewrite.replace(source, model, name)


def _statements_around(chains: list[tuple[ast.AST, ...]]) -> list[ast.stmt]:
    """The shortest run of statements of one block that holds the ends of all the chains."""
    for parent in reversed(chains[0]):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(parent, field, None)
            if isinstance(block, list):
                held = [i for i, s in enumerate(block) for chain in chains if s in chain]
                if len(held) == len(chains):
                    return block[held[0] : held[-1] + 1]
    return []
