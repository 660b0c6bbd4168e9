"""Imports torch once, and then forks a child for each job that dpfix sends."""

from __future__ import annotations

import _thread
import importlib
import json
import os
import signal
import time
from contextlib import suppress
from typing import NoReturn

from dpfix.verify.child.startup import frozen_imports
from dpfix.verify.isolation.tree import remove_folder
from dpfix.verify.protocol import LOG_FILE

_INTERVAL_SECONDS = 0.2


def preload(modules: list[str]) -> None:
    for name in modules:
        with suppress(Exception), frozen_imports():  # The job meets any error, and reports it.
            importlib.import_module(name)


def serve(requests_fd: int, replies_fd: int) -> str:
    """Fork for each request, and reply with the child's id and then its exit status.

    Only the child returns, with its job's folder.
    """
    current = _Current()
    _thread.start_new_thread(current.end_with_dpfix, (os.getppid(),))
    with os.fdopen(requests_fd) as requests, os.fdopen(replies_fd, "w", buffering=1) as replies:
        for line in requests:
            folder, current.workspace, modules = json.loads(line)
            preload(modules)
            current.child = os.fork()
            if not current.child:
                os.setsid()
                with open(os.path.join(folder, LOG_FILE), "ab") as log:
                    os.dup2(log.fileno(), 2)
                return str(folder)
            with suppress(BrokenPipeError):
                print(current.child, file=replies)
                print(os.waitstatus_to_exitcode(os.waitpid(current.child, 0)[1]), file=replies)
                current.child = 0
        return current.tidy()  # Before the pipes close, which fails once dpfix is gone.


class _Current:
    """The running job, which the server tidies up: a child cannot remove its own workspace."""

    child = 0
    workspace = ""
    _tidying = _thread.allocate_lock()

    def end_with_dpfix(self, dpfix: int) -> None:
        while os.getppid() == dpfix:
            time.sleep(_INTERVAL_SECONDS)
        self.tidy()

    def tidy(self) -> NoReturn:
        self._tidying.acquire()  # Both threads may get here, and the first ends the process.
        if self.child:
            with suppress(ProcessLookupError):
                os.killpg(self.child, signal.SIGKILL)
            time.sleep(_INTERVAL_SECONDS)
        if self.workspace:
            remove_folder(self.workspace)
        os._exit(0)
