"""Turns a tensor attribute into a buffer, where nothing shows that this would do harm."""

import ast
import re

from dpfix.analysis.domain.evidence import passes_through
from dpfix.analysis.domain.strays import Origin
from dpfix.analysis.domain.values import Assignment
from dpfix.analysis.program import Program
from dpfix.analysis.queries.modules.buffer_hazards import buffer_obstacle
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Options
from dpfix.transforms.edits import spelling


def obstacle(program: Program, options: Options, reads: list[Origin]) -> str | None:
    """Why the attribute behind these reads cannot be a buffer, if there is a reason."""
    if not options.supports(1, 6):
        return "torch before 1.6 would save it in checkpoints"
    return buffer_obstacle(program, reads)


def edits(reads: list[Origin]) -> list[tuple[Assignment, list[Edit]]]:
    """Registers the attribute wherever no earlier assignment has certainly done so."""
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
    source = file.source
    start, end = source.span(node)
    left = node.annotation if isinstance(node, ast.AnnAssign) else node.targets[0]
    equals = re.compile(r"=[ \t]*").search(source.text, source.span(left)[1])
    assert equals
    opening = f"self.register_buffer({spelling.string(assignment.site, name)}, "
    return [Edit(start, equals.end(), opening), Edit(end, end, ", persistent=False)")]
