"""Reading and writing files."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from dpfix.source.documents import Document
from dpfix.source.encodings import decode
from dpfix.source.errors import SourceError
from dpfix.source.limits import MAX_CODE_SIZE, MAX_NOTEBOOK_SIZE, too_large


def read_document(path: Path) -> Document:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SourceError("not a regular file; `-` reads standard input")
        _check_size(path, status.st_size)
        return document_from(path, path.read_bytes())
    except OSError as error:
        raise SourceError(f"cannot be read: {error.strerror}") from None


def document_from(path: Path, data: bytes) -> Document:
    """Decodes `data` as the kind of file that `path` names."""
    _check_size(path, len(data))
    if path.suffix != ".ipynb":
        return Document(*decode(data))

    from dpfix.source.notebooks import Notebook

    notebook = Notebook(*decode(data))
    if len(notebook.text) > MAX_CODE_SIZE:
        raise SourceError(f"its code is {too_large(MAX_CODE_SIZE)}")
    return notebook


def write_atomically(path: Path, data: bytes) -> None:
    """Writes all or nothing, keeping the file's mode and, where allowed, its owner."""
    path = Path(os.path.realpath(path))
    try:
        with drafted(path, data) as draft:
            draft.replace(path)
    except OSError as error:
        raise SourceError(f"not written: {error.strerror}") from None


@contextlib.contextmanager
def drafted(path: Path, data: bytes) -> Iterator[Path]:
    """A temporary file beside `path` that holds `data`, and is ready to take its place."""
    draft = path.with_name(f".dpfix-{os.urandom(8).hex()}.tmp")
    status = path.stat() if path.exists() else None
    if status and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    try:
        with draft.open("xb") as file:
            if status:
                _copy_access(status, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_access(status: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, status.st_uid, status.st_gid)
    path.chmod(stat.S_IMODE(status.st_mode))


def _check_size(path: Path, size: int) -> None:
    limit = MAX_NOTEBOOK_SIZE if path.suffix == ".ipynb" else MAX_CODE_SIZE
    if size > limit:
        raise SourceError(too_large(limit))
