"""Edits to a class: new methods and properties, and statements taken out of its constructor."""

import ast

from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.uses import attribute_uses, is_reflected, subclasses
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.transforms.edits import rewrite


def free_name(program: Program, cls: Class, *wanted: str) -> str | None:
    """Return the first of these names that the class's instances do not have yet."""
    lineage = program.lineage(cls)
    for name in wanted:
        is_taken = name in program.attributes(cls) or name in torch_api.MODULE_ATTRIBUTES
        uses = (use for _, use in attribute_uses(program, cls, name))
        if not (is_taken or lineage.declares(name) or any(u.is_own or u.is_store for u in uses)):
            if not mutations.is_probed(program, cls, name):
                return name
    return None


def can_define(program: Program, cls: Class, name: str) -> bool:
    """Whether a member of the class can take the place of an attribute of its instances."""
    if name == "forward":
        return name not in cls.methods
    return not (
        name in (*cls.methods, *cls.constants, *torch_api.MODULE_ATTRIBUTES)
        or is_reflected(program, cls, name, "set")
        or mutations.is_probed(program, cls, name)
    )


def overriding(program: Program, cls: Class, name: str) -> Class | None:
    """Find a subclass, or a mixin of one, that has a member of this name."""
    inherited = program.lineage(cls).classes
    others = (c for sub in subclasses(program, cls) for c in program.lineage(sub).classes)
    return next((c for c in others if c not in inherited and name in c.methods | c.constants), None)


def indent_step(method: Function) -> str:
    assert isinstance(method.node, ast.FunctionDef)
    source = method.file.source
    outer, inner = (rewrite.indentation(source, n) for n in (method.node, method.node.body[0]))
    return inner.removeprefix(outer)


def add_after(method: Function, head: list[str], body: list[str]) -> list[Edit]:
    """Add a method below another. An item of `body` may have further lines, already indented."""
    assert isinstance(method.node, ast.FunctionDef)
    source, step = method.file.source, indent_step(method)
    outer = rewrite.indentation(source, method.node)
    lines = ["", *(outer + line for line in head), *(outer + step + line for line in body)]
    return rewrite.insert_after(source, method.node, lines)


def add_property(method: Function, name: str, body: list[str]) -> list[Edit]:
    return add_after(method, ["@property", f"def {name}(self):"], body)


def add_at_end(method: Function, line: str) -> list[Edit]:
    assert isinstance(method.node, ast.FunctionDef)
    indent = rewrite.indentation(method.file.source, method.node.body[0])
    return rewrite.insert_after(method.file.source, method.node, [indent + line])


def block_of(source: SourceFile, statement: ast.stmt) -> list[ast.stmt]:
    """Return the block that a statement is in."""
    parent = syntax.parents_of(source, statement)[-1]
    blocks = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
    return next(block for block in blocks if statement in block)


def replace_statements(function: Function, changes: dict[ast.stmt, list[str]]) -> list[Edit]:
    """Replace statements that stand alone with lines, or with nothing."""
    source, edits = function.file.source, []
    for statement, lines in changes.items():
        block = block_of(source, statement)
        remaining = [other for other in block if changes.get(other, True)]
        start, end = rewrite.line_span(source, statement)
        if not remaining and statement is block[0]:
            above = source.line_starts[statement.lineno - 2]
            code, mark, comment = source.text[above : start - 1].partition("#")
            if code.strip() == "else:" and type(syntax.parents_of(source, statement)[-1]) is ast.If:
                start, lines = above, [mark + comment] if mark else []
            else:
                lines = ["pass"]
        if lines:
            indent = rewrite.indentation(source, statement)
            edits.append(Edit(start, end, "\n".join(indent + line for line in lines)))
        else:
            # Of the blank lines around a statement that was set apart, one is enough.
            is_last = not any(other.lineno > statement.lineno for other in remaining)
            is_apart = is_last or source.text[end : end + 2] == "\n\n"
            blank = is_apart and source.text[start - 2 : start] == "\n\n"
            edits.append(Edit(start - 1 - blank, end, ""))
    return edits


def ends_plainly(method: Function) -> bool:
    """Whether a method has `self`, and always runs to its last line."""
    returns = (s for s in syntax.statements(method.node) if isinstance(s, ast.Return))
    source = method.file.source
    return [parameter.arg for parameter in method.positional[:1]] == ["self"] and all(
        method.file.enclosing(syntax.parents_of(source, statement)) is not method
        for statement in returns
    )
