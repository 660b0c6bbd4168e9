"""Jupyter notebooks as one Python text. Edits change the JSON in place, inside its strings."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from dpfix.source.documents import LINE_END, Document
from dpfix.source.edits import Edit, apply_edits
from dpfix.source.errors import SourceError
from dpfix.source.magics import header_of, mask_indent, mask_magics

# The blank line tells "after a cell's last line" from "before the next cell's first".
_CELL_BREAK = "\n\n"
_STORED_CHARACTER = re.compile(r"(?i)\\r\\n|\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.")
_JSON_TOKEN_START = re.compile(r"[^ \t\r\n,:]")
_decode_at = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class _StoredCell:
    number: int
    source: tuple[int, int]
    strings: list[tuple[int, int]]
    """`source` and `strings` say where the cell's source, and each string of it, are stored."""


@dataclass(frozen=True)
class _Cell(_StoredCell):
    start: int
    end: int
    """`start` and `end` are indices into the notebook's Python text."""
    header: str
    """First lines such as `%%time`, which are left out of that text."""


class Notebook(Document):
    """A notebook, whose `text` is the code cells in order, with a blank line after each.

    `%%writefile` cells are other modules. With `written`, `text` is the module of that name.
    """

    def __init__(self, stored: str, codec: str = "utf-8", written: str | None = None) -> None:
        self._written = written
        super().__init__(stored, codec)

    @property
    def written_names(self) -> list[str]:
        """The modules that its `%%writefile` cells hold."""
        return [name for name in self._modules if name]

    def edited(self, stored_edits: Iterable[Edit]) -> Self:
        return type(self)(apply_edits(self.stored, stored_edits), self.codec, self._written)

    def stored_offset(self, offset: int) -> int:
        cell = self._cell_at(offset)
        if cell.number not in self._offsets:
            self._offsets[cell.number] = [*self._character_offsets(cell), cell.strings[-1][1] - 1]
        return self._offsets[cell.number][len(cell.header) + min(offset, cell.end) - cell.start]

    def cell(self, offset: int) -> int:
        return self._cell_at(offset).number

    def cell_line(self, offset: int) -> int:
        cell = self._cell_at(offset)
        return cell.header.count("\n") + self.text.count("\n", cell.start, offset) + 1

    @property
    def cell_ranges(self) -> list[tuple[int, int]]:
        return [(cell.start, cell.end) for cell in self._cells]

    def without_magics(self) -> str:
        if self._written:
            return self.text
        cells = (self.text[start:end] for start, end in self.cell_ranges)
        return "".join(mask_magics(mask_indent(cell)) + _CELL_BREAK for cell in cells)

    def _python_text(self) -> str:
        self._cells: list[_Cell] = []
        self._offsets: dict[int, list[int]] = {}
        has_python = _holds_python(self.stored[self._bom_length :])
        self._modules = _modules(self.stored) if has_python else {}
        pieces = []
        length = 0
        for cell, header, code in self._modules.get(self._written, ()):
            end = length + len(code)
            self._cells.append(_Cell(cell.number, cell.source, cell.strings, length, end, header))
            pieces.append(code + _CELL_BREAK)
            length = end + len(_CELL_BREAK)
        return "".join(pieces)

    def _cell_at(self, offset: int) -> _Cell:
        return self._cells[bisect_right(self._cells, offset, key=lambda cell: cell.start) - 1]

    def _character_offsets(self, cell: _Cell) -> Iterator[int]:
        for start, end in cell.strings:
            for match in _STORED_CHARACTER.finditer(self.stored, start + 1, end - 1):
                yield match.start()

    def _storable(self, edit: Edit) -> Edit:
        cell = self._cell_at(edit.start)
        deletes_lines = not edit.text and edit.start > cell.start and self._starts_line(edit.start)
        if deletes_lines and edit.end == cell.end and self._starts_line(edit.end):
            return Edit(edit.start - 1, edit.end - 1, "")  # leaves no empty string behind
        if edit.end <= cell.end:
            return edit
        if edit.end > cell.end + len(_CELL_BREAK):
            raise SourceError("the change spans several cells")
        # The line end after a cell's last line is not stored, so use the one before the edit.
        start, text = edit.start, edit.text
        if start > cell.end:
            start, text = cell.end, "\n" + text
        elif deletes_lines:
            start -= 1
        return Edit(start, cell.end, text.removesuffix("\n"))

    def _starts_line(self, offset: int) -> bool:
        return self.text[offset - 1] == "\n"

    def _spell(self, edit: Edit) -> str:
        escape = not edit.text.isascii() and self.stored.isascii()
        lines = (json.dumps(line, ensure_ascii=escape)[1:-1] for line in edit.text.split("\n"))
        return self._line_break(self._cell_at(edit.start)).join(lines)

    def _line_break(self, cell: _Cell) -> str:
        """Return what this cell stores between two lines. In a list, each line is a string."""
        (first_start, first_end), *others = cell.strings
        if first_start == cell.source[0]:
            return "\\n"
        if others:
            return f'\\n"{self.stored[first_end : others[0][0]]}"'
        return f'\\n",{self.stored[cell.source[0] + 1 : first_start]}"'


