"""Virtual GPUs in other threads. Torch function modes belong to one thread."""

from __future__ import annotations

import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

from dpfix.verify.virtual.calls import active_calls, inside
from dpfix.verify.virtual.mode import VirtualGpuMode
from dpfix.verify.virtual.patching import replaces

_PATIENCE_SECONDS = 0.1


def install(mode: VirtualGpuMode) -> None:
    @replaces(threading.Thread, "start")
    def start(real_start: Any, thread: Any) -> None:
        real_run = thread.run

        def run() -> None:
            del thread.run  # Or the thread and its arguments would stay alive in a cycle.
            with mode:
                real_run()

        thread.run = run
        real_start(thread)

    parallel_apply: Any = sys.modules["torch.nn.parallel.parallel_apply"]
    parallel_apply.threading = SimpleNamespace(Thread=_Replica, Lock=threading.Lock)


class _Replica(threading.Thread):
    """Replicas take turns, so that a seeded run repeats and they do not fight over the cores."""

    def run(self) -> None:
        with inside(self.calls):
            super().run()

    def start(self) -> None:
        self.calls = active_calls()
        super().start()
        while self.is_alive():
            before = time.process_time()
            self.join(_PATIENCE_SECONDS)
            if time.process_time() - before < _PATIENCE_SECONDS / 100:
                return  # It is waiting for another replica, as synchronized batch norm does.
