"""Ends the child when dpfix is gone, however it went."""

from __future__ import annotations

import _thread
import os
import time
from collections.abc import Callable

_INTERVAL_SECONDS = 0.5


def when_orphaned(action: Callable[[], object]) -> None:
    parent, sleep = os.getppid(), time.sleep

    def watch() -> None:
        while os.getppid() == parent:
            sleep(_INTERVAL_SECONDS)
        action()

    # Not a `threading.Thread`, which the script could see and wait for.
    _thread.start_new_thread(watch, ())
