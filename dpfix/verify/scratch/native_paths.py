"""Translates a path for code that opens files itself: a native library or another program."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from dpfix.verify.scratch import changes, copies, opening, real
from dpfix.verify.scratch.lookup import Entry, Lookup


class Access(Enum):
    READ = auto()
    REPLACE = auto()
    UPDATE = auto()


@contextmanager
def translated(lookup: Lookup, path: str, access: Access) -> Iterator[str]:
    """The path on disk to use for the length of one call."""
    store = lookup.store
    if access is Access.READ:
        yield _for_reading(lookup, path)
        return
    with store.changing():
        try:
            entry = lookup.find(path)
        except OSError:
            entry = None
        is_real = entry and (entry.is_real or changes.is_new_temporary(store, entry))
        location = _for_writing(lookup, path, entry, access) if entry and not is_real else None
    if entry and is_real:
        with changes.on_disk(store, entry) as location:
            # As given, if that means the same: a socket's path must be short.
            yield path if _is_same_place(path, location) else location
    else:
        yield location or _nowhere(lookup, path)


def _for_reading(lookup: Lookup, path: str) -> str:
    try:
        entry = lookup.existing(path)
    except OSError:
        # It may be no path at all, such as a URL or the bare name of a shared library.
        return _nowhere(lookup, path) if real.access(path, os.F_OK) else path
    if entry.is_folder and entry.origin == entry.path:
        location = entry.path
    else:
        location = copies.content_of(lookup.store, entry)
    return path if _leads_to(path, location) else location


def _for_writing(lookup: Lookup, path: str, entry: Entry, access: Access) -> str:
    if not entry.kind:
        changes.require_writable(entry.parent)
        return copies.place_for(lookup.store, entry)
    if entry.kind == stat.S_IFREG:
        is_own = entry.scratch and not copies.content_origin(
            lookup.store, real.lstat(entry.scratch)
        )
        flags = os.O_WRONLY if access is Access.UPDATE or is_own else os.O_WRONLY | os.O_TRUNC
        os.close(opening.open_descriptor(lookup, path, flags))
    elif not entry.is_folder:
        return entry.location
    return copies.bring_in(lookup.store, entry)


def _is_same_place(path: str, location: str) -> bool:
    folder, name = os.path.split(path)
    if real.status(location):
        return _leads_to(path, location)
    return location.endswith(f"/{name}") and _leads_to(folder or ".", os.path.dirname(location))


def _leads_to(path: str, location: str) -> bool:
    """Whether the kernel, too, finds `location` at `path`."""
    try:
        return os.path.samestat(real.stat(path), real.stat(location))
    except OSError:
        return False


def _nowhere(lookup: Lookup, path: str) -> str:
    """A path in a missing folder, so that the library raises its own kind of error."""
    return f"{lookup.store.folder}/missing/{os.path.basename(path)}"
