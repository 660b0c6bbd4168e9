"""Sets the interpreter up for analysis, and puts it back afterwards."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dpfix.source.limits import MAX_NESTING, MEGABYTE

T = TypeVar("T")

_FRAMES_PER_LEVEL = 10
_STACK_SIZE = 100 * MEGABYTE


@contextmanager
def tuned_for_analysis() -> Iterator[None]:
    """Allows deep recursion, and stops the cycle collector.

    The collector would scan millions of live tree nodes again and again. The checker runs it
    when it drops them.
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
    """Calls `work` where deep recursion is cheap.

    CPython keeps frames in blocks of 16 KB, and maps and unmaps one whenever a call crosses the
    end of the last. A frame that claims 1 MB gets a block of 2, and leaves the rest to its callees.
    """
    return work()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**17)


def _grow_stack() -> None:
    """Recursion through C code must hit Python's limit, which raises, before the stack's."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        if soft != resource.RLIM_INFINITY and soft < _STACK_SIZE:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_STACK, (_STACK_SIZE, hard))
