"""The lines that fixes add to a distributed job, which must also suit a run with no ranks."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.transforms.edits import rewrite, spelling


def with_all_ranks(job: DdpJob, statement: Site, call: str) -> tuple[list[str], list[Edit]]:
    """Return the lines for a call such as `barrier()` at a statement, and any import they need."""
    assert isinstance(statement.node, ast.stmt)
    dist, imports = spelling.spell(statement, "torch.distributed")
    if job.has_started(statement):
        return [f"{dist}.{call}"], imports
    step = rewrite.indentation_step(statement.file.source, statement.node)
    return [f"if {dist}.is_initialized():", f"{step}{dist}.{call}"], imports


def lines_after(source: SourceFile, statement: ast.stmt, lines: list[str]) -> list[Edit]:
    indent = rewrite.indentation(source, statement)
    return rewrite.insert_after(source, statement, [indent + line for line in lines])


def statement_at(site: Site) -> ast.stmt:
    return syntax.statement_among((*syntax.parents_of(site.file.source, site.node), site.node))


def is_an_elif(source: SourceFile, statement: ast.stmt) -> bool:
    return source.text.startswith("elif", source.span(statement)[0])
