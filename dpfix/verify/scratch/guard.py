"""The backstop: refuses a write that reaches a real file past the replaced functions.

That happens through a reference that was taken before they were replaced.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import threading
from typing import Any

from dpfix.verify.scratch import real
from dpfix.verify.scratch.lookup import path_on_disk
from dpfix.verify.scratch.opening import CHANGING
from dpfix.verify.scratch.store import Store

# For each audit event: where its changed paths are, each with the place of its dir_fd.
_CHANGED_PATHS: dict[str, tuple[tuple[int, int | None], ...]] = {
    "open": ((0, None),),
    "os.chflags": ((0, None),),
    "os.chmod": ((0, 2),),
    "os.chown": ((0, 3),),
    "os.link": ((0, 2), (1, 3)),
    "os.mkdir": ((0, 2),),
    "os.remove": ((0, 1),),
    "os.removexattr": ((0, None),),
    "os.rename": ((0, 2), (1, 3)),
    "os.rmdir": ((0, 1),),
    "os.setxattr": ((0, None),),
    "os.symlink": ((1, 2),),
    "os.truncate": ((0, None),),
    "os.utime": ((0, 3),),
}
_NOT_STORED = (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK)

_thread = threading.local()


def expect_opener(file: object) -> None:
    """Lets this thread's next `open` pass. Its event has the script's path, not the opener's."""
    _thread.has_opener = not isinstance(file, int)


def guard_real_files(store: Store) -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event not in _CHANGED_PATHS:
            return
        if event == "open":
            if getattr(_thread, "has_opener", False):
                _thread.has_opener = False
                return
            if not args[2] & CHANGING:
                return
        for path_index, dir_fd_index in _CHANGED_PATHS[event]:
            path = args[path_index]
            dir_fd = -1 if dir_fd_index is None else args[dir_fd_index]
            if not isinstance(path, int) and not _may_change(store, event, path, dir_fd):
                reason = "dpfix cannot redirect this write, and keeps your files as they are"
                raise PermissionError(errno.EACCES, reason, path)

    sys.addaudithook(audit)


def _may_change(store: Store, event: str, given: Any, dir_fd: int) -> bool:
    path = os.fsdecode(given)
    if not path.startswith("/"):
        path = os.path.join(real.getcwd() if dir_fd < 0 else path_on_disk(dir_fd), path)
    if store.is_real(os.path.normpath(path)):
        return True
    if event != "open":
        return False
    status = real.status(path)
    return bool(status and stat.S_IFMT(status.st_mode) in _NOT_STORED)
