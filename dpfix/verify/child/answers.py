"""Standard input for a script that runs several times: each answer is read once, then replayed."""

from __future__ import annotations

import builtins
import io
import os
import sys
from pathlib import Path
from typing import Any


class _ReplayedInput(io.RawIOBase):
    def __init__(self, answers: Path, question: Path) -> None:
        self.log = answers.open("a+b", buffering=0)
        self.log.seek(0)
        self.question = question
        self.prompt = ""

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        data = self.log.read(len(buffer))
        if not data:
            self.question.write_bytes(os.fsencode(self.prompt))
            data = os.read(0, len(buffer))
            self.question.unlink()
            self.log.write(data)
        buffer[: len(data)] = data
        return len(data)


def replay_answers(answers: Path, question: Path) -> None:
    """Replay earlier runs' input. While the script waits for more, `question` has its prompt."""
    source, real_input = _ReplayedInput(answers, question), builtins.input
    sys.stdin = io.TextIOWrapper(io.BufferedReader(source), errors="surrogateescape")

    def ask(prompt: object = "") -> str:
        source.prompt = str(prompt)
        return real_input(prompt)

    builtins.input = ask
