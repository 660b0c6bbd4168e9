"""Has the kernel refuse every write outside some folders. It needs no privilege."""

from __future__ import annotations

import errno
import os
import struct

from dpfix.verify.isolation.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_OLDEST_VERSION = 3
"""The version in Linux 6.2. Earlier ones let a process truncate any file."""
_WRITE, _TRUNCATE = 1 << 1, 1 << 14
_ANY_CHANGE = _WRITE | sum(1 << bit for bit in range(4, 14)) | _TRUNCATE
"""Bits 4 to 13 remove, make, link and rename entries."""
_SHARED_MEMORY = "/dev/shm"


def restrict(workspace: str, project: str) -> None:
    """Allow this thread, and all that it starts, to write only in the workspace."""
    if call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) < _OLDEST_VERSION:
        raise OSError(errno.ENOSYS, "it needs Linux 6.2")
    if f"{project}/".startswith(f"{_SHARED_MEMORY}/"):
        raise OSError(errno.EINVAL, f"{_SHARED_MEMORY} has to stay writable")
    rules = call("syscall", _CREATE_RULESET, struct.pack("Q", _ANY_CHANGE), 8, 0)
    allowed = {workspace: _ANY_CHANGE, _SHARED_MEMORY: _ANY_CHANGE}
    # CUDA opens its devices for writing, and names its threads through /proc.
    allowed.update(dict.fromkeys(("/dev", "/proc"), _WRITE | _TRUNCATE))
    for path, rights in allowed.items():
        if os.path.isdir(path):
            folder = os.open(path, os.O_PATH)
            call("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, folder), 0)
            os.close(folder)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
