"""Chooses the fixes that can be applied together. The others wait for the next pass."""

from bisect import bisect_left, insort
from collections.abc import Iterable

from dpfix.source.edits import Edit
from dpfix.source.lexing import bracket_step


class Batch:
    """Edits that do not disturb each other."""

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self._known: set[Edit] = set()

    def add(self, edits: Iterable[Edit]) -> bool:
        """Takes all of one fix's edits or none, and tells which. An equal edit is made once."""
        wanted = list(edits)
        if self._known.issuperset(wanted):
            return True
        new = [edit for edit in wanted if not (edit in self._known and _stands_alone(edit))]
        if any(map(self._collides, new)):
            return False
        for edit in new:
            insort(self.edits, edit, key=_range)
        self._known.update(new)
        return True

    def _collides(self, edit: Edit) -> bool:
        index = bisect_left(self.edits, _range(edit), key=_range)
        return any(
            _range(other) == _range(edit) or (other.start < edit.end and edit.start < other.end)
            for other in self.edits[max(0, index - 1) : index + 1]
        )


def _range(edit: Edit) -> tuple[int, int]:
    return edit.start, edit.end


def _stands_alone(edit: Edit) -> bool:
    """Two fixes can share an import, but each needs its own closing bracket."""
    return sum(map(bracket_step, edit.text)) == 0
