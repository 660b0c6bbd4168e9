"""Tells when a process has held on to enough trees and analysis."""

import sys

BUDGET = 19_000_000
"""The objects that one process may hold, at about 85 bytes each. Several processes share it."""
OBJECTS_PER_CHARACTER = 1.5
"""Of code, once it is parsed and analysed. Dense model code takes this many."""
_MAX_SHARES = 6
"""With a smaller share, a process would hold little but one file's context."""
_COUNTS_PER_BUDGET = 40


class Memory:
    def __init__(self, processes: int) -> None:
        self._budget = BUDGET // min(processes, _MAX_SHARES)
        self.start_over()

    def start_over(self) -> None:
        self._at_start = sys.getallocatedblocks()
        self._context: int | None = None
        """What the first task needed."""
        self._uncounted = 0.0
        self._held = 0

    def spend(self, characters: int) -> None:
        """Notes that a task is done. Counting objects is slow, so small tasks wait for others."""
        self._uncounted += characters * OBJECTS_PER_CHARACTER
        if self._context is None or self._uncounted * _COUNTS_PER_BUDGET > self._budget:
            self._held, self._uncounted = sys.getallocatedblocks() - self._at_start, 0
            self._context = self._context or max(self._held, 1)

    def is_too_full_for(self, characters: int) -> bool:
        if self._context is None:
            return False
        # Where one target's context fills the budget, dropping it would only repeat work.
        room = self._budget - characters * OBJECTS_PER_CHARACTER
        return self._held > max(room, self._context * 1.5)
