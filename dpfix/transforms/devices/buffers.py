"""Turns a tensor attribute into a buffer, where nothing shows that this would do harm."""

import ast

from dpfix.analysis.domain.evidence import passes_through
from dpfix.analysis.domain.values import Assignment, Origin
from dpfix.analysis.program import Program
from dpfix.analysis.queries.modules.buffer_hazards import buffer_obstacle
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Options
from dpfix.transforms.edits import rewrite, spelling


def obstacle(program: Program, options: Options, reads: list[Origin]) -> str | None:
    """Return why the attribute behind these reads cannot be a buffer, or None if it can."""
    if not options.supports(1, 6):
        return "torch before 1.6 would save it in checkpoints"
    return buffer_obstacle(program, reads)


def edits(reads: list[Origin]) -> list[tuple[Assignment, list[Edit]]]:
    """Register the attribute wherever no earlier assignment has certainly done so."""
    found: dict[ast.AST, tuple[Assignment, list[Edit]]] = {}
    for attribute in dict.fromkeys(read.attribute for read in reads):
        assert attribute
        for position, assignment in enumerate(attribute.assignments):
            branch = assignment.site.branch
            earlier = (other.site.branch for other in attribute.assignments[:position])
            if not any(passes_through(branch, other) for other in earlier):
                found[assignment.site.node] = (assignment, _register(attribute.name, assignment))
    return list(found.values())


def _register(name: str, assignment: Assignment) -> list[Edit]:
    file, node = assignment.site.file, assignment.site.node
    assert isinstance(node, ast.Assign | ast.AnnAssign)
    opening = f"self.register_buffer({spelling.string(assignment.site, name)}, "
    return rewrite.assignment_to_call(file.source, node, opening, ", persistent=False)")
