"""Tells listeners of each change that Python or `torch.save` is about to make to a file.

It sees no other native code and no other program, so no file's safety rests on it.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from dpfix.verify.child.locations import shortened
from dpfix.verify.virtual.patching import replaces

Kind = Literal["overwrite", "update", "rename", "entry"]
"""A `rename` puts another file at the path. An `entry` is made or removed in its folder."""


@dataclass(frozen=True)
class Write:
    path: str
    """Absolute, as the script sees it."""
    kind: Kind
    is_checkpoint: bool = False
    is_raw: bool = False
    """It is `os.open`, which also serves locks and shared memory."""

    @property
    def name(self) -> str:
        return shortened(os.path.realpath(self.path))


_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NAMELESS = getattr(os, "O_TMPFILE", -1)
_OF_ENTRIES = {"os.remove": 0, "os.mkdir": 0, "os.rmdir": 0, "os.symlink": 1, "os.link": 1}
"""With the place of the path among the event's arguments."""

_listeners: list[Callable[[Write], None]] = []
_thread = threading.local()


def on_write(listener: Callable[[Write], None]) -> None:
    if not _listeners:
        sys.addaudithook(_audit)
        replaces(torch, "save")(_save)
    _listeners.append(listener)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        if args[2] & _CHANGING and args[2] & _NAMELESS != _NAMELESS:
            _tell(args[0], "overwrite" if args[2] & os.O_TRUNC else "update", is_raw=not args[1])
    elif event in _OF_ENTRIES:
        _tell(args[_OF_ENTRIES[event]], "entry")
    elif event == "os.rename":
        _tell(args[0], "entry")
        _tell(args[1], "rename")
    elif event in ("sqlite3.connect", "shutil.rmtree"):
        _tell(args[0], "update", is_raw=True)


def _save(real: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    is_path = isinstance(f, (str, os.PathLike))
    _tell(f if is_path else getattr(f, "name", None), "overwrite", is_checkpoint=True)
    return real(obj, f, *args, **kwargs)


def _tell(path: Any, kind: Kind, **details: bool) -> None:
    if getattr(_thread, "is_telling", False) or not isinstance(path, (str, bytes, os.PathLike)):
        return
    _thread.is_telling = True  # A listener may write too.
    try:
        write = Write(os.path.abspath(os.fsdecode(path)), kind, **details)
        for listener in _listeners:
            listener(write)
    except FileNotFoundError:  # The working folder is gone.
        pass
    finally:
        _thread.is_telling = False
