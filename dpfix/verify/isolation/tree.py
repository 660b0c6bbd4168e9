"""Reads a scratch tree: where its paths really are, and what a run changed in it."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

TREE_FOLDER = "files"
COPY_VARIABLE = "DPFIX_SCRATCH_COPY"
"""Holds the tree's path where the script works in a copy, and so sees other paths than ours."""
_CLOCK_TICK_SECONDS = 0.01


def real_name(path: str) -> str:
    """Return the user's own name for a path that the script sees."""
    return path.removeprefix(os.environ.get(COPY_VARIABLE, ""))


def resolved_name(path: str) -> str:
    """Return `real_name` with every link followed."""
    return real_name(os.path.realpath(path))


def seen_name(path: str) -> str:
    """Return the script's name for an absolute path."""
    return os.environ.get(COPY_VARIABLE, "") + real_name(path)


def mark_as_prefilled(tree: str) -> None:
    """Mark the time before which the tree's content is no change, whatever its originals do."""
    Path(f"{tree}.prefilled").touch()
    time.sleep(_CLOCK_TICK_SECONDS)


def changed_files(tree: str, *, is_copy: bool, since: float) -> dict[str, str | None]:
    """Map each written file's real path to where it now is, and each removed one to None.

    `since` is when the run began. A real file that is newer was made by some other program.
    """

    def walk(folder: str, is_whole: bool) -> Iterator[tuple[str, str | None]]:
        is_whole = is_whole or _hides_the_real_folder(tree + folder)
        names = _names_in(tree + folder)
        for name in names:
            path = f"{folder}/{name}"
            own = os.lstat(tree + path)
            if stat.S_ISDIR(own.st_mode):
                yield from walk(path, is_whole)
            elif stat.S_ISCHR(own.st_mode):  # An overlay's mark for a removed file.
                yield path, None
            elif own.st_ctime_ns > prefilled or not os.path.lexists(path):
                if not _is_unchanged(tree, path, own):
                    yield path, tree + path
        for name in _names_in(f"{folder}/") - names if is_whole else ():
            with suppress(OSError):
                if os.lstat(f"{folder}/{name}").st_ctime < since:
                    yield f"{folder}/{name}", None

    if not os.path.exists(f"{tree}.prefilled"):
        return {}
    prefilled = os.stat(f"{tree}.prefilled").st_ctime_ns
    return dict(sorted(walk("", is_copy)))


def _names_in(folder: str) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))
    return set()


def _hides_the_real_folder(folder: str) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def _is_unchanged(tree: str, path: str, own: os.stat_result) -> bool:
    if stat.S_ISLNK(own.st_mode):
        target = os.readlink(tree + path).removeprefix(tree)
        return target == path or (os.path.islink(path) and target == os.readlink(path))
    if not stat.S_ISREG(own.st_mode):
        return True  # A socket or a pipe holds nothing.
    with suppress(OSError):
        real = os.stat(path)
        return (own.st_size, own.st_mtime_ns) == (real.st_size, real.st_mtime_ns)
    return False


def remove_folder(folder: str | Path) -> None:
    """Delete what runs left, read-only folders too, and follow no link to a real file."""
    with suppress(OSError):
        os.chmod(folder, stat.S_IRWXU)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                remove_folder(entry.path)
            else:
                with suppress(OSError):
                    os.unlink(entry.path)
        os.rmdir(folder)
