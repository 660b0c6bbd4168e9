"""Chooses the folders and files that are worth putting in a scratch tree before a run."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

_MOST_ENTRIES, _MOST_IN_A_BRANCH = 20_000, 5_000
_LARGEST_FILE, _MOST_BYTES = 2**23, 2**27


def small_folders(project: str) -> Iterator[str]:
    """Yield the project's folders, except in branches as large as a data set or environment."""
    yield project
    room = _MOST_ENTRIES
    for entry in sorted(entries_of(project), key=lambda entry: entry.name):
        if not entry.name.startswith(".") and os.path.isdir(entry):
            folders, size = _branch(os.path.realpath(entry), min(room, _MOST_IN_A_BRANCH))
            room -= size
            yield from folders


def _branch(top: str, room: int) -> tuple[list[str], int]:
    """Return a branch's folders and the number of their entries, or nothing if it is too large."""
    folders, size = [top], 0
    for folder in folders:
        for entry in entries_of(folder):
            size += 1
            if size > room:
                return [], 0
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
    return folders, size


def entries_of(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def with_parents(path: str) -> list[str]:
    """Return the folders that exist on the way to a real path, outermost first."""
    parts = path.rstrip("/").split("/")
    steps = ("/".join(parts[:length]) or "/" for length in range(1, len(parts) + 1))
    return [step for step in steps if os.path.isdir(step)]


def path_in(argument: str) -> str:
    """Return the absolute path in an argument of the script, as in `--out=/data/runs`, or ""."""
    value = argument if argument.startswith("/") else argument.partition("=")[2]
    return value if value.startswith("/") and len(with_parents(value)) > 1 else ""


class SmallCopies:
    def __init__(self) -> None:
        self._room = _MOST_BYTES

    def copy(self, entry: os.DirEntry[str], target: str) -> bool:
        """Copy a small, readable file. Return False for anything else."""
        with suppress(OSError):
            size = entry.stat(follow_symlinks=False).st_size
            if entry.is_file(follow_symlinks=False) and size <= min(_LARGEST_FILE, self._room):
                shutil.copy2(entry, target)
                self._room -= size
                return True
        return False
