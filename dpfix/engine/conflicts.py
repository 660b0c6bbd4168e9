"""Chooses the fixes that can be applied together. The others wait for the next pass."""

from bisect import bisect_left, insort
from collections.abc import Sequence

from dpfix.source.edits import Edit
from dpfix.source.lexing import bracket_step


class Batch:
    """Edits that do not disturb each other."""

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self._known: set[Edit] = set()

    def add(self, edits: Sequence[Edit]) -> bool:
        """Takes all of one fix's edits or none, and tells which. An equal edit is made once."""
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
        return [edit for edit in edits if not (edit in self._known and _stands_alone(edit))]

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
