"""Keeps the comments that an edit would delete along with the code around them."""

import re
from collections.abc import Iterator, Sequence

from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.source.lexing import comments, logical_line_end

_INDENT = re.compile(r"[ \t]*")


def keeping_comments(source: SourceFile, edits: Sequence[Edit]) -> tuple[Edit, ...]:
    """Add edits that put each comment that `edits` drop on a line above its statement."""
    added = []
    for edit in edits:
        if "#" not in source.text[edit.start : edit.end]:
            continue
        line_start = _logical_line_start(source.parsable, edit.start)
        indent = _INDENT.findall(source.text, line_start, edit.end)[0]
        lines = [f"{indent}{comment}\n" for comment in _dropped(source, line_start, edit, edits)]
        if lines and not any(other.start < line_start < other.end for other in edits):
            added.append(Edit(line_start, line_start, "".join(lines)))
    return (*added, *edits)


def _dropped(
    source: SourceFile, line_start: int, edit: Edit, edits: Sequence[Edit]
) -> Iterator[str]:
    written = "\n".join(other.text for other in edits)
    for comment in comments(source.parsable[line_start : edit.end]):
        if line_start + comment.start() < edit.start:
            continue
        if comment[0] in written:
            written = written.replace(comment[0], "", 1)
        else:
            yield comment[0]


def _logical_line_start(text: str, offset: int) -> int:
    start = 0
    while (end := logical_line_end(text, start)) <= offset:
        start = end
    return start
