"""The state of one run. It is all on disk, so the run's processes share it.

files/      What the script wrote, each under its absolute path. A folder here that continues a
            real one holds the MARKS below. Any other folder is new.
hollow/     Which real file has the content of a stand-in. See `copies`.
staging/    Entries being prepared, so that no reader sees half of one.
temporary/  The real entries that the script made in the temporary folder.
programs/   The `rm` that other programs get.
escapes     Sentences for the user.
counters    Two shared numbers. The file is also the lock.
"""

from __future__ import annotations

import itertools
import json
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dpfix.verify.scratch import real

if sys.platform != "win32":
    import fcntl

ORIGIN = ".dpfix-origin"  # A link to the real folder whose entries show through.
DELETED = ".dpfix-deleted"  # A folder with the names of those that no longer do.
OWN_STATUS = ".dpfix-own-status"  # Present once the script has changed mode, owner or times.
MARKS = frozenset({ORIGIN, DELETED, OWN_STATUS})

_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")
_CHANGES, _BYTES_COPIED = 0, 1


class Store:
    def __init__(self, folder: str, untouched: list[str], temporary_folder: str) -> None:
        self.folder = os.path.realpath(folder)
        self.untouched = [os.path.realpath(path) for path in untouched]
        self.temporary_folder = os.path.realpath(temporary_folder)
        self.files = f"{self.folder}/files"
        self._real_roots = tuple(
            f"{path}/" for path in (*_SYSTEM_FOLDERS, self.folder, *self.untouched)
        )
        self._thread = threading.local()
        self._staged = itertools.count()
        if not real.status(self.files):
            self._create()
        with real.open_file(f"{self.folder}/counters", "r+b") as file:
            self._counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def _create(self) -> None:
        for name in ("files", f"files/{DELETED}", "hollow", "staging", "temporary"):
            real.mkdir(f"{self.folder}/{name}")
        real.symlink("/", f"{self.files}/{ORIGIN}")
        real.touch(f"{self.folder}/escapes")
        with real.open_file(f"{self.folder}/counters", "wb") as file:
            file.write(bytes(16))

    def is_always_real(self, path: str) -> bool:
        return f"{path}/".startswith(self._real_roots)

    def is_real(self, path: str) -> bool:
        """Whether changes at this path, which has no links in it, go to the disk."""
        if self.is_always_real(path):
            return True
        if not path.startswith(f"{self.temporary_folder}/"):
            return False
        name = path[len(self.temporary_folder) + 1 :].partition("/")[0]
        return real.access(f"{self.folder}/temporary/{name}", os.F_OK)

    def staging_path(self) -> str:
        return f"{self.folder}/staging/{os.getpid()}-{next(self._staged)}"

    @property
    def changes(self) -> int:
        """Differs after any process has changed the view."""
        return self._counters[_CHANGES]

    def count_change(self) -> None:
        self._counters[_CHANGES] += 1

    @property
    def bytes_copied(self) -> int:
        return self._counters[_BYTES_COPIED]

    def count_copy(self, size: int) -> None:
        self._counters[_BYTES_COPIED] += size

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Keeps out other threads and processes that change the view. Readers do not wait."""
        outermost = not getattr(self._thread, "has_lock", False)
        if outermost:  # A finalizer or a signal handler can write in the middle of a change.
            lock = real.open_descriptor(f"{self.folder}/counters", os.O_RDWR)
        try:
            if outermost:
                self._thread.has_lock = True
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            self.count_change()
            if outermost:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if a thread has forked.
                self._thread.has_lock = False
                os.close(lock)

    def note_escape(self, sentence: str) -> None:
        with real.open_file(f"{self.folder}/escapes", "a") as file:
            file.write(json.dumps(sentence) + "\n")

    def escapes(self) -> list[str]:
        sentences = []
        with real.open_file(f"{self.folder}/escapes") as file:
            for line in file:
                with suppress(ValueError):  # A worker was killed in the middle of a line.
                    sentences.append(json.loads(line))
        return list(dict.fromkeys(sentences))
