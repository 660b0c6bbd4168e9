"""New entries in the system's temporary folder are real, and are deleted after the run.

Each has a note of the same name, written before the entry is made. The note holds the entry's
path and, once that is known, its inode.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dpfix.verify.scratch import real
from dpfix.verify.scratch.store import Store


@contextmanager
def making(store: Store, path: str) -> Iterator[None]:
    """Surrounds the call that makes a new entry."""
    _write_note(store, path, None)
    try:
        yield
    except FileExistsError:  # Another program was first.
        real.unlink(_note_path(store, path))
        raise
    finally:
        if store.is_real(path):
            refresh_note(store, path)


def refresh_note(store: Store, path: str) -> None:
    """Follows a call that may have replaced or removed the script's own entry."""
    status = real.status(path)
    if status:
        _write_note(store, path, status.st_ino)
    else:
        with suppress(FileNotFoundError):  # The name is free for other programs again.
            real.unlink(_note_path(store, path))


def _note_path(store: Store, path: str) -> str:
    return f"{store.folder}/temporary/{os.path.basename(path)}"


def _write_note(store: Store, path: str, inode: int | None) -> None:
    staged = store.staging_path()
    with real.open_file(staged, "w") as file:
        json.dump([path, inode], file)
    real.rename(staged, _note_path(store, path))


def remove_temporary_files(folder: str) -> None:
    """Deletes what the run that used `folder` left in the temporary folder, and its files."""
    notes = os.path.join(folder, "temporary")
    with suppress(FileNotFoundError):
        for name in real.listdir(notes):
            with suppress(OSError):
                _remove_noted(os.path.join(notes, name))
    # Not left to TemporaryDirectory: in a read-only folder, older ones chmod a link's real target.
    remove_folder(os.path.join(folder, "files"))


def remove_folder(path: str) -> None:
    """Deletes the real folder, even in a process that sees the files through the view."""
    with suppress(OSError):
        _remove_tree(path, real.lstat(path).st_dev)


def _remove_noted(note: str) -> None:
    with real.open_file(note) as file:
        path, inode = json.load(file)
    status = real.status(path)
    if status and status.st_uid == os.geteuid() and inode in (None, status.st_ino):
        _remove_tree(path, status.st_dev)
    real.unlink(note)


def _remove_tree(path: str, device: int) -> None:
    status = real.lstat(path)
    if not stat.S_ISDIR(status.st_mode):
        real.unlink(path)
    elif status.st_dev == device:  # What is mounted inside is not the script's.
        real.chmod(path, stat.S_IRWXU)
        for name in real.listdir(path):
            with suppress(OSError):
                _remove_tree(os.path.join(path, name), device)
        real.rmdir(path)
