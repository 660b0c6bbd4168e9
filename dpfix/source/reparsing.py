"""Parses an edited text again, skipping the top-level statements that have not changed or moved."""

import ast
from itertools import pairwise


def reparse(old_text: str, old_tree: ast.Module, text: str) -> ast.Module | None:
    """Parse `text`, sharing nodes with `old_tree`. Return None if only a full parse will do."""
    old_lines, lines = ["", *old_text.split("\n")], ["", *text.split("\n")]
    if any(before.end_lineno == after.lineno for before, after in pairwise(old_tree.body)):
        return None  # `a; b`

    kept = []
    sparse = lines.copy()
    for statement in old_tree.body:
        first, last = _lines_of(statement)
        # The line before counts too: it could have gained a backslash.
        if old_lines[first - 1 : last + 1] == lines[first - 1 : last + 1]:
            kept.append(statement)
            sparse[first : last + 1] = [""] * (last + 1 - first)
    try:
        changed = ast.parse("\n".join(sparse[1:])).body
    except SyntaxError:
        return None

    body = sorted(kept + changed, key=_lines_of)
    if any(_lines_of(before)[1] >= _lines_of(after)[0] for before, after in pairwise(body)):
        return None  # a changed statement reaches over a kept one
    return ast.Module(body, type_ignores=[])


def _lines_of(statement: ast.stmt) -> tuple[int, int]:
    first = getattr(statement, "decorator_list", None) or [statement]
    return first[0].lineno, statement.end_lineno or statement.lineno
