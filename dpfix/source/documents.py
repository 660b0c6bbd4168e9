"""Maps between a file as it is stored and the Python text in it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Self

from dpfix.source.edits import Edit, apply_edits, join_touching, narrow
from dpfix.source.errors import SourceError

BOM = "\ufeff"
LINE_END = re.compile(r"\r\n?|\n")


def line_starts(text: str) -> list[int]:
    """List the offset of each line, and one more for the end of the text."""
    return [0, *accumulate([len(line) + 1 for line in text.split("\n")])]


class Document:
    """A Python file. `stored` is all of it, decoded; `text` has LF line ends and no BOM."""

    def __init__(self, stored: str, codec: str = "utf-8") -> None:
        self.stored = stored
        self.codec = codec
        self._bom_length = len(BOM) if stored.startswith(BOM) else 0
        self.text = self._python_text()

    def encode(self) -> bytes:
        try:
            return self.stored.encode(self.codec)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise SourceError(f"the fix needs {character!r}, which {self.codec} lacks") from None

    def stored_offset(self, offset: int) -> int:
        """Convert an index into `text` to an index into `stored`."""
        return self._bom_length + offset + bisect_left(self._crlf_offsets, offset)

    def stored_edits(self, edits: Iterable[Edit]) -> list[Edit]:
        """Convert edits of `text` to the smallest edits of `stored` that have their effect."""
        return [
            Edit(self.stored_offset(part.start), self.stored_offset(part.end), self._spell(part))
            for edit in join_touching(edits)
            for part in narrow(self.text, self._storable(edit))
        ]

    def edited(self, stored_edits: Iterable[Edit]) -> Self:
        return type(self)(apply_edits(self.stored, stored_edits), self.codec)

    def position(self, offset: int) -> tuple[int, int]:
        """Convert an index into `stored` to a line and a column, from 1."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def offset_at(self, line: int, column: int) -> int:
        """Convert a line and a column to an index into `stored`."""
        return self._line_starts[min(line, len(self._line_starts)) - 1] + column - 1

    def cell(self, offset: int) -> int | None:
        """Return the number of the notebook cell that holds an index into `text`."""
        return None

    def cell_line(self, offset: int) -> int | None:
        """Return the line of an index into `text` within its notebook cell, from 1."""
        return None

    @property
    def cell_ranges(self) -> list[tuple[int, int]]:
        """Where each notebook cell lies in `text`."""
        return []

    def without_magics(self) -> str:
        """Return `text`, with whatever only IPython understands masked at equal length."""
        return self.text

    def _python_text(self) -> str:
        text = self.stored[self._bom_length :]
        return LINE_END.sub("\n", text) if "\r" in text else text

    def _storable(self, edit: Edit) -> Edit:
        """Return an edit with the same effect that touches only text that is stored."""
        return edit

    def _spell(self, edit: Edit) -> str:
        """Return the stored form of an edit's text. New lines end as the edited line does."""
        if "\n" not in edit.text or "\r" not in self.stored:
            return edit.text
        start = self.stored_offset(edit.start)
        line_end = LINE_END.search(self.stored, start) or LINE_END.search(self.stored)
        return edit.text.replace("\n", line_end[0] if line_end else "\n")

    @cached_property
    def _crlf_offsets(self) -> list[int]:
        """The indices into `text` of the line ends that are stored as two characters."""
        matches = enumerate(re.finditer("\r\n", self.stored))
        return [match.start() - self._bom_length - count for count, match in matches]

    @cached_property
    def _line_starts(self) -> list[int]:
        if "\r" not in self.stored:
            return [self._bom_length, *line_starts(self.stored)[1:-1]]
        return [self._bom_length, *(match.end() for match in LINE_END.finditer(self.stored))]
