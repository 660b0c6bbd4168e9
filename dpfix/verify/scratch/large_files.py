"""A large file that is opened with "r+" is read in place, and copied only if it is written to."""

from __future__ import annotations

import io
import mmap
import os
import sys
from typing import Any
from weakref import WeakValueDictionary

from dpfix.verify.scratch import changes, copies, real
from dpfix.verify.scratch.lookup import Entry
from dpfix.verify.scratch.replacing import StandsFor
from dpfix.verify.scratch.store import Store

_RealMap = mmap.mmap
_CHUNK = 2**20
# Without it, Linux refuses a private map that is larger than its memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_uncopied: WeakValueDictionary[int, _CopiedOnWrite] = WeakValueDictionary()


def open_large(
    store: Store,
    entry: Entry,
    name: str | bytes,
    mode: str,
    buffering: int,
    *text_options: Any,
) -> Any:
    changes.require_writable(entry)
    mmap.mmap = _Map  # type: ignore[misc]
    raw = _CopiedOnWrite(store, entry, name, "a+" if "a" in mode else "r+")
    if buffering == 0:
        return raw
    buffered = io.BufferedRandom(raw, buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE)
    if "b" in mode:
        return buffered
    encoding, errors, newline = text_options
    text = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
    text.mode = mode  # type: ignore[misc]
    return text


class _CopiedOnWrite(io.FileIO):
    def __init__(self, store: Store, entry: Entry, name: str | bytes, mode: str) -> None:
        assert entry.scratch
        self.store = store
        self.stand_in = real.FileIO(entry.scratch, mode)
        super().__init__(real.open_descriptor(copies.content_of(store, entry), os.O_RDONLY), mode)
        self.name = name
        _uncopied[self.fileno()] = self

    def write(self, data: Any) -> int:
        self._copy()
        return super().write(data)

    def truncate(self, size: int | None = None) -> int:
        self._copy()
        return super().truncate(size)

    def close(self) -> None:
        if not self.closed:
            _uncopied.pop(self.fileno(), None)
        self.stand_in.close()
        super().close()

    def _copy(self) -> None:
        if self.fileno() in _uncopied:
            copies.fill(self.store, os.fstat(self.stand_in.fileno()))
            self.stand_in.seek(self.tell())
            os.dup2(self.stand_in.fileno(), self.fileno(), inheritable=False)
            _uncopied.pop(self.fileno(), None)


class _Map(mmap.mmap, metaclass=StandsFor):
    """Maps an uncopied file privately. `flush` stores what has changed."""

    _backing: tuple[Store, io.FileIO, int] | None = None

    def __new__(cls, fileno: int, length: int, *args: Any, **kwargs: Any) -> Any:
        file = _uncopied.get(fileno)
        options = {**dict(zip(("flags", "prot", "access", "offset"), args)), **kwargs}
        writes_through = (
            options.get("access", mmap.ACCESS_DEFAULT) in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE)
            and options.get("flags", mmap.MAP_SHARED) & mmap.MAP_SHARED
            and options.get("prot", mmap.PROT_WRITE) & mmap.PROT_WRITE
        )
        if file is None or not writes_through:
            return _RealMap.__new__(cls, fileno, length, *args, **kwargs)
        offset = options.get("offset", 0)
        self = _RealMap.__new__(cls, fileno, length, mmap.MAP_PRIVATE | _NO_RESERVE, offset=offset)
        self._backing = (file.store, real.FileIO(os.dup(file.stand_in.fileno()), "r+"), offset)
        return self

    def flush(self, *args: Any) -> None:
        if self._backing is None:
            return super().flush(*args)
        store, stand_in, offset = self._backing
        status = os.fstat(stand_in.fileno())
        origin = copies.content_origin(store, status)
        with real.FileIO(origin or os.dup(stand_in.fileno())) as stored:
            for start in range(0, len(self), _CHUNK):
                chunk = self[start : start + _CHUNK]
                if chunk != os.pread(stored.fileno(), len(chunk), offset + start):
                    copies.fill(store, status)
                    os.pwrite(stand_in.fileno(), chunk, offset + start)
        return None
