"""Opens files of the view."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from dpfix.verify.scratch import changes, copies, real
from dpfix.verify.scratch.lookup import Entry, Lookup
from dpfix.verify.scratch.store import Store

CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NAMELESS = getattr(os, "O_TMPFILE", 0)


def open_descriptor(
    lookup: Lookup, path: str, flags: int, mode: int = 0o666, dir_fd: int | None = None
) -> int:
    follow = not flags & os.O_NOFOLLOW
    if not flags & CHANGING:
        entry = lookup.existing(path, dir_fd, follow)
        descriptor = real.open_descriptor(copies.content_of(lookup.store, entry), flags)
        if entry.origin == entry.path:
            lookup.forget(descriptor)
        else:
            lookup.remember(descriptor, entry)
        return descriptor

    must_be_new = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    with lookup.store.changing():
        if path.endswith("/") and flags & os.O_CREAT:
            lookup.find(path, dir_fd, follow=False)
            raise real.error(errno.EISDIR)
        entry = lookup.find(path, dir_fd, follow and not must_be_new)
        if flags & os.O_CREAT and (must_be_new or not entry.kind):
            return _create(lookup.store, entry, flags, mode)
        if not entry.kind:
            raise real.error(errno.ENOENT)
        if path.endswith("/") and not entry.is_folder:
            raise real.error(errno.ENOTDIR)
        if not entry.is_real and entry.kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return _open_existing(lookup.store, entry, flags, mode)
    # Outside the lock, because opening a pipe waits for its other end.
    return real.open_descriptor(entry.location, flags & ~os.O_CREAT, mode)


def _create(store: Store, entry: Entry, flags: int, mode: int) -> int:
    # O_EXCL, so as never to empty a temporary file that another program has just made.
    with changes.creating(store, entry) as location:
        return real.open_descriptor(location, flags | os.O_EXCL, mode)


def _open_existing(store: Store, entry: Entry, flags: int, mode: int) -> int:
    if entry.kind == stat.S_IFLNK:
        raise real.error(errno.ELOOP)
    if entry.is_folder and not (_NAMELESS and flags & _NAMELESS == _NAMELESS):
        raise real.error(errno.EISDIR)
    if flags & CHANGING != os.O_CREAT:
        changes.require_writable(entry)
    scratch = copies.bring_in(store, entry)
    only_appends = flags & os.O_APPEND and flags & os.O_WRONLY
    if not flags & os.O_TRUNC and not (only_appends and copies.is_costly(store, entry)):
        copies.fill(store, real.lstat(scratch))
    descriptor = real.open_descriptor(scratch, flags, mode)
    if flags & os.O_TRUNC:
        copies.forget_content(store, os.fstat(descriptor))
    return descriptor


def costly_file(lookup: Lookup, path: str) -> Entry | None:
    """The entry, if it is a file that is too large to copy just because it might be changed."""
    with suppress(OSError), lookup.store.changing():
        entry = lookup.find(path)
        if not path.endswith("/") and copies.is_costly(lookup.store, entry):
            return entry
    return None
