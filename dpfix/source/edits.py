"""Replacements of a range of text."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Edit:
    """Replaces `SourceFile.text[start:end]`. Line ends in `text` are always LF."""

    start: int
    end: int
    text: str
