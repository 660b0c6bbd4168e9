"""Replacements of a range of text, and how to apply, combine and shrink them."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dpfix.source.lexing import bracket_step


@dataclass(frozen=True, order=True)
class Edit:
    """A replacement of `SourceFile.text[start:end]`. Line ends in `text` are always LF.

    A `Document` translates such edits into edits of its stored text, which use this type too.
    """

    start: int
    end: int
    text: str

    @property
    def growth(self) -> int:
        return len(self.text) - (self.end - self.start)


def split_lines(text: str) -> list[str]:
    """Split after each LF only. `str.splitlines` would also split at form feeds and CRs."""
    *whole, rest = text.split("\n")
    return [line + "\n" for line in whole] + ([rest] if rest else [])


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    pieces = []
    position = 0
    for edit in join_touching(edits):
        pieces += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*pieces, text[position:]])


def join_touching(edits: Iterable[Edit]) -> list[Edit]:
    """Sort edits and join neighbours. Insertions at one offset keep their order."""
    joined: list[Edit] = []
    for edit in sorted(edits, key=_range):
        if not joined or joined[-1].end < edit.start:
            joined.append(edit)
        elif joined[-1].end == edit.start:
            joined[-1] = Edit(joined[-1].start, edit.end, joined[-1].text + edit.text)
        else:
            raise ValueError(f"edits overlap: {joined[-1]} and {edit}")
    return joined


def compose(first: Sequence[Edit], second: Sequence[Edit], result: str) -> list[Edit]:
    """Return edits that make `result` in one step, as `first` and then `second` did in two."""
    # Changed ranges of the text between the steps, and how much each step grew them.
    ranges = [(edit.start, edit.end, 0, edit.growth) for edit in second]
    shift = 0
    for edit in first:
        ranges.append((edit.start + shift, edit.start + shift + len(edit.text), edit.growth, 0))
        shift += edit.growth

    merged: list[tuple[int, int, int, int]] = []
    for start, end, grew_first, grew_second in sorted(ranges):
        if merged and start <= merged[-1][1]:
            start, last_end, last_first, last_second = merged.pop()
            end = max(end, last_end)
            grew_first += last_first
            grew_second += last_second
        merged.append((start, end, grew_first, grew_second))

    composed = []
    back = forth = 0
    for start, end, grew_first, grew_second in merged:
        text = result[start + forth : end + forth + grew_second]
        composed.append(Edit(start - back, end - back - grew_first, text))
        back += grew_first
        forth += grew_second
    return composed


def moved_range(start: int, end: int, edits: Sequence[Edit]) -> tuple[int, int]:
    """Return where a range lies after sorted edits. It grows over an edit that cuts an end."""
    for edit in edits:
        if edit.start < start < edit.end:
            start = edit.start
        if edit.start < end < edit.end:
            end = edit.end
    return (
        start + sum(edit.growth for edit in edits if edit.end <= start),
        end + sum(edit.growth for edit in edits if edit.start < end),
    )


def narrow(text: str, edit: Edit) -> Iterator[Edit]:
    """Split an edit into the parts that really change something.

    What is left out keeps its stored form, such as its own line ends or JSON escapes.
    """
    position = edit.start
    for old, new in align_lines(text[edit.start : edit.end], edit.text):
        if old != new:
            head, tail = shared_ends(old, new)
            yield Edit(position + head, position + len(old) - tail, new[head : len(new) - tail])
        position += len(old)


def align_lines(old: str, new: str) -> Iterator[tuple[str, str]]:
    """Cut two versions of a few lines into pairs that correspond. Either side may be empty."""
    old_lines, new_lines = split_lines(old), split_lines(new)
    i = j = 0
    for kept_i, kept_j in _kept_lines(old_lines, new_lines):
        yield from _pair_up(old_lines[i:kept_i], new_lines[j:kept_j])
        yield old_lines[kept_i], new_lines[kept_j]
        i, j = kept_i + 1, kept_j + 1
    yield from _pair_up(old_lines[i:], new_lines[j:])


def _kept_lines(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the indices of lines that each side has exactly once, in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    new_index = {line: j for j, line in enumerate(new)}
    last = -1
    for i, line in enumerate(old):
        if in_old[line] == in_new[line] == 1 and new_index[line] > last:
            last = new_index[line]
            yield i, last


def _pair_up(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    if len(old) == len(new):
        yield from zip(old, new, strict=True)
        return
    head, tail = shared_ends(old, new)
    yield from ((line, line) for line in old[:head])
    yield "".join(old[head : len(old) - tail]), "".join(new[head : len(new) - tail])
    yield from ((line, line) for line in old[len(old) - tail :])


def shared_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """Count the items that match at the start, and those of the rest that match at the end."""
    shortest = min(len(old), len(new))
    head = next((i for i in range(shortest) if old[i] != new[i]), shortest)
    tail = next((i for i in range(shortest - head) if old[~i] != new[~i]), shortest - head)
    return head, tail


class EditSet:
    """The edits of fixes that can be applied together."""

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self._known: set[Edit] = set()

    def add(self, edits: Sequence[Edit]) -> bool:
        """Take all of one fix's edits or none, and tell which. An equal edit is made once."""
        if not self.has_room_for(edits):
            return False
        for edit in self._new(edits):
            insort(self.edits, edit, key=_range)
        self._known.update(edits)
        return True

    def has_room_for(self, edits: Sequence[Edit]) -> bool:
        return not any(map(self._collides, self._new(edits)))

    def _new(self, edits: Sequence[Edit]) -> list[Edit]:
        if self._known.issuperset(edits):
            return []
        return [edit for edit in edits if not (edit in self._known and _can_be_shared(edit))]

    def _collides(self, edit: Edit) -> bool:
        index = bisect_left(self.edits, _range(edit), key=_range)
        return any(
            _range(other) == _range(edit) or (other.start < edit.end and edit.start < other.end)
            for other in self.edits[max(0, index - 1) : index + 1]
        )


def _range(edit: Edit) -> tuple[int, int]:
    return edit.start, edit.end


def _can_be_shared(edit: Edit) -> bool:
    """Tell whether two fixes can share an edit, as an import, but not a closing bracket."""
    return sum(map(bracket_step, edit.text)) == 0
