"""Sends standard output and standard error to files, and marks the line behind each write."""

from __future__ import annotations

import io
import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpfix.verify.child.locations import own_location
from dpfix.verify.results import STREAMS, transcript_name

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Transcript:
    def __init__(self, folder: Path, rank: int) -> None:
        self.position: Callable[[], dict[str, object]] | None = None
        """Gives the `step`, and whether the thread is `in_forward`."""
        self._marks = os.open(folder / transcript_name("marks", rank), _APPEND)
        flush_output()
        for number, name in STREAMS.items():
            file = os.open(folder / transcript_name(name, rank), _APPEND)
            os.dup2(file, number)
            os.close(file)
            raw = _MarkedStream(number, self._mark_write)
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
            vars(sys).update({name: stream, f"__{name}__": stream})
        warnings.showwarning = lambda *args, **kwargs: None  # They are about code, not results.

    def end_setup(self) -> None:
        flush_output()
        for number in STREAMS:
            with suppress(OSError):
                self._mark(stream=number, setup=os.fstat(number).st_size)

    def _mark_write(self, stream: int, size: int) -> None:
        if self.position:
            with suppress(OSError):  # The script may have sent the stream to a pipe.
                end = os.lseek(stream, 0, os.SEEK_CUR)
                place = {"start": end - size, "end": end, "location": own_location()}
                self._mark(stream=stream, **place, **self.position())

    def _mark(self, **fields: object) -> None:
        os.write(self._marks, json.dumps(fields).encode() + b"\n")


class _MarkedStream(io.FileIO):
    def __init__(self, number: int, mark: Callable[[int, int], None]) -> None:
        super().__init__(number, "w", closefd=False)
        self._mark = mark

    def write(self, data: Any) -> int:
        size = super().write(data)
        self._mark(self.fileno(), size)
        return size


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # It may be the script's own object.
            stream.flush()  # type: ignore[union-attr]
