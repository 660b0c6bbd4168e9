"""Gives this process mounts of its own, in which the scratch tree lies over the real files.

Everything starts out read-only, so a folder that no overlay can cover is safe all the same.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpfix.verify.isolation import syscalls
from dpfix.verify.isolation.prefill import SmallCopies, entries_of, small_folders, with_parents
from dpfix.verify.isolation.syscalls import BIND, PRIVATE, RECURSIVE, mount
from dpfix.verify.isolation.tree import TREE_FOLDER, mark_as_prefilled

_DEVICES = ("/dev", "/proc", "/sys")
_SHARED_MEMORY = "/dev/shm"
_OPTIONS = "userxattr,volatile"
"""Unless it is volatile, the end of each run waits for the whole disk to be synced."""


def enter(folder: str, workspace: str, project: str, named: Iterable[str]) -> None:
    """Move this process, which must have one thread, into an overlay of the whole file system.

    `workspace` stays real. `named` are further paths that the script is likely to write to.
    """
    start, tree, root = os.getcwd(), f"{folder}/{TREE_FOLDER}", f"{folder}/root"
    was_writable = os.access(start, os.W_OK)
    likely = [start, project, tempfile.gettempdir(), os.path.expanduser("~"), *named]
    on_the_way = {step for path in likely for step in with_parents(os.path.realpath(path))}
    for step in sorted(on_the_way):
        _mirror_folder(tree, step)
    os.mkdir(root)
    is_privileged = _unshare_mounts()
    if not is_privileged:
        _copy_what_others_own(tree, project)
        _unshare_users()
    _Mounts(folder, project, on_the_way).build(workspace)
    mark_as_prefilled(tree)
    os.chroot(root)
    os.chdir(start)
    if not is_privileged:
        syscalls.drop_capabilities()
    if was_writable and not os.access(start, os.W_OK):
        raise OSError(errno.EROFS, f"no overlay can cover {start}")


def _unshare_mounts() -> bool:
    with suppress(PermissionError):
        syscalls.call("unshare", syscalls.NEW_MOUNTS)
        return True
    return False


def _unshare_users() -> None:
    """Enter a user namespace, in which only this user and one group are known."""
    user, group = os.geteuid(), os.getegid()
    syscalls.call("unshare", syscalls.NEW_USERS | syscalls.NEW_MOUNTS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _mirror_folder(tree: str, folder: str) -> None:
    if not os.path.isdir(tree + folder):
        os.makedirs(tree + folder)
        os.chmod(tree + folder, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)


def _copy_what_others_own(tree: str, project: str) -> None:
    """Copy files whose owner or group the namespace will not know: the kernel could not."""

    def is_foreign(path: str) -> bool:
        with suppress(OSError):
            status = os.lstat(path)
            is_own = (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())
            return not is_own and os.access(path, os.W_OK)
        return False

    copies = SmallCopies()
    for folder in small_folders(project):
        _mirror_folder(tree, folder)
        for entry in entries_of(folder):
            if is_foreign(entry.path):
                if entry.is_dir(follow_symlinks=False):
                    _mirror_folder(tree, entry.path)
                else:
                    copies.copy(entry, tree + entry.path)


class _Mounts:
    def __init__(self, folder: str, project: str, on_the_way: set[str]) -> None:
        self._folder, self._tree, self._root = folder, f"{folder}/{TREE_FOLDER}", f"{folder}/root"
        self._project, self._on_the_way = project, on_the_way
        self._forks = {str(parent) for point in _mount_points() for parent in Path(point).parents}
        """The folders that have a mount under them. An overlay would not show it."""

    def build(self, workspace: str) -> None:
        mount("", "/", flags=RECURSIVE | PRIVATE)
        self._show("/")
        self._cover("/")
        for path in _DEVICES:
            mount(path, self._root + path, flags=BIND | RECURSIVE)
        self._cover_shared_memory()
        for path in _sockets():
            with suppress(OSError):  # Through an overlay, nobody would be listening.
                mount(path, self._root + path, flags=BIND)
        mount(workspace, self._root + workspace, flags=BIND)

    def _show(self, path: str) -> None:
        mount(path, self._root + path, flags=BIND | RECURSIVE)
        syscalls.make_read_only(self._root + path)

    def _cover(self, folder: str) -> None:
        """Make a read-only folder writable through an overlay, where that can be done."""
        if folder not in self._forks:
            with suppress(OSError):
                _mirror_folder(self._tree, folder)
                self._overlay(folder, self._tree + folder, self._folder)
            return
        inner = {e.path for e in entries_of(folder) if e.is_dir(follow_symlinks=False)}
        inner |= {path for path in self._on_the_way if path != folder == os.path.dirname(path)}
        is_wanted = folder in self._on_the_way or Path(folder).is_relative_to(self._project)
        if is_wanted and os.access(folder, os.R_OK | os.W_OK):
            self._rebuild(folder)
        for path in sorted(inner.difference(_DEVICES)):
            self._cover(path)

    def _rebuild(self, folder: str) -> None:
        """Replace a folder with the tree's own, which has the real entries copied or mounted."""
        copies, mounted = SmallCopies(), []
        for entry in entries_of(folder):
            own = self._tree + entry.path
            with suppress(OSError):
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), own)
                elif entry.is_dir():
                    _mirror_folder(self._tree, entry.path)
                    mounted.append(entry.path)
                elif not copies.copy(entry, own):
                    _stand_in(entry, own)
                    mounted.append(entry.path)
        mount(self._tree + folder, self._root + folder, flags=BIND)
        for path in mounted:
            with suppress(FileNotFoundError):
                self._show(path)

    def _overlay(self, folder: str, upper: str, home: str) -> None:
        layers = {"lowerdir": folder, "upperdir": upper, "workdir": tempfile.mkdtemp(dir=home)}
        options = [name + "=" + re.sub(r"([\\,:])", r"\\\1", path) for name, path in layers.items()]
        mount("overlay", self._root + folder, "overlay", 0, ",".join([*options, _OPTIONS]))

    def _cover_shared_memory(self) -> None:
        """Overlay /dev/shm with memory, because loaders pass their batches through it."""
        memory = f"{self._folder}/memory"
        os.mkdir(memory)
        mount("tmpfs", memory, "tmpfs")
        _mirror_folder(memory, _SHARED_MEMORY)
        self._overlay(_SHARED_MEMORY, memory + _SHARED_MEMORY, memory)


