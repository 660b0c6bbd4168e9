"""Lists a folder of the view: its real entries, less the deleted ones, plus the new ones."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

from dpfix.verify.scratch import real
from dpfix.verify.scratch.lookup import Entry
from dpfix.verify.scratch.store import DELETED, MARKS


def entries_in(folder: Entry) -> dict[str, os.DirEntry[str]]:
    if not folder.is_folder:
        raise real.error(errno.ENOTDIR)
    found = _scan(folder.origin) if folder.origin else {}
    if folder.scratch:
        if folder.origin:
            for name in real.listdir(f"{folder.scratch}/{DELETED}"):
                found.pop(name, None)
        found.update(item for item in _scan(folder.scratch).items() if item[0] not in MARKS)
    return found


def names_in(folder: Entry) -> list[str]:
    if folder.is_folder and not folder.scratch:
        return real.listdir(folder.location)
    return list(entries_in(folder))


def _scan(path: str) -> dict[str, os.DirEntry[str]]:
    with real.scandir(path) as entries:
        return {entry.name: entry for entry in entries}


class DirEntry:
    """As `os.DirEntry`, which cannot be made from Python and would follow links on disk."""

    __slots__ = ("_dir_fd", "_on_disk", "_statuses", "name", "path")

    def __init__(self, name: Any, path: Any, dir_fd: int | None, on_disk: os.DirEntry[str]) -> None:
        self.name, self.path, self._dir_fd, self._on_disk = name, path, dir_fd, on_disk
        self._statuses: dict[bool, os.stat_result] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return os.DirEntry  # For isinstance.

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._on_disk.is_symlink()

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self._on_disk.is_symlink():
            return self._leads_to(stat.S_ISDIR)
        return self._on_disk.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self._on_disk.is_symlink():
            return self._leads_to(stat.S_ISREG)
        return self._on_disk.is_file(follow_symlinks=False)

    def _leads_to(self, is_kind: Callable[[int], bool]) -> bool:
        try:
            return is_kind(self.stat().st_mode)
        except FileNotFoundError:
            return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._statuses:
            self._statuses[follow_symlinks] = os.stat(
                self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks
            )
        return self._statuses[follow_symlinks]


class Scan(Iterator[DirEntry]):
    """What `os.scandir` returns."""

    def __init__(self, folder: Entry, given: str | bytes | int) -> None:
        self._entries = _as_given(entries_in(folder), given)

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __enter__(self) -> Scan:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _as_given(found: dict[str, os.DirEntry[str]], given: str | bytes | int) -> Iterator[DirEntry]:
    if isinstance(given, int):
        return (DirEntry(name, name, given, entry) for name, entry in found.items())
    prefix = os.path.join(os.fsdecode(given), "")
    spell: Callable[[str], object] = os.fsencode if isinstance(given, bytes) else str
    return (DirEntry(spell(name), spell(prefix + name), None, on) for name, on in found.items())
