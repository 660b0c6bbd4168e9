"""The functions of `os` that take a path, for the view."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dpfix.verify.scratch import changes, copies, listing, opening, real
from dpfix.verify.scratch.lookup import Entry, Lookup, path_on_disk
from dpfix.verify.scratch.replacing import Replacement

Function = Callable[..., Any]

_READ_STATUS = ("getxattr", "listxattr", "pathconf", "statvfs")
_CHANGE_STATUS = ("chflags", "chmod", "chown", "removexattr", "setxattr", "utime")
_CHANGE_STATUS_OF_LINK = ("lchflags", "lchmod", "lchown")
_CHANGE_STATUS_OF_DESCRIPTOR = ("fchmod", "fchown")
_MAKE = ("mkdir", "mkfifo", "mknod")


def replacements(lookup: Lookup) -> list[tuple[Any, Any]]:
    view = _Functions(lookup)
    own: dict[str, Function] = {
        "access": view.access,
        "chdir": view.chdir,
        "fchdir": lambda fd: view.chdir(fd if isinstance(fd, int) else fd.fileno()),
        "getcwd": lookup.working_folder,
        "getcwdb": lambda: os.fsencode(lookup.working_folder()),
        "link": view.link,
        "listdir": view.listdir,
        "lstat": view.lstat,
        "open": view.open,
        "readlink": view.readlink,
        "remove": view.remove,
        "rename": view.rename,
        "replace": view.rename,
        "rmdir": view.rmdir,
        "scandir": view.scandir,
        "stat": view.stat,
        "symlink": view.symlink,
        "truncate": view.truncate,
        "unlink": view.remove,
    }
    families: list[tuple[tuple[str, ...], Callable[[Function], Function]]] = [
        (_READ_STATUS, view.reading_status),
        (_CHANGE_STATUS + _CHANGE_STATUS_OF_DESCRIPTOR, view.changing_status),
        (_CHANGE_STATUS_OF_LINK, lambda original: view.changing_status(original, follow=False)),
        (_MAKE, view.making),
    ]
    for names, adapt in families:
        own.update({name: adapt(getattr(os, name)) for name in names if hasattr(os, name)})
    return [
        (getattr(os, name), Replacement(getattr(os, name), _naming_given_paths(name, function)))
        for name, function in own.items()
    ]


def _naming_given_paths(name: str, function: Function) -> Function:
    """Makes an error name the script's paths, and not those in the scratch place."""
    keys = ("src", "dst") if name in ("link", "rename", "replace", "symlink") else ("path",)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            given = {**dict(zip(keys, args)), **kwargs}
            for key, attribute in zip(keys, ("filename", "filename2")):
                if key in given:
                    setattr(error, attribute, _plain(given[key]))
            raise

    return call


