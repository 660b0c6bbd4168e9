"""Colour, and text that is safe to send to a terminal or a CI log."""

import os
import re
from dataclasses import dataclass
from typing import TextIO

BOLD, DIM, RED, GREEN, YELLOW, BLUE, CYAN = "1", "2", "31", "32", "33", "34", "36"

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
# A CI runner obeys `::name::` at the start of a line, and `##[name]` anywhere in one.
_COMMAND = re.compile(r"^\s*:(?=:)|##(?=(?:vso)?\[)", re.MULTILINE)


@dataclass(frozen=True)
class Style:
    coloured: bool

    @classmethod
    def of(cls, stream: TextIO) -> "Style":
        """Use colour for terminals only, so that a patch in a pipe is always a patch."""
        wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        return cls(wanted and stream.isatty())

    def __call__(self, text: str, *codes: str) -> str:
        return f"\x1b[{';'.join(codes)}m{text}\x1b[0m" if self.coloured and text else text


def printable(text: str) -> str:
    """Replace control characters with spaces, so that no escape sequence reaches a terminal."""
    return _CONTROL.sub(" ", text)


def without_commands(text: str) -> str:
    """Put a space into whatever a CI runner would take for a command."""
    return _COMMAND.sub(r"\g<0> ", text)


def log_line(text: str) -> str:
    return without_commands(printable(text))
