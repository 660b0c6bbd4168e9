"""Ends the child and tidies up when dpfix is gone, however it went."""

from __future__ import annotations

import _thread
import os
import signal
import time
from pathlib import Path

from dpfix.verify.isolation.tree import remove_folder
from dpfix.verify.protocol import Job

_INTERVAL_SECONDS = 0.5


def end_with_dpfix(job: Job, folder: Path) -> None:
    parent, sleep = os.getppid(), time.sleep

    def watch() -> None:
        while os.getppid() == parent:
            sleep(_INTERVAL_SECONDS)
        if job.rank:  # The process that started it tidies up.
            os._exit(1)
        elif job.role == "run":
            remove_folder(str(folder))
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            _kill_and_tidy(job, folder)

    # Not a `threading.Thread`, which the script could see and wait for.
    _thread.start_new_thread(watch, ())


def _kill_and_tidy(job: Job, folder: Path) -> None:
    """Kill the script and then remove its scratch files, from a fork that outlives it."""
    child = os.getpid()
    leads_its_group = os.getpgrp() == child
    if os.fork():
        return
    try:
        os.setsid()
        (os.killpg if leads_its_group else os.kill)(child, signal.SIGKILL)
        remove_folder(job.workspace or str(folder))
    finally:
        os._exit(0)
