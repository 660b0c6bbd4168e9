"""Makes, removes and renames entries of the view, refusing what the OS would refuse."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dpfix.verify.scratch import copies, real, temporary
from dpfix.verify.scratch.listing import names_in
from dpfix.verify.scratch.lookup import Entry, Lookup
from dpfix.verify.scratch.store import DELETED, ORIGIN, OWN_STATUS, Store

_UNLINKING_A_FOLDER = errno.EISDIR if sys.platform == "linux" else errno.EPERM


def require_writable(entry: Entry | None) -> None:
    assert entry
    if not real.access(entry.location, os.W_OK):
        read_only = real.file_system_status(entry.location).f_flag & os.ST_RDONLY
        raise real.error(errno.EROFS if read_only else errno.EACCES)


def is_new_temporary(store: Store, entry: Entry) -> bool:
    folder = entry.parent
    in_temporary_folder = folder and folder.path == folder.origin == store.temporary_folder
    return bool(in_temporary_folder and not entry.kind and not real.status(entry.path))


@contextmanager
def on_disk(store: Store, entry: Entry) -> Iterator[str]:
    """The path for a call that may make, replace or remove an entry that is real, or will be."""
    if not entry.is_real:
        with temporary.making(store, entry.path):
            yield entry.path
        return
    try:
        yield entry.path
    finally:
        is_noted = os.path.dirname(entry.path) == store.temporary_folder
        if is_noted and not store.is_always_real(entry.path):
            temporary.refresh_note(store, entry.path)


@contextmanager
def creating(store: Store, entry: Entry) -> Iterator[str]:
    """The path at which to make an entry that must not exist yet."""
    if entry.kind:
        raise real.error(errno.EEXIST)
    if entry.is_real or is_new_temporary(store, entry):
        with on_disk(store, entry) as path:
            yield path
    else:
        require_writable(entry.parent)
        yield copies.place_for(store, entry)


def find_for_new_file(lookup: Lookup, path: str, dir_fd: int | None) -> Entry:
    entry = lookup.find(path, dir_fd, follow=False)
    if path.endswith("/") and not entry.kind:
        raise real.error(errno.ENOENT)
    return entry


def remove_file(lookup: Lookup, path: str, dir_fd: int | None) -> None:
    entry = lookup.find(path, dir_fd, follow=False)
    if not entry.kind:
        raise real.error(errno.ENOENT)
    if entry.is_folder:
        raise real.error(_UNLINKING_A_FOLDER)
    if path.endswith("/"):
        raise real.error(errno.ENOTDIR)
    if entry.is_real:
        with on_disk(lookup.store, entry) as location:
            real.unlink(location)
        return
    require_writable(entry.parent)
    _hide_real_entry(lookup.store, entry)
    if entry.scratch:
        real.unlink(entry.scratch)


def remove_folder(lookup: Lookup, path: str, dir_fd: int | None) -> None:
    entry = lookup.find(path, dir_fd, follow=False)
    if not entry.kind:
        raise real.error(errno.ENOENT)
    if _last_name(path) in (".", ".."):
        raise real.error(errno.EINVAL if _last_name(path) == "." else errno.ENOTEMPTY)
    if entry.is_real:
        with on_disk(lookup.store, entry) as location:
            real.rmdir(location)
        return
    if names_in(entry):
        raise real.error(errno.ENOTEMPTY)
    require_writable(entry.parent)
    _discard_empty_folder(lookup.store, entry)


def rename(
    lookup: Lookup, old: str, new: str, old_dir_fd: int | None, new_dir_fd: int | None
) -> None:
    store = lookup.store
    source = lookup.find(old, old_dir_fd, follow=False)
    target = lookup.find(new, new_dir_fd, follow=False)
    if {_last_name(old), _last_name(new)} & {"", ".", ".."}:
        raise real.error(errno.EBUSY)
    if not source.kind:
        raise real.error(errno.ENOENT)
    if source.path.startswith(f"{target.path}/"):
        raise real.error(errno.ENOTEMPTY)
    if not source.is_folder and (old.endswith("/") or new.endswith("/")):
        raise real.error(errno.ENOTDIR)
    if target.kind and os.path.samestat(real.lstat(source.location), real.lstat(target.location)):
        return
    _require_replaceable(source, target)

    if source.is_real:
        with on_disk(store, source) as location:
            _move(store, location, target, may_be_temporary=True)
        return
    working_folder = None
    with suppress(FileNotFoundError):
        working_folder = lookup.working_folder()
    if target.is_real:
        make_self_contained(lookup, source)
    location = copies.bring_in(store, source)
    _hide_real_entry(store, source)
    _move(store, location, target, may_be_temporary=False)
    if working_folder and f"{working_folder}/".startswith(f"{source.path}/"):
        enter(lookup, lookup.find(target.path + working_folder[len(source.path) :]))


def _require_replaceable(source: Entry, target: Entry) -> None:
    if target.path.startswith(f"{source.path}/"):
        raise real.error(errno.EINVAL)
    if target.kind and source.is_folder != target.is_folder:
        raise real.error(errno.ENOTDIR if source.is_folder else errno.EISDIR)
    if target.is_folder and names_in(target):
        raise real.error(errno.ENOTEMPTY)
    for entry in (source, target):
        if not entry.is_real:
            require_writable(entry.parent)


def _move(store: Store, location: str, target: Entry, may_be_temporary: bool) -> None:
    if target.is_real or (may_be_temporary and is_new_temporary(store, target)):
        with on_disk(store, target) as path:
            real.rename(location, path)
        return
    if target.is_folder:
        _discard_empty_folder(store, target)
    real.rename(location, copies.place_for(store, target))


def link(lookup: Lookup, source: Entry, target: Entry) -> None:
    store = lookup.store
    if target.kind:
        raise real.error(errno.EEXIST)
    if source.is_folder:
        raise real.error(errno.EPERM)
    # Never a link to the user's own file: writes would reach it.
    location = source.path if source.is_real else copies.bring_in(store, source)
    with creating(store, target) as path:
        if not source.is_real and not path.startswith(f"{store.files}/"):
            make_self_contained(lookup, source)
        real.link(location, path, follow_symlinks=False)


def enter(lookup: Lookup, folder: Entry) -> None:
    real.chdir(working_location(lookup.store, folder))


def working_location(store: Store, folder: Entry) -> str:
    """The folder on disk to work in. The real one is best, as other programs find its files."""
    if not folder.is_folder:
        raise real.error(errno.ENOTDIR if folder.kind else errno.ENOENT)
    return folder.path if folder.origin == folder.path else copies.bring_in(store, folder)


def make_self_contained(lookup: Lookup, entry: Entry) -> None:
    """Copies whatever the entry still takes from real files, before it leaves the view."""
    scratch = copies.bring_in(lookup.store, entry)
    if entry.kind == stat.S_IFREG:
        copies.fill(lookup.store, real.lstat(scratch))
    elif entry.is_folder:
        for name in names_in(entry):
            make_self_contained(lookup, lookup.child(entry, name))
        _remove_marks(entry)


def _hide_real_entry(store: Store, entry: Entry) -> None:
    folder = entry.parent
    assert folder
    if folder.origin and real.status(f"{folder.origin}/{entry.name}"):
        scratch = copies.bring_in(store, folder)
        real.touch(f"{scratch}/{DELETED}/{entry.name}")
        real.utime(scratch)


def _discard_empty_folder(store: Store, folder: Entry) -> None:
    _hide_real_entry(store, folder)
    if folder.scratch:
        _remove_marks(folder)
        real.rmdir(folder.scratch)


def _remove_marks(folder: Entry) -> None:
    if not (folder.origin and folder.scratch):
        return
    mode = stat.S_IMODE(real.lstat(folder.location).st_mode)
    real.chmod(folder.scratch, stat.S_IRWXU)
    real.unlink(f"{folder.scratch}/{ORIGIN}")
    for name in real.listdir(f"{folder.scratch}/{DELETED}"):
        real.unlink(f"{folder.scratch}/{DELETED}/{name}")
    real.rmdir(f"{folder.scratch}/{DELETED}")
    with suppress(FileNotFoundError):
        real.unlink(f"{folder.scratch}/{OWN_STATUS}")
    real.chmod(folder.scratch, mode)
    folder.origin = None


def _last_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
