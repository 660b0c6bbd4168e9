"""Reading and writing files."""

import os
import stat
from pathlib import Path

from dpfix.source.documents import Document
from dpfix.source.drafts import drafted
from dpfix.source.encodings import decode
from dpfix.source.errors import SourceError
from dpfix.source.limits import MAX_CODE_SIZE, MAX_NOTEBOOK_SIZE, too_large
from dpfix.source.written_modules import module_paths, stored_path, written_name


def read_document(path: Path) -> Document:
    return document_from(path, _read(stored_path(path)))


def modules_in(path: Path, data: bytes | None = None) -> list[Path]:
    """The paths under which a file is analysed. Only a notebook can have several."""
    if path.suffix != ".ipynb":
        return [path]
    try:
        data = _read(path) if data is None else data
        is_writing = b"%%writefile" in data or b"%%file" in data
        return module_paths(path, document_from(path, data).written_names if is_writing else ())
    except SourceError:  # reading it as one module will tell why
        return [path]


def document_from(path: Path, data: bytes) -> Document:
    """Decodes `data` as the kind of file that `path` names."""
    stored = stored_path(path)
    _check_size(stored, len(data))
    if stored.suffix != ".ipynb":
        return Document(*decode(data))

    from dpfix.source.notebooks import Notebook

    notebook = Notebook(*decode(data), written_name(path))
    if len(notebook.text) > MAX_CODE_SIZE:
        raise SourceError(f"its code is {too_large(MAX_CODE_SIZE)}")
    return notebook


def write_atomically(path: Path, data: bytes) -> None:
    """Writes all or nothing, and changes only the file's content."""
    path = Path(os.path.realpath(path))
    try:
        with drafted(path, data) as draft:
            draft.install()
    except OSError as error:
        raise SourceError(f"not written: {error.strerror}") from None


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SourceError("not a regular file; `-` reads standard input")
        _check_size(path, status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"cannot be read: {error.strerror}") from None


def _check_size(path: Path, size: int) -> None:
    limit = MAX_NOTEBOOK_SIZE if path.suffix == ".ipynb" else MAX_CODE_SIZE
    if size > limit:
        raise SourceError(too_large(limit))