def changed_sources(old: str, new: str) -> list[Edit]:
    """Return the edits from one stored notebook to another that differs only in cells' sources."""
    pairs = zip(_code_cells(old), _code_cells(new), strict=True)
    edits = (Edit(*before.source, new[slice(*after.source)]) for before, after in pairs)
    return [edit for edit in edits if edit.text != old[edit.start : edit.end]]


def _modules(stored: str) -> dict[str | None, list[tuple[_StoredCell, str, str]]]:
    """List each module's cells, with their header and code. None names the notebook's own."""
    modules: dict[str | None, list[tuple[_StoredCell, str, str]]] = {}
    for cell in _code_cells(stored):
        text = "".join(LINE_END.sub("\n", json.loads(stored[a:b])) for a, b in cell.strings)
        header = header_of(text)
        name = header.writes
        if name and name in modules and not header.appends:
            # Imports mean the last version, but each earlier one may be run before that.
            earlier = (f"{name.removesuffix('.py')} ({number}).py" for number in count(1))
            modules[next(each for each in earlier if each not in modules)] = modules.pop(name)
        if code := text[header.length :]:
            modules.setdefault(name, []).append((cell, text[: header.length], code))
    return modules


def _code_cells(stored: str) -> Iterator[_StoredCell]:
    top = _members(stored, stored.index("{"))
    sheets = [top]
    if "cells" not in top:
        sheets = [_members(stored, at) for at, _ in _elements(stored, top["worksheets"][0])]
    cells = (at for sheet in sheets for at, _ in _elements(stored, sheet["cells"][0]))
    for number, at in enumerate(cells, 1):
        fields = _members(stored, at)
        source = fields.get("source") or fields.get("input")
        if source and json.loads(stored[slice(*fields["cell_type"])]) == "code":
            strings = list(_elements(stored, source[0])) if stored[source[0]] == "[" else [source]
            yield _StoredCell(number, source, strings)


def _elements(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Yield the range of each element of the valid JSON array at `start`, or of each key and value.

    The `json` module does not tell where values lie.
    """
    end = start + 1
    while (token := _JSON_TOKEN_START.search(text, end)) and token[0] not in "]}":
        end = _decode_at(text, token.start())[1]
        yield token.start(), end


def _members(text: str, start: int) -> dict[str, tuple[int, int]]:
    """Return the range of each value of the JSON object at `start`, by its key."""
    ranges = list(_elements(text, start))
    keys = (_decode_at(text, key_start)[0] for key_start, _ in ranges[::2])
    return dict(zip(keys, ranges[1::2], strict=True))


def _holds_python(stored: str) -> bool:
    """Check the notebook's structure, and tell whether its kernel is Python."""
    if not stored.strip():
        return False
    try:
        notebook = json.loads(stored)
    except json.JSONDecodeError as error:
        raise SourceError(f"not a notebook: bad JSON at line {error.lineno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise SourceError("not a notebook: its JSON is too deep or too large") from None
    try:
        sheets = [notebook] if "cells" in notebook else _list(notebook["worksheets"])
        for cell in (cell for sheet in sheets for cell in _list(sheet["cells"])):
            if cell["cell_type"] == "code":
                source = cell.get("source", cell.get("input", ""))
                "".join(source if isinstance(source, str) else _list(source))
        return "python" in _language(notebook.get("metadata") or {}).lower()
    except (AttributeError, KeyError, TypeError):
        raise SourceError("not a notebook: its cells are missing or malformed") from None


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value


def _language(metadata: dict[str, Any]) -> str:
    declared = (metadata.get("language_info") or {}).get("name")
    return str(declared or (metadata.get("kernelspec") or {}).get("language") or "python")
