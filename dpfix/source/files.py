"""A file as the analysis sees it."""

import ast
from functools import cached_property
from itertools import accumulate
from pathlib import Path


class SourceFile:
    """Python text with LF line ends and no BOM, whatever the stored form is.

    `parsable` is `text` with the constructs that Python 3 rejects masked at equal length.
    """

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text
        self.parsable = text
        self.tree = ast.parse(text)

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.text.split("\n"))]

    def offset(self, line: int, byte_column: int) -> int:
        """Converts an `ast` position to an index into `text`."""
        start = self.line_starts[line - 1]
        prefix = self.parsable[start : start + byte_column]
        if prefix.isascii():
            return start + byte_column
        return start + len(prefix.encode()[:byte_column].decode())

    def span(self, node: ast.expr | ast.stmt | ast.keyword | ast.arg) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return (
            self.offset(node.lineno, node.col_offset),
            self.offset(node.end_lineno, node.end_col_offset),
        )

    def segment(self, node: ast.expr | ast.stmt | ast.keyword | ast.arg) -> str:
        start, end = self.span(node)
        return self.text[start:end]
