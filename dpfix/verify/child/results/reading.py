"""Reads the files that a run wrote, each by what its first bytes say that it is."""

from __future__ import annotations

import gzip
import hashlib
import os
import shutil
import sqlite3
import struct
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from dpfix.verify.child.results import unpickling
from dpfix.verify.child.results.flattening import flatten
from dpfix.verify.results import CUT_OFF, TextLine, WrittenFile

_LONGEST_TEXT = 2**26
_TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def read_file(path: str) -> WrittenFile:
    if os.path.islink(path):
        found = _lines([f"a link to {os.path.basename(os.readlink(path))}"])
    else:
        try:
            found = _read(path)
        except Exception:  # No library here reads it, or it is not what it seems.
            found = WrittenFile(digest=_digest(path))
    if cut := [key for key, value in found.values.items() if value == CUT_OFF]:
        found.values.update(dict.fromkeys(cut, CUT_OFF + _digest(path)))
    found.time = os.lstat(path).st_mtime_ns
    return found


def _read(path: str) -> WrittenFile:
    with open(path, "rb") as file:
        start = file.read(4096)
    for offset, signature, reader in _FORMATS:
        if start.startswith(signature, offset):
            return reader(path)
    if b"\0" in start or os.path.getsize(path) > _LONGEST_TEXT:
        raise ValueError("not text")
    return _lines(Path(path).read_bytes().decode(errors="surrogateescape").split("\n"))


def _lines(texts: Any) -> WrittenFile:
    return WrittenFile(lines=[TextLine(text) for text in texts])


def _values(data: Any) -> WrittenFile:
    return WrittenFile(values=flatten(data))


def _digest(path: str) -> str:
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _archive(path: str) -> WrittenFile:
    with zipfile.ZipFile(path) as archive:
        names = {os.path.basename(name) for name in archive.namelist()}
        if "constants.pkl" in names:
            return _values(torch.jit.load(path, "cpu").state_dict())  # type: ignore[no-untyped-call]
        if "data.pkl" in names:
            return _values(unpickling.load_checkpoint(path, mmap=True))
        return _members(((name, archive.open(name)) for name in archive.namelist()), path)


def _tar(path: str) -> WrittenFile:
    with tarfile.open(path) as archive:
        files = sorted((member for member in archive if member.isfile()), key=lambda m: m.name)
        return _members(((member.name, archive.extractfile(member)) for member in files), path)


def _members(streams: Iterator[tuple[str, Any]], path: str) -> WrittenFile:
    whole = WrittenFile()
    for name, stream in streams:
        if not name.endswith(("/", ".py")):
            part = _unpacked(stream, path)
            whole.lines += part.lines
            whole.values.update({f"{name}.{key}": item for key, item in part.values.items()})
            whole.digest += part.digest
    return whole


def _unpacked(stream: Any, beside: str) -> WrittenFile:
    with stream, tempfile.NamedTemporaryFile(dir=os.path.dirname(beside)) as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return read_file(copy.name)


def _pickles(path: str) -> WrittenFile:
    found = []
    with open(path, "rb") as file:
        if _TORCH_MAGIC in file.peek(32)[:32]:
            return _values(unpickling.load_checkpoint(path))
        while file.peek(1):
            found.append(unpickling.load(file))
    return _values(found[0] if len(found) == 1 else found)


def _array(path: str) -> WrittenFile:
    numpy = import_module("numpy")
    with suppress(ValueError):
        return _values(numpy.load(path))
    with open(path, "rb") as file:  # It holds objects, as a pickle after one line of header.
        file.readline()
        return _values(unpickling.load(file))


def _image(path: str) -> WrittenFile:
    """Read an image at a small size, so that a line which moves by a pixel changes little."""
    with import_module("PIL.Image").open(path) as image:
        size, small = image.size, image.convert("RGB").resize((64, 64)).tobytes()
    pixels = torch.tensor(list(small), dtype=torch.float32)
    return _values({"size": str(size), "pixels": pixels - pixels.median()})


def _events(path: str) -> WrittenFile:
    """Read TensorBoard's scalars, as a line each."""
    package = "tensorboard.compat" if find_spec("tensorboard") else "tensorboardX"
    proto = import_module(f"{package}.proto.event_pb2")
    scalars = []
    for record in _records(Path(path).read_bytes()):
        event = proto.Event.FromString(record)
        for value in event.summary.value:
            numbers = [value.simple_value] if value.HasField("simple_value") else []
            numbers += [*value.tensor.float_val, *value.tensor.double_val]
            shown = " ".join(f"{number:.6e}" for number in numbers)
            scalars.append((value.tag, f"{value.tag} at step {event.step}: {shown}"))
    return _lines(text for _, text in sorted(scalars, key=lambda scalar: scalar[0]))


def _records(data: bytes) -> Iterator[bytes]:
    """Split a TFRecord file. Each record has a length and a checksum before it, and one after."""
    offset = 0
    while offset + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        yield data[offset + 12 : offset + 12 + length]
        offset += length + 16


def _database(path: str) -> WrittenFile:
    with closing(sqlite3.connect(path)) as database:
        return _lines(database.iterdump())


def _hdf5(path: str) -> WrittenFile:
    found: dict[str, Any] = {}
    with import_module("h5py").File(path, "r") as file:
        file.visititems(
            lambda n, item: found.update({n: item[()]} if hasattr(item, "shape") else {})
        )
    return _values(found)


_FORMATS: list[tuple[int, bytes | tuple[bytes, ...], Callable[[str], WrittenFile]]] = [
    (0, b"PK\3\4", _archive),
    (257, b"ustar", _tar),
    (0, b"\x93NUMPY", _array),
    (4, b"\0\0\0\0{", lambda p: _values(import_module("safetensors.torch").load_file(p))),
    (0, (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"), _pickles),
    (0, b"\x1f\x8b", lambda path: _unpacked(gzip.open(path), path)),  # noqa: SIM115
    (0, (b"\x89PNG", b"\xff\xd8\xff", b"GIF8"), _image),
    (23, b"brain.Event", _events),
    (0, b"SQLite format 3", _database),
    (0, b"\x89HDF", _hdf5),
    (0, b"PAR1", lambda p: _values(import_module("pyarrow.parquet").read_table(p).to_pydict())),
]
