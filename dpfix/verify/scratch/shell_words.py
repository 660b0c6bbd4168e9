"""Splits a shell command into words, if it is plain enough to be sure of their meaning."""

from __future__ import annotations

import glob
import os
import re
import shlex
from dataclasses import dataclass

SEPARATORS = ("&&", "||", ";", "|", "&")

_TOKEN = re.compile(
    r"""(?P<operator>&&|\|\||[;|]|\d?>&\d|&>>?|\d?>>?|<(?![<&>])|&)"""
    r"""|(?:[^\s;&|<>'"$`\\(){}#]|'[^']*'|"[^"$`\\]*")+"""
)
# After one of these, a relative path or a `>` may mean something else.
_BEYOND_US = frozenset({"cd", "pushd", "source", ".", "eval", "if", "for", "while", "case", "[["})


@dataclass(frozen=True)
class Word:
    text: str
    """As the shell reads it."""
    is_operator: bool = False

    @property
    def value(self) -> str:
        """Without quotes."""
        value = shlex.split(self.text)[0]
        return os.path.expanduser(value) if self.text.startswith("~") else value

    @property
    def is_pattern(self) -> bool:
        return glob.has_magic(re.sub(r"""'[^']*'|"[^"]*\"""", "", self.text))


def split(command: str) -> list[Word] | None:
    command = command.strip()
    if "\n" in command or _TOKEN.sub("", command).strip():
        return None
    words = [Word(match[0], bool(match["operator"])) for match in _TOKEN.finditer(command)]
    if any(part[0].text in _BEYOND_US for part, _ in simple_commands(words)):
        return None
    return words


def simple_commands(words: list[Word]) -> list[tuple[list[Word], str]]:
    """Each command of a line, with the separator that follows it."""
    commands: list[tuple[list[Word], str]] = []
    current: list[Word] = []
    for word in [*words, Word(";", is_operator=True)]:
        if not (word.is_operator and word.text in SEPARATORS):
            current.append(word)
        elif current:
            commands.append((current, word.text))
            current = []
    return commands
