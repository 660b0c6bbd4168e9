"""Does what Python does as it exits, so that a run's files are whole when it is cut off."""

from __future__ import annotations

import atexit
import gc
import io
import threading
import time
from contextlib import suppress

from dpfix.verify.child.results.transcript import flush_output

_SECONDS_FOR_THREADS = 10


def forget_exit_handlers() -> None:
    """Drop the exit handlers so far, which are not the script's and may be the parent's."""
    atexit._clear()


def run_exit_handlers() -> None:
    def stop_thread_pools() -> None:
        for handler in reversed(getattr(threading, "_threading_atexits", [])):
            handler()

    threading.Thread(target=stop_thread_pools, daemon=True).start()
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
    atexit._run_exitfuncs()


def flush_files() -> None:
    flush_output()
    for value in gc.get_objects():
        kind = type(value)
        # TensorBoard's writer passes its events to a thread.
        if issubclass(kind, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)) or (
            kind.__name__ == "SummaryWriter"
        ):
            with suppress(Exception):
                value.flush()