def _stand_in(entry: os.DirEntry[str], path: str) -> None:
    """Make an empty file to mount a large one on. It passes for an unchanged copy."""
    status = entry.stat()
    with open(path, "wb") as file:
        file.truncate(status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _mount_points() -> list[str]:
    fields = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), f)) for f in fields]


def _sockets() -> set[str]:
    table = os.fsdecode(Path("/proc/net/unix").read_bytes())
    paths = map(os.path.realpath, re.findall(r" (/.*)$", table, re.MULTILINE))
    return {path for path in paths if _is_socket(path)}


def _is_socket(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    return False


def allow_folder_renames() -> None:
    """Make `os.rename` copy a folder that an overlay refuses to rename, as `mv` does."""

    def copying(real: Any) -> Any:
        def rename(src: Any, dst: Any, **options: Any) -> None:
            try:
                real(src, dst, **options)
            except OSError as error:
                if error.errno != errno.EXDEV or options:
                    raise
                if os.path.isdir(src) and not os.path.islink(src):
                    with suppress(FileNotFoundError):
                        os.rmdir(dst)
                    shutil.copytree(src, dst, symlinks=True)
                    shutil.rmtree(src)
                else:  # Two overlays can lie on one real disk.
                    shutil.copy2(src, dst, follow_symlinks=False)
                    os.unlink(src)

        return rename

    os.rename, os.replace = copying(os.rename), copying(os.replace)
