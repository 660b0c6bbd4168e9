"""Rewrites source files, all or none, and loses no edit that someone made meanwhile."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from dpfix.source.drafts import Draft, drafted


@dataclass(frozen=True)
class Rewrite:
    path: Path
    """Free of links."""
    old: bytes | None
    """None for a file that does not exist yet."""
    new: bytes


def rewrite_together(files: Sequence[Rewrite]) -> dict[Path, str]:
    """Returns nothing, or what went wrong: first the cause, then any file not put back.

    Every new and old content is on disk before the first file is replaced, so that a full disk
    cannot stop the work halfway, or its undoing.
    """
    files = [file for file in files if not _is_done_through_a_link(file)]
    drafts: dict[Path, Draft] = {}
    backups: dict[Path, Draft] = {}
    begun: list[Rewrite] = []
    with ExitStack() as temporary:
        try:
            for file in files:
                _require_unchanged(file)
                drafts[file.path] = temporary.enter_context(drafted(file.path, file.new))
                if len(files) > 1 and file.old is not None:
                    backups[file.path] = temporary.enter_context(drafted(file.path, file.old))
            for file in files:
                if not _is_done_through_a_link(file):
                    _require_unchanged(file)
                    begun.append(file)
                    drafts[file.path].install()
        except OSError as error:
            replaced = [other for other in begun if other is not file]
            return {file.path: f"not written: {error.strerror}"} | _undo(replaced, backups)
        except BaseException:  # such as Ctrl-C
            _undo(begun, backups)
            raise
    return {}


def _is_done_through_a_link(file: Rewrite) -> bool:
    """Two targets may be hard links to one file."""
    try:
        return file.path.stat().st_nlink > 1 and file.path.read_bytes() == file.new
    except OSError:
        return False


def _require_unchanged(file: Rewrite) -> None:
    if file.old is None:
        if os.path.lexists(file.path):
            raise OSError(errno.EEXIST, "a file of that name is in the way")
    elif file.path.read_bytes() != file.old:
        raise OSError(errno.ESTALE, "it changed while dpfix ran")


def _undo(files: Sequence[Rewrite], backups: dict[Path, Draft]) -> dict[Path, str]:
    for file in files:
        with suppress(OSError):
            if file.old is None and file.path.read_bytes() == file.new:
                file.path.unlink()
    return {
        file.path: problem
        for file in files
        if file.path in backups and (problem := _put_back(file, backups[file.path]))
    }


def _put_back(file: Rewrite, backup: Draft) -> str | None:
    try:
        content = file.path.read_bytes()
        if content == file.new:
            backup.install()
        if content in (file.old, file.new):
            return None
        why = "it has changed since"
    except OSError as error:
        why = str(error.strerror)
    problem = f"holds part of a fix, and was not put back: {why}"
    with suppress(OSError):
        kept = backup.path.rename(backup.path.with_suffix(".orig"))
        return f"{problem}; its old content is beside it, in {kept.name}"
    return problem
