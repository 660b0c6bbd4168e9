"""A file as the analysis sees it."""

import ast
from pathlib import Path

from dpfix.source.documents import Document, line_starts
from dpfix.source.parsing import check_nesting, parse


class SourceFile:
    """Python text with LF line ends and no BOM, whatever the stored form is.

    `parsable` is `text` with the constructs that Python 3 rejects masked at equal length.
    Raises `SourceError` if even that cannot be parsed.
    """

    parsable: str
    tree: ast.Module

    def __init__(
        self, path: Path, text: str | Document, earlier: "SourceFile | None" = None
    ) -> None:
        """Parse the text. Statements that are as in `earlier`, an old version, keep their nodes."""
        self.path = path
        self.document = Document(text) if isinstance(text, str) else text
        self.text = self.document.text
        before = (
            (earlier.text, earlier.tree) if earlier and earlier.parsable == earlier.text else None
        )
        self.parsable, self.tree = parse(self.document, before)
        self.line_starts = line_starts(self.text)
        check_nesting(self.tree, self.line_starts)

    def offset(self, line: int, byte_column: int) -> int:
        """Convert an `ast` position to an index into `text`."""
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
