"""Reads and decodes Python files and notebooks."""

import re
import stat
import tokenize
from pathlib import Path

from dpfix.source.documents import Document
from dpfix.source.errors import SourceError
from dpfix.source.notebooks import Notebook
from dpfix.source.written_modules import module_paths, stored_path, written_name

MEGABYTE = 1_000_000
MAX_CODE_SIZE = 10 * MEGABYTE
MAX_NOTEBOOK_SIZE = 200 * MEGABYTE
"""Outputs make notebooks large. Their code is still held to `MAX_CODE_SIZE`."""

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)?")


def read_document(path: Path) -> Document:
    return document_from(path, _read(stored_path(path)))


def modules_in(path: Path, data: bytes | None = None) -> list[Path]:
    """List the paths under which a file is analysed. Only a notebook can have several."""
    if path.suffix != ".ipynb":
        return [path]
    try:
        data = _read(path) if data is None else data
        is_writing = b"%%writefile" in data or b"%%file" in data
        return module_paths(path, Notebook(*decode(data)).written_names if is_writing else ())
    except SourceError:  # reading it as one module will tell why
        return [path]


def document_from(path: Path, data: bytes) -> Document:
    """Decode `data` as the kind of file that `path` names."""
    stored = stored_path(path)
    _check_size(stored, len(data))
    if stored.suffix != ".ipynb":
        return Document(*decode(data))
    notebook = Notebook(*decode(data), written_name(path))
    if len(notebook.text) > MAX_CODE_SIZE:
        raise SourceError(f"its code is {_too_large(MAX_CODE_SIZE)}")
    return notebook


def decode(data: bytes) -> tuple[str, str]:
    """Decode as Python does. Return the text, with any BOM, and the codec that restores `data`."""
    try:
        lines = (line[0] for line in _LINE.finditer(data))
        codec, _ = tokenize.detect_encoding(lines.__next__)
        codec = codec.removesuffix("-sig")
        text = data.decode(codec)
        if text.encode(codec) == data:
            return text, codec
        cause = f"its encoding, {codec}, would not write its bytes back unchanged"
    except (LookupError, SyntaxError, UnicodeError) as error:
        cause = f"it is neither UTF-8 nor in an encoding that it declares ({error})"
    raise SourceError(f"{cause}; save it as UTF-8")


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
        raise SourceError(_too_large(limit))


def _too_large(limit: int) -> str:
    return f"too large (the limit is {limit // MEGABYTE} MB)"
