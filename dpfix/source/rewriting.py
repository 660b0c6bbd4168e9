"""Writes files, all or none, and keeps their owners, access rights, attributes and links."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dpfix.source.errors import SourceError


@dataclass(frozen=True)
class Rewrite:
    path: Path
    """A real path, with no link in it."""
    old: bytes | None
    """None for a file that does not exist yet."""
    new: bytes


@dataclass(frozen=True)
class _Draft:
    """A temporary file that holds new content, beside the file that it is meant for."""

    path: Path
    target: Path
    can_replace: bool
    """Whether it can take the target's place with nothing lost."""

    def install(self) -> None:
        if self.can_replace:
            self.path.replace(self.target)
        else:
            _overwrite(self.target, self.path.read_bytes())


def write_atomically(path: Path, data: bytes) -> None:
    """Give one file new content, or leave it as it is and raise `SourceError`."""
    try:
        with _drafted(Path(os.path.realpath(path)), data) as draft:
            draft.install()
    except OSError as error:
        raise SourceError(f"{path}: not written: {error.strerror}") from None


def rewrite_together(files: Sequence[Rewrite]) -> dict[Path, str]:
    """Write all the files or none, unless someone has edited one meanwhile.

    Return the problems by path: first the cause, then any file that was not put back. All new and
    old content is on disk before the first file is replaced, so that a full disk cannot stop the
    work halfway, or its undoing.
    """
    files = [file for file in files if not _is_done_through_a_link(file)]
    drafts: dict[Path, _Draft] = {}
    backups: dict[Path, _Draft] = {}
    begun: list[Rewrite] = []
    with ExitStack() as temporary:
        try:
            for file in files:
                _require_unchanged(file)
                drafts[file.path] = temporary.enter_context(_drafted(file.path, file.new))
                if len(files) > 1 and file.old is not None:
                    backups[file.path] = temporary.enter_context(_drafted(file.path, file.old))
            for file in files:
                if not _is_done_through_a_link(file):
                    _require_unchanged(file)
                    begun.append(file)
                    drafts[file.path].install()
        except OSError as error:
            replaced = [other for other in begun if other is not file]
            return {file.path: f"not written: {error.strerror}"} | _undo(replaced, backups)
        except BaseException:  # such as Ctrl-C
            _undo(begun, backups)
            raise
    return {}


def _is_done_through_a_link(file: Rewrite) -> bool:
    """Tell whether the file has its new content already, as a hard link to another target."""
    try:
        return file.path.stat().st_nlink > 1 and file.path.read_bytes() == file.new
    except OSError:
        return False


def _require_unchanged(file: Rewrite) -> None:
    if file.old is None:
        if os.path.lexists(file.path):
            raise OSError(errno.EEXIST, "a file of that name is in the way")
    elif file.path.read_bytes() != file.old:
        raise OSError(errno.ESTALE, "it changed while dpfix ran")


def _undo(files: Sequence[Rewrite], backups: dict[Path, _Draft]) -> dict[Path, str]:
    """Restore the files, and return the problem with each that could not be restored."""
    problems = {}
    for file in files:
        if file.old is None:
            with suppress(OSError):
                if file.path.read_bytes() == file.new:
                    file.path.unlink()
        elif file.path in backups and (problem := _put_back(file, backups[file.path])):
            problems[file.path] = problem
    return problems


def _put_back(file: Rewrite, backup: _Draft) -> str | None:
    try:
        content = file.path.read_bytes()
        if content == file.new:
            backup.install()
        if content in (file.old, file.new):
            return None
        why = "it has changed since"
    except OSError as error:
        why = str(error.strerror)
    problem = f"holds part of a fix, and was not put back: {why}"
    with suppress(OSError):
        kept = backup.path.rename(backup.path.with_suffix(".orig"))
        return f"{problem}; its old content is beside it, in {kept.name}"
    return problem


@contextmanager
def _drafted(target: Path, data: bytes) -> Iterator[_Draft]:
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    path = target.with_name(f".dpfix-{os.urandom(8).hex()}.tmp")
    try:
        # It is private until it has the target's rights.
        path.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        _write_into(path, data)
        can_replace = not target.exists() or (
            _copy_metadata(target, path) and target.stat().st_nlink == 1
        )
        yield _Draft(path, target, can_replace)
    finally:
        with suppress(OSError):
            path.unlink()


def _copy_metadata(original: Path, copy: Path) -> bool:
    """Copy owner, attributes and mode. Return False if that fails, as for another user's file."""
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
    """Read a file's extended attributes, which include its ACL."""
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def _overwrite(path: Path, data: bytes) -> None:
    """Write into the file itself, and keep its old content beside it until that is done."""
    old = path.read_bytes()
    with _drafted(path, old) as spare:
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
