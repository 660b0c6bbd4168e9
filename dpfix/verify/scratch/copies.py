"""Brings real entries into the scratch place, copying content as late as possible.

A file first gets a *stand-in*: a sparse file with its size, mode and times. That is enough to
rename it, link it, change its mode or append to it. The stand-in is *hollow* until it is filled,
and meanwhile `hollow/<inode>` names the real file that has its content.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
from contextlib import suppress

from dpfix.verify.scratch import real
from dpfix.verify.scratch.lookup import Entry
from dpfix.verify.scratch.store import DELETED, ORIGIN, OWN_STATUS, Store

if sys.platform == "linux":
    import fcntl

    _get_attribute, _set_attribute, _list_attributes = os.getxattr, os.setxattr, os.listxattr

ALWAYS_CHEAP = 2**20
BUDGET = 2**29
"""How much a run copies just in case, for files that are opened to be changed in place."""

_FICLONE = 0x40049409
_CHUNK = 2**20


def bring_in(store: Store, entry: Entry) -> str:
    """Gives an existing entry a counterpart in the scratch place, and returns its path."""
    if entry.scratch:
        return entry.scratch
    assert entry.origin
    scratch = place_for(store, entry)
    if not real.status(scratch):  # Another lookup of the same path may have brought it in.
        staged = store.staging_path()
        _make_counterpart(store, entry.origin, staged)
        folder = os.path.dirname(scratch)
        before = real.lstat(folder)
        real.chmod(folder, before.st_mode | stat.S_IWUSR)  # The script may have made it read-only.
        real.rename(staged, scratch)
        real.chmod(folder, before.st_mode)
        real.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    entry.scratch = scratch
    if not entry.is_folder:
        entry.origin = None
    return scratch


def place_for(store: Store, entry: Entry) -> str:
    """Where the entry belongs in the scratch place. Its folder exists there afterwards."""
    assert entry.parent
    return f"{bring_in(store, entry.parent)}/{entry.name}"


def with_own_status(store: Store, entry: Entry) -> str:
    """The path at which to change the entry's mode, owner, times or attributes."""
    scratch = bring_in(store, entry)
    if entry.origin and entry.location == entry.origin:
        before = real.lstat(scratch)
        real.touch(f"{scratch}/{OWN_STATUS}")
        real.chmod(scratch, stat.S_IMODE(real.lstat(entry.origin).st_mode))
        real.utime(scratch, ns=(before.st_atime_ns, before.st_mtime_ns))
    return scratch


def _make_counterpart(store: Store, origin: str, path: str) -> None:
    status = real.lstat(origin)
    if stat.S_ISLNK(status.st_mode):
        real.symlink(real.readlink(origin), path)
    elif stat.S_ISDIR(status.st_mode):
        real.mkdir(path)
        real.mkdir(f"{path}/{DELETED}")
        real.symlink(origin, f"{path}/{ORIGIN}")
        _copy_attributes(origin, path)
    elif stat.S_ISREG(status.st_mode):
        _make_stand_in(store, origin, path, status.st_size)
        _copy_attributes(origin, path)
        real.chmod(path, stat.S_IMODE(status.st_mode))
    else:
        raise real.error(errno.EPERM)  # A copy of a device, pipe or socket would lead nowhere.
    real.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _make_stand_in(store: Store, origin: str, path: str, size: int) -> None:
    with real.FileIO(path, "x") as file:
        if not size or _clone(origin, file.fileno()):
            return
        file.truncate(size)
        record = _record(store, os.fstat(file.fileno()))
    real.link(path, f"{record}.pin")  # So that no other file is given this inode.
    real.symlink(origin, record)


def _clone(origin: str, descriptor: int) -> bool:
    if sys.platform == "linux":
        with suppress(OSError), real.FileIO(origin) as source:
            fcntl.ioctl(descriptor, _FICLONE, source.fileno())
            return True
    return False


def _copy_attributes(origin: str, path: str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            for name in _list_attributes(origin):
                if name.startswith("user."):
                    _set_attribute(path, name, _get_attribute(origin, name))


def _record(store: Store, status: os.stat_result) -> str:
    return f"{store.folder}/hollow/{status.st_ino}"


def content_origin(store: Store, status: os.stat_result) -> str | None:
    """The real file that has the content of this file in the scratch place, if it is hollow."""
    return real.link_target(_record(store, status))


def is_costly(store: Store, entry: Entry) -> bool:
    """Whether changing this file in place would need a copy that is too large to make lightly."""
    if entry.kind != stat.S_IFREG or entry.is_real:
        return False
    size = real.lstat(entry.location).st_size
    if size <= ALWAYS_CHEAP or store.bytes_copied + size <= BUDGET:
        return False
    with store.changing():  # The stand-in may turn out to be a free clone.
        return content_origin(store, real.lstat(bring_in(store, entry))) is not None


def content_of(store: Store, entry: Entry) -> str:
    """The path on disk from which to read the entry."""
    if not entry.scratch or entry.kind != stat.S_IFREG:
        return entry.location
    status = real.lstat(entry.scratch)
    origin = content_origin(store, status)
    if origin and real.stat(origin).st_size == status.st_size:
        return origin
    if origin:  # It has been appended to.
        fill(store, status)
    return entry.scratch


def fill(store: Store, status: os.stat_result) -> None:
    """Copies the content into the file with this status, if it is hollow."""
    with store.changing():
        origin = content_origin(store, status)
        if origin is None:
            return
        pin = f"{_record(store, status)}.pin"
        status = real.lstat(pin)
        size = real.stat(origin).st_size
        if size <= status.st_size:  # Otherwise it was emptied through an appending descriptor.
            real.chmod(pin, 0o600)
            with real.FileIO(origin) as source, real.open_file(pin, "r+b") as target:
                while chunk := source.read(_CHUNK):
                    target.write(chunk)
            real.chmod(pin, stat.S_IMODE(status.st_mode))
            real.utime(pin, ns=(status.st_atime_ns, status.st_mtime_ns))
            store.count_copy(size)
        forget_content(store, status)


def forget_content(store: Store, status: os.stat_result) -> None:
    with suppress(FileNotFoundError):
        real.unlink(_record(store, status))
        real.unlink(f"{_record(store, status)}.pin")
