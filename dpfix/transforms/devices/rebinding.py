"""Moves a value once, on a line of its own, ahead of the statement that needs it."""

import ast
from keyword import iskeyword
from typing import Literal

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling

Guard = Literal["", "none", "other"]
"""What else a value may be than a tensor."""

MAY_SKIP_A_PART = (
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    *(ast.Lambda, ast.IfExp, ast.BoolOp),
)


def statement_of(site: Site) -> ast.stmt | None:
    """The statement that always evaluates a site, if a line can be put before it."""
    source = site.file.source
    parents = syntax.parents_of(source, site.node)
    statement = syntax.statement_among(parents)
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign | ast.Return)
    may_skip = any(isinstance(p, MAY_SKIP_A_PART) for p in parents[parents.index(statement) :])
    return (
        statement
        if is_simple and not may_skip and rewrite.stands_alone(source, statement)
        else None
    )


def reaches(first: Site, statement: ast.stmt, later: Site) -> bool:
    """Whether every way to `later` passes the start of `statement`, in which `first` stands."""
    source = first.file.source
    if later.function is not first.function or later.node.lineno < statement.lineno:
        return False
    parent = syntax.parents_of(source, statement)[-1]
    block = next(b for _, b in ast.iter_fields(parent) if isinstance(b, list) and statement in b)
    return later.node.lineno <= (block[-1].end_lineno or 0)


def rebind(site: Site, statement: ast.stmt, name: str, device: str, guard: Guard) -> list[Edit]:
    """`name = value.to(device)`, where the value is the code at `site`."""
    source = site.file.source
    value = source.segment(site.node)
    imports: list[Edit] = []
    lines = [f"{name} = {value}.to({device})"]
    if guard:
        test = f"{name} is not None"
        if guard == "other":
            is_tensor, imports = spelling.spell(site, "torch.is_tensor")
            test = f"{is_tensor}({name})"
        step = rewrite.indentation_step(source, statement)
        lines = [f"{name} = {value}"] if name != value else []
        lines += [f"if {test}:", f"{step}{name} = {name}.to({device})"]
    return imports + rewrite.insert_before(source, statement, *lines)


def free_name(function: Function, wanted: str) -> str | None:
    """A name for a local that hides nothing which the function uses."""
    names = {node.id for node in ast.walk(function.node) if isinstance(node, ast.Name)}
    name = wanted.strip("_")
    is_free = name.isidentifier() and not iskeyword(name)
    return name if is_free and name not in names | function.local_names else None
