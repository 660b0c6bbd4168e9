"""The Linux system calls that Python does not offer."""

from __future__ import annotations

import ctypes
import os
import struct

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000

_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_CAPABILITIES_VERSION = 0x20080522


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    values = [os.fsencode(a) if isinstance(a, str) else a for a in arguments]
    native = getattr(ctypes.CDLL(None, use_errno=True), function)
    result = int(native(*(ctypes.c_long(v) if isinstance(v, int) else v for v in values)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", source, target, kind, flags, options)


def make_read_only(target: str) -> None:
    """Make a mount, and all those under it, read-only."""
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes))


def drop_capabilities() -> None:
    call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24))
