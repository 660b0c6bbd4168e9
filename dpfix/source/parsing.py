"""Parses a document, or says in one line why it cannot be parsed."""

import ast
import re
import sys
import warnings
from typing import Any

from dpfix.source.documents import Document, line_starts
from dpfix.source.edits import Edit, apply_edits
from dpfix.source.errors import SourceError
from dpfix.source.magics import has_magics, mask_magics
from dpfix.source.masking import mask_other_versions
from dpfix.source.reparsing import reparse

MAX_NESTING = 2_000
"""Levels of the syntax tree. Each term of a sum, and each `elif`, adds one."""
TOO_DEEP = f"code is nested too deeply (the limit is {MAX_NESTING:,} levels)"

# Syntax that is not masked, and the version of Python that reads it.
_NEWER_SYNTAX = [
    (r"""(?i)\b(?:r?f|fr)["']""", (3, 12)),
    (r"\b(?:class|def|type)\s+\w+\[", (3, 12)),
    (r"""(?i)\b(?:r?t|tr)["']""", (3, 14)),
    (r"^\s*lazy\s+(?:from|import)\b", (3, 15)),
]
_MODEL_CODE = re.compile(
    r"\b(?:class|def|import) |\b(?:nn|torch)\.|cuda|device|DataParallel|\.module"
)


def parse(
    document: Document, earlier: tuple[str, ast.Module] | None = None
) -> tuple[str, ast.Module]:
    """Return the masked text and its tree. `earlier` is the same pair from before an edit."""
    with warnings.catch_warnings(action="ignore"):  # such as a user's "\d" in a string
        try:
            if earlier and (tree := reparse(*earlier, document.text)):
                return document.text, tree
            return _parse_document(document)
        except SyntaxError as error:
            raise SourceError(_describe(error, document)) from None
        except (RecursionError, MemoryError):
            raise SourceError(TOO_DEEP) from None
        except ValueError as error:
            raise SourceError(f"cannot be parsed: {error}") from None


def compiles(statements: list[ast.stmt]) -> bool:
    """Tell whether the statements compile. A keyword passed twice, for example, only parses."""
    with warnings.catch_warnings(action="ignore"):
        try:
            module = ast.Module(statements, type_ignores=[])
            compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except (SyntaxError, RecursionError, MemoryError, ValueError):
            return False
    return True


def check_nesting(tree: ast.Module, starts: list[int]) -> None:
    """Enforce `MAX_NESTING`. A level takes about two characters, so short code is not visited."""

    def is_short(node: Any, room: int) -> bool:
        try:
            return bool(starts[node.end_lineno] - starts[node.lineno - 1] < room)
        except AttributeError:  # it has no position of its own
            return False

    level: list[ast.AST] = [tree]
    for depth in range(MAX_NESTING):
        room = 2 * (MAX_NESTING - depth)
        children = (child for node in level for child in ast.iter_child_nodes(node))
        level = [child for child in children if child._fields and not is_short(child, room)]
        if not level:
            return
    raise SourceError(TOO_DEEP)


def _parse_document(document: Document) -> tuple[str, ast.Module]:
    text = document.without_magics()
    try:
        return _parse_any_version(text)
    except SyntaxError:
        if not document.cell_ranges and has_magics(text):  # as Colab exports a notebook
            return _parse_any_version(mask_magics(text))
        skipped = [
            (start, end) for start, end in document.cell_ranges if _is_not_code(text[start:end])
        ]
        if not skipped:
            raise
    blanks = (Edit(start, end, re.sub(".", " ", text[start:end])) for start, end in skipped)
    return _parse_any_version(apply_edits(text, blanks))


def _is_not_code(cell: str) -> bool:
    """Tell whether a cell cannot run and holds no model code: a note, or a command without `!`."""
    if _MODEL_CODE.search(cell):
        return False
    try:
        _parse_any_version(cell)
    except SyntaxError:
        return True
    return False


def _parse_any_version(text: str) -> tuple[str, ast.Module]:
    try:
        return text, ast.parse(text)
    except SyntaxError:
        masked = mask_other_versions(text)
    try:
        return masked, ast.parse(masked)
    except TabError:
        return masked, _parse_with_tab_stops(masked)


def _parse_with_tab_stops(text: str) -> ast.Module:
    """Parse Python 2's mix of tabs and spaces: expand the tabs, then move the columns back."""
    lines = text.split("\n")
    expanded = [re.sub(r"^[ \t]+", lambda indent: indent[0].expandtabs(), line) for line in lines]
    added = [0, *(len(new) - len(old) for old, new in zip(lines, expanded, strict=True))]
    tree = ast.parse("\n".join(expanded))
    for node in ast.walk(tree):
        fields = vars(node)
        if "col_offset" in fields:
            fields["col_offset"] -= added[fields["lineno"]]
            fields["end_col_offset"] -= added[fields["end_lineno"]]
    return tree


def _describe(error: SyntaxError, document: Document) -> str:
    lines = document.text.split("\n")
    index = min(max(error.lineno or 1, 1), len(lines)) - 1
    offset = line_starts(document.text)[index]
    line, _ = document.position(document.stored_offset(offset))
    cell = document.cell(offset)
    within = "" if cell is None else f" (cell {cell}, line {document.cell_line(offset)})"
    reason = f"syntax error at line {line}{within}: {error.msg}"
    needed = [version for pattern, version in _NEWER_SYNTAX if re.search(pattern, lines[index])]
    if needed and max(needed) > sys.version_info[:2]:
        python = "Python {}.{}".format(*max(needed))
        reason += f"; if this is {python} syntax, run dpfix with {python} or later"
    return reason
