"""Manages a checking process's memory: the cycle collector, the stack and the kept analysis."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dpfix.source.parsing import MAX_NESTING
from dpfix.source.storage import MEGABYTE

BUDGET = 19_000_000
"""The objects that one process may hold, at about 85 bytes each. Several processes share it."""
OBJECTS_PER_CHARACTER = 1.5
"""The objects that one character of dense model code takes, once it is parsed and analysed."""
_MAX_SHARES = 6
"""The most parts that the budget is divided into.

With a smaller share, a process would hold little but one file's context.
"""
_COUNTS_PER_BUDGET = 40
_FRAMES_PER_LEVEL = 10
_STACK_SIZE = 100 * MEGABYTE

T = TypeVar("T")


class Memory:
    """Tells when a process has kept enough trees and analysis."""

    def __init__(self, processes: int) -> None:
        self._budget = BUDGET // min(processes, _MAX_SHARES)
        self.start_over()

    def start_over(self) -> None:
        self._at_start = sys.getallocatedblocks()
        self._context: int | None = None
        """The objects that the first task needed, which stand for the context of any task."""
        self._uncounted = 0.0
        self._held = 0

    def spend(self, characters: int) -> None:
        """Note that a task is done. Counting objects is slow, so small tasks wait for others."""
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


@contextmanager
def tuned_for_analysis() -> Iterator[None]:
    """Allow deep recursion, and stop the cycle collector.

    The collector would scan millions of live tree nodes again and again, which doubles the time of
    a large check. The checker runs it when it drops them.
    """
    was_collecting, limit = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    _grow_stack()
    sys.setrecursionlimit(max(limit, MAX_NESTING * _FRAMES_PER_LEVEL))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()


def with_room_for_frames(work: Callable[[], T]) -> T:
    """Call `work` where deep recursion is cheap, which saves about a tenth of a large check.

    CPython keeps frames in blocks of 16 KB, and maps and unmaps one whenever a call crosses the end
    of the last. A frame that claims 1 MB gets a block of 2, and leaves the rest to its callees.
    """
    return work()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**17)


def _grow_stack() -> None:
    """Grow the stack, so that recursion through C code raises an error and does not crash."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        if soft != resource.RLIM_INFINITY and soft < _STACK_SIZE:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_STACK, (_STACK_SIZE, hard))
