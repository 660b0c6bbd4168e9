"""Tells the user what a long `verify` is doing."""

import time
from typing import TextIO

from dpfix.report.style import printable

_QUIET_SECONDS = 1
_SECONDS_BETWEEN_LINES = 15
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """One line that changes on a terminal. In a log, a line now and then."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        self._start = self._last_line = time.monotonic()
        self._shown = ""
        self._runs = 0
        self._title = ""
        self._asking: str | None = None

    def begin(self, title: str) -> None:
        self._runs += 1
        self._title = f"dpfix: run {self._runs}, {title}"

    def update(self, detail: str) -> None:
        now = time.monotonic()
        self._asking = None
        text = f"{self._title}: {detail or 'starting'} ({now - self._start:.0f} s)"
        if self._is_terminal:
            if text != self._shown and now - self._start > _QUIET_SECONDS:
                self._shown = text
                self._write(_ERASE_LINE + text)
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._write(text + "\n")

    def ask(self, prompt: str) -> None:
        if self._asking != prompt:
            self.clear()
            self._asking = prompt
            ending = "" if self._is_terminal else "\n"
            self._write(f"dpfix: the script is waiting for input: {printable(prompt)}{ending}")

    def clear(self) -> None:
        if self._shown:
            self._shown = ""
            self._write(_ERASE_LINE)

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
