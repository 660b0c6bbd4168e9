"""A line on a terminal that shows a long check is under way, and is gone when it ends."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from dpfix.engine.tasks import OnProgress

PATIENCE = 1.0
"""Seconds. A check that ends sooner shows nothing."""
_REDRAW_INTERVAL = 0.25
_ERASE = "\r\x1b[K"


@contextmanager
def progress_line(stream: TextIO | None) -> Iterator[OnProgress | None]:
    if stream is None or not stream.isatty() or os.environ.get("TERM") == "dumb":
        yield None
        return
    line = _Line(stream)
    # A timer keeps the line alive during one slow file. A thread would rule out forked workers.
    is_main = threading.current_thread() is threading.main_thread()
    if has_timer := is_main and hasattr(signal, "setitimer"):
        previous = signal.signal(signal.SIGALRM, lambda *_: line.draw())
        signal.setitimer(signal.ITIMER_REAL, PATIENCE, _REDRAW_INTERVAL)
    try:
        yield line.update
    finally:
        if has_timer:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
        line.erase()


class _Line:
    def __init__(self, stream: TextIO) -> None:
        self._descriptor = stream.fileno()
        self._start = time.monotonic()
        self._next_draw = self._start + PATIENCE
        self._doing = "finding files"
        self._is_shown = False

    def update(self, done: int, total: int) -> None:
        self._doing = f"checked {done:,} of {total:,}"
        if time.monotonic() >= self._next_draw:
            self.draw()

    def draw(self) -> None:
        now = time.monotonic()
        self._next_draw, self._is_shown = now + _REDRAW_INTERVAL, True
        self._write(f"{_ERASE}dpfix: {self._doing} ({now - self._start:.0f} s)")

    def erase(self) -> None:
        if self._is_shown:
            self._write(_ERASE)

    def _write(self, text: str) -> None:
        # A signal handler must not enter a buffered stream, or fail the work that it interrupts.
        with suppress(OSError):
            os.write(self._descriptor, text.encode())
