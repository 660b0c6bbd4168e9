"""Imports torch once, and then forks a child for each job that dpfix sends."""

from __future__ import annotations

import _thread
import gc
import importlib
import json
import os
import time
from contextlib import suppress

from dpfix.verify.protocol import LOG_FILE

_INTERVAL_SECONDS = 0.2


def serve(requests_fd: int, replies_fd: int) -> str:
    """Returns only in a child, with its job's folder. Replies are its id, and then its status."""
    _end_with_dpfix()
    with os.fdopen(requests_fd) as requests, os.fdopen(replies_fd, "w", buffering=1) as replies:
        for line in requests:
            folder, modules = json.loads(line)
            for name in modules:
                with suppress(Exception):  # The child meets the same error, and reports it.
                    importlib.import_module(name)
            gc.freeze()  # Or each child's first collection would copy all of torch's objects.
            child = os.fork()
            if not child:
                os.setsid()
                with open(os.path.join(folder, LOG_FILE), "ab") as log:
                    os.dup2(log.fileno(), 2)
                return str(folder)
            print(child, file=replies)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)
    os._exit(0)


def _end_with_dpfix() -> None:
    """A child then sees that its parent is gone, and tidies up."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_INTERVAL_SECONDS)
        os._exit(0)

    _thread.start_new_thread(watch, ())
