"""Unified diffs, built from the edits that made the change."""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from unidiff import constants
from unidiff.patch import Hunk, Line, PatchedFile

from dpfix.source.documents import Document
from dpfix.source.edits import Edit, align_lines, apply_edits, join_touching, split_lines

_CONTEXT = 3


@dataclass
class _Change:
    """A replacement of the old lines `start` to `end`, counted from 0."""

    start: int
    end: int
    lines: list[str]


def unified_diff(path: str, document: Document, stored_edits: Sequence[Edit]) -> bytes:
    """Build a patch for `git apply` and `patch -p1`, in the file's own encoding.

    It has no `diff --git` line: with one, git would read `path` from the repository's root.
    """
    lines = split_lines(document.stored)
    patch = PatchedFile(source=_header_name(f"a/{path}"), target=_header_name(f"b/{path}"))
    groups: list[list[_Change]] = []
    for change in _changes(document.stored, lines, stored_edits):
        if not groups or change.start - groups[-1][-1].end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(change)
    shift = 0
    for changes in groups:
        hunk = _hunk(lines, changes, shift, document.codec)
        shift += hunk.target_length - hunk.source_length
        patch.append(hunk)
    # Names and lines may differ in encoding, so each is held as its bytes, read as Latin-1.
    return str(patch).encode("latin-1")


def creating_diff(path: str, text: str) -> bytes:
    """Build a patch that adds a file, in UTF-8."""
    patch = PatchedFile(source="/dev/null", target=_header_name(f"b/{path}"))
    patch.append(_hunk([], [_Change(0, 0, split_lines(text))], 0, "utf-8"))
    return str(patch).encode("latin-1")


def _changes(text: str, lines: list[str], edits: Sequence[Edit]) -> list[_Change]:
    """Turn edits into replacements of whole lines."""
    starts = [0, *accumulate(map(len, lines))]
    changes: list[_Change] = []
    for first, last, group in _by_lines(starts, join_touching(edits)):
        start, end = starts[first], starts[last]
        local = [Edit(edit.start - start, edit.end - start, edit.text) for edit in group]
        line = first
        for old, new in align_lines(text[start:end], apply_edits(text[start:end], local)):
            count = len(split_lines(old))
            if old != new:
                if not changes or changes[-1].end < line:
                    changes.append(_Change(line, line, []))
                changes[-1].end += count
                changes[-1].lines += split_lines(new)
            line += count
    return changes


def _by_lines(starts: list[int], edits: Sequence[Edit]) -> list[tuple[int, int, list[Edit]]]:
    """Group sorted edits that share a line, with the range of lines that each group touches."""
    count = len(starts) - 1
    groups: list[tuple[int, int, list[Edit]]] = []
    for edit in edits:
        first = max(0, min(bisect_right(starts, edit.start), count) - 1)
        last = min(bisect_right(starts, edit.end), count)
        group: list[Edit] = []
        if groups and first < groups[-1][1]:
            first, _, group = groups.pop()
        group.append(edit)
        groups.append((first, last, group))
    return groups


def _hunk(lines: list[str], changes: list[_Change], shift: int, codec: str) -> Hunk:
    start = max(0, changes[0].start - _CONTEXT)
    end = min(len(lines), changes[-1].end + _CONTEXT)
    old_length = end - start
    new_length = old_length + sum(len(c.lines) - (c.end - c.start) for c in changes)
    # An empty range is numbered by the line before it.
    hunk = Hunk(start + bool(old_length), old_length, start + shift + bool(new_length), new_length)

    def add(kind: str, added: list[str]) -> None:
        for line in added:
            value = line.encode(codec).decode("latin-1")
            hunk.append(Line(value.removesuffix("\n") + "\n", kind))
            if not value.endswith("\n"):
                marker = constants.LINE_VALUE_NO_NEWLINE + "\n"
                hunk.append(Line(marker, constants.LINE_TYPE_NO_NEWLINE))

    position = start
    for change in changes:
        add(constants.LINE_TYPE_CONTEXT, lines[position : change.start])
        add(constants.LINE_TYPE_REMOVED, lines[change.start : change.end])
        add(constants.LINE_TYPE_ADDED, change.lines)
        position = change.end
    add(constants.LINE_TYPE_CONTEXT, lines[position:end])
    return hunk


def _header_name(path: str) -> str:
    """Spell a name as git does: quoted if it must be, and closed by a tab if it has spaces."""
    name = os.fsencode(path).decode("latin-1")
    escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda match: f"\\{ord(match[0]):03o}", name)
    if escaped != name:
        return f'"{escaped}"'
    return f"{name}\t" if " " in name else name
