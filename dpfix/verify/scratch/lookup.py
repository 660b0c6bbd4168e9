"""Finds what a path means in the view, one name at a time as the kernel would."""

from __future__ import annotations

import errno
import os
import stat
import sys
from dataclasses import dataclass

from dpfix.verify.scratch import real
from dpfix.verify.scratch.store import DELETED, ORIGIN, OWN_STATUS, Store

if sys.platform == "darwin":
    import fcntl

_MOST_LINKS = 40
_MOST_REMEMBERED_FOLDERS = 50_000
# Their links lead to open files and pipes, and only the kernel can follow them.
_KERNEL_FOLDERS = ("/proc", "/dev/fd")


@dataclass
class Entry:
    """A name in a folder of the view. It need not exist."""

    path: str
    """Absolute, and free of links."""
    parent: Entry | None
    kind: int = 0
    """One of `stat.S_IF*`, or 0 if there is nothing."""
    origin: str | None = None
    """The real entry that shows here. It differs from `path` inside a renamed folder."""
    scratch: str | None = None
    """The entry in the scratch place. A folder can have both."""
    is_real: bool = False
    """Outside the view: changes go to the disk."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR

    @property
    def location(self) -> str:
        """The path on disk that has this entry's mode and owner."""
        if self.scratch and self.origin:
            own_status = real.access(f"{self.scratch}/{OWN_STATUS}", os.F_OK)
            return self.scratch if own_status else self.origin
        return self.scratch or self.origin or self.path


class Lookup:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._root = Entry("/", None, stat.S_IFDIR, "/", store.files)
        self._remembered: tuple[int, dict[str, Entry]] = (-1, {})
        self._descriptors: dict[int, tuple[str, os.stat_result]] = {}

    def existing(self, path: str, dir_fd: int | None = None, follow: bool = True) -> Entry:
        """For reading. It remembers folders, so that a data set's file costs one `lstat`."""
        head, _, name = self._absolute(path, dir_fd).rpartition("/")
        changes, folders = self._remembered
        if changes != self.store.changes or len(folders) > _MOST_REMEMBERED_FOLDERS:
            changes, folders = self._remembered = (self.store.changes, {})
        folder = folders.get(head)
        if folder is None:
            folder = self._walk(self._root, f"{head}/.", follow=True)
            if not folder.is_real:
                folders[head] = folder
        entry = self._walk(folder, name or ".", follow)
        if not entry.kind:
            raise real.error(errno.ENOENT)
        return entry

    def find(self, path: str, dir_fd: int | None = None, follow: bool = True) -> Entry:
        """For changing. The last name may be missing, and slashes after it are ignored."""
        return self._walk(self._root, self._absolute(path, dir_fd).rstrip("/"), follow)

    def _absolute(self, path: str, dir_fd: int | None) -> str:
        if not path:
            raise real.error(errno.ENOENT)
        if path[0] == "/":
            return path
        return f"{self.working_folder() if dir_fd is None else self.path_of(dir_fd)}/{path}"

    def _walk(self, entry: Entry, path: str, follow: bool) -> Entry:
        names = path.split("/")[::-1]
        links = 0
        while names:
            name = names.pop()
            if not entry.is_folder:
                raise real.error(errno.ENOTDIR if entry.kind else errno.ENOENT)
            if name in ("", "."):
                continue
            if name == "..":
                entry = entry.parent or entry
                continue
            if entry.path.startswith(_KERNEL_FOLDERS) and entry.is_real:
                return _left_to_the_kernel("/".join([entry.path, name, *names[::-1]]), follow)
            folder, entry = entry, self.child(entry, name)
            if entry.kind == stat.S_IFLNK and (follow or names):
                links += 1
                if links > _MOST_LINKS:
                    raise real.error(errno.ELOOP)
                target = real.readlink(entry.location)
                names += target.split("/")[::-1]
                entry = self._root if target.startswith("/") else folder
        return entry

    def child(self, folder: Entry, name: str) -> Entry:
        path = _join(folder.path, name)
        origin = _join(folder.origin, name) if folder.origin else None
        if folder.is_real or (origin == path and self.store.is_real(path)):
            return Entry(path, folder, _kind(path), path, is_real=True)
        if folder.scratch:
            scratch = f"{folder.scratch}/{name}"
            kind = _kind(scratch)
            if kind:
                origin = real.link_target(f"{scratch}/{ORIGIN}") if kind == stat.S_IFDIR else None
                return Entry(path, folder, kind, origin, scratch)
            if origin and real.access(f"{folder.scratch}/{DELETED}/{name}", os.F_OK):
                origin = None
        kind = _kind(origin) if origin else 0
        return Entry(path, folder, kind, origin if kind else None)

    def working_folder(self) -> str:
        return self._in_view(real.getcwd())

    def remember(self, descriptor: int, entry: Entry) -> None:
        """The kernel knows only where a file is on disk, and a renamed one is somewhere else."""
        self._descriptors[descriptor] = (entry.path, os.fstat(descriptor))

    def forget(self, descriptor: int) -> None:
        self._descriptors.pop(descriptor, None)

    def path_of(self, descriptor: int) -> str:
        status = os.fstat(descriptor)
        known = self._descriptors.get(descriptor)
        if known and os.path.samestat(known[1], status):
            return known[0]
        return self._in_view(path_on_disk(descriptor))

    def _in_view(self, path: str) -> str:
        if f"{path}/".startswith(f"{self.store.files}/"):
            return path[len(self.store.files) :] or "/"
        return path


def path_on_disk(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return real.readlink(f"/proc/self/fd/{descriptor}")


def _left_to_the_kernel(path: str, follow: bool) -> Entry:
    try:
        kind = stat.S_IFMT(real.stat(path, follow_symlinks=follow).st_mode) or stat.S_IFREG
    except FileNotFoundError:
        kind = 0
    return Entry(path, None, kind, path, is_real=True)


def _kind(path: str) -> int:
    try:
        return stat.S_IFMT(real.lstat(path).st_mode)
    except FileNotFoundError:
        return 0


def _join(folder: str, name: str) -> str:
    return f"/{name}" if folder == "/" else f"{folder}/{name}"