def _plain(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


class _Functions:
    """The parameters have the names that they have in `os`."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup, self.store = lookup, lookup.store

    def _existing(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        if isinstance(path, int):
            path = self.lookup.path_of(path)
        return self.lookup.existing(os.fsdecode(path), dir_fd, follow)

    def stat(
        self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True
    ) -> os.stat_result:
        if isinstance(path, int):
            return real.stat(path)
        entry = self.lookup.existing(os.fsdecode(path), dir_fd, follow_symlinks)
        location = entry.location
        status = real.stat(location, follow_symlinks=follow_symlinks)
        if entry.scratch and location == entry.origin:
            # The import system lists a folder again only when this time has changed.
            return _with_later_mtime(status, real.stat(entry.scratch))
        return status

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> os.stat_result:
        return self.stat(os.fspath(path), dir_fd=dir_fd, follow_symlinks=False)

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **options: bool) -> bool:
        try:
            entry = self._existing(path, dir_fd, options.get("follow_symlinks", True))
        except OSError:
            return False
        return real.access(entry.location, mode, **options)

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> str | bytes:
        target = real.readlink(self._existing(path, dir_fd, follow=False).location)
        return os.fsencode(target) if isinstance(os.fspath(path), bytes) else target

    def listdir(self, path: Any = None) -> list[str] | list[bytes]:
        names = listing.names_in(self._existing("." if path is None else path))
        return [os.fsencode(name) for name in names] if isinstance(_plain(path), bytes) else names

    def scandir(self, path: Any = None) -> listing.Scan:
        given = "." if path is None else _plain(path)
        return listing.Scan(self._existing(given), given)

    def chdir(self, path: Any) -> None:
        with self.store.changing():
            changes.enter(self.lookup, self._existing(path))

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        return opening.open_descriptor(self.lookup, os.fsdecode(path), flags, mode, dir_fd)

    def truncate(self, path: Any, length: int) -> None:
        if isinstance(path, int):
            os.ftruncate(path, length)
            return
        descriptor = self.open(path, os.O_WRONLY | (0 if length else os.O_TRUNC))
        try:
            os.ftruncate(descriptor, length)
        finally:
            os.close(descriptor)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self.store.changing():
            changes.remove_file(self.lookup, os.fsdecode(path), dir_fd)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self.store.changing():
            changes.remove_folder(self.lookup, os.fsdecode(path), dir_fd)

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        with self.store.changing():
            changes.rename(self.lookup, os.fsdecode(src), os.fsdecode(dst), src_dir_fd, dst_dir_fd)

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        # Without a dir_fd, Python calls link(2), which on Linux does not follow a link.
        follow = follow_symlinks and (src_dir_fd, dst_dir_fd) != (None, None)
        with self.store.changing():
            source = self._existing(src, src_dir_fd, follow)
            target = changes.find_for_new_file(self.lookup, os.fsdecode(dst), dst_dir_fd)
            changes.link(self.lookup, source, target)

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with self.store.changing():
            entry = changes.find_for_new_file(self.lookup, os.fsdecode(dst), dir_fd)
            with changes.creating(self.store, entry) as location:
                real.symlink(src, location)

    def making(self, original: Function) -> Function:
        def make(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
            with self.store.changing():
                entry = self.lookup.find(os.fsdecode(path), dir_fd, follow=False)
                with changes.creating(self.store, entry) as location:
                    original(location, *args, **kwargs)

        return make

    def reading_status(self, original: Function) -> Function:
        def read(path: Any = ".", *args: Any, **kwargs: Any) -> Any:
            if not isinstance(path, int):
                follow = kwargs.get("follow_symlinks", True)
                path = self._existing("." if path is None else path, None, follow).location
            return original(path, *args, **kwargs)

        return read

    def changing_status(self, original: Function, follow: bool = True) -> Function:
        def change(*args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
            if not args:
                args = (kwargs.pop("fd") if "fd" in kwargs else kwargs.pop("path"),)
            path, *rest = args
            with self.store.changing():
                if isinstance(path, int):
                    self._change_descriptor(path, lambda fd: original(fd, *rest, **kwargs))
                    return
                entry = self._existing(path, dir_fd, kwargs.get("follow_symlinks", follow))
                own = entry.path if entry.is_real else copies.with_own_status(self.store, entry)
                original(own, *rest, **kwargs)

        return change

    def _change_descriptor(self, descriptor: int, change: Callable[[int], None]) -> None:
        """Even a descriptor that is open for reading could change a real file's mode."""
        status = os.fstat(descriptor)
        is_stored = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if not (is_stored and status.st_nlink) or self.store.is_real(path_on_disk(descriptor)):
            change(descriptor)
            return
        with suppress(FileNotFoundError):  # It has been deleted from the view.
            entry = self._existing(descriptor)
            own = real.open_descriptor(copies.with_own_status(self.store, entry), os.O_RDONLY)
            try:
                change(own)
            finally:
                os.close(own)


def _with_later_mtime(status: os.stat_result, other: os.stat_result) -> os.stat_result:
    if other.st_mtime_ns <= status.st_mtime_ns:
        return status
    fields = list(status)
    fields[stat.ST_MTIME] = other[stat.ST_MTIME]
    named = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
    named.update(st_mtime=other.st_mtime, st_mtime_ns=other.st_mtime_ns)
    for name in ("st_mode", "st_ino", "st_dev", "st_nlink", "st_uid", "st_gid", "st_size"):
        del named[name]  # They are among the fields.
    return os.stat_result(fields, named)
