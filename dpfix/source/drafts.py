"""Gives a file new content, and keeps all else: its owner, access rights, attributes and links."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Draft:
    """Content that is on disk beside the file it is meant for."""

    path: Path
    target: Path
    is_stand_in: bool
    """Whether it can take the target's place with nothing lost."""

    def install(self) -> None:
        if self.is_stand_in:
            self.path.replace(self.target)
        else:
            _overwrite(self.target, self.path.read_bytes())


@contextmanager
def drafted(target: Path, data: bytes) -> Iterator[Draft]:
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    path = target.with_name(f".dpfix-{os.urandom(8).hex()}.tmp")
    try:
        # It is private until it has the target's rights.
        path.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        _write_into(path, data)
        is_stand_in = not target.exists() or (
            _copy_metadata(target, path) and target.stat().st_nlink == 1
        )
        yield Draft(path, target, is_stand_in)
    finally:
        with suppress(OSError):
            path.unlink()


def _copy_metadata(original: Path, copy: Path) -> bool:
    """Tells whether all was copied. Only root can give a file to another user, for example."""
    if not hasattr(os, "listxattr"):  # outside Linux, Python cannot see ACLs
        return False
    try:
        status = original.stat()
        os.chown(copy, status.st_uid, status.st_gid)
        wanted, inherited = _attributes(original), _attributes(copy)
        for name in inherited.keys() - wanted.keys():  # such as the folder's default ACL
            os.removexattr(copy, name)
        for name, value in wanted.items() - inherited.items():
            os.setxattr(copy, name, value)
        copy.chmod(stat.S_IMODE(status.st_mode))
    except OSError:
        return False
    return True


def _attributes(path: Path) -> dict[str, bytes]:
    """Its extended attributes, which include its ACL."""
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def _overwrite(path: Path, data: bytes) -> None:
    """This takes more than one step, so the old content waits beside the file until it is done."""
    old = path.read_bytes()
    with drafted(path, old) as spare:
        kept = spare.path.rename(spare.path.with_suffix(".orig"))
    try:
        _write_into(path, data)
    except BaseException:  # a full disk, or Ctrl-C
        try:
            _write_into(path, old)
        except OSError as error:
            damage = f"{error.strerror}; it may be damaged, and its old content is in {kept.name}"
            raise OSError(error.errno, damage) from None
        kept.unlink()
        raise
    kept.unlink()


def _write_into(path: Path, data: bytes) -> None:
    # Truncating last keeps the file's blocks, so the old content fits again on a full disk.
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())
