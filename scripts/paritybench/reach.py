"""Which of a suite file's cases can run a line that a patch changes."""

import ast
from collections import defaultdict


def cases_reaching_the_patch(original: bytes, patched: bytes) -> list[int]:
    """Follows every name, so it errs on the side of running a case."""
    before = {ast.dump(statement) for statement in ast.parse(original).body}
    uses: dict[str, set[str]] = defaultdict(set)
    affected: set[str] = set()
    cases: list[ast.expr] = []
    for statement in ast.parse(patched).body:
        defined = _defined(statement)
        if defined == {"TESTCASES"} and isinstance(statement, ast.Assign):
            cases = getattr(statement.value, "elts", [])
        elif ast.dump(statement) not in before:
            affected |= defined
        for name in defined:
            uses[name] |= _names(statement)
    while more := {name for name in uses.keys() - affected if uses[name] & affected}:
        affected |= more
    return [index for index, case in enumerate(cases) if _names(case) & affected]


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
