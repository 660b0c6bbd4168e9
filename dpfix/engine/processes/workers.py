"""Worker processes. One that dies costs the task that it was on, and is replaced.

`concurrent.futures` gives up on all pending work when a worker dies, and cannot say which task
killed it.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from dpfix.engine.checker import Checker
from dpfix.engine.findings import Skipped
from dpfix.engine.processes.interpreter import tuned_for_analysis
from dpfix.engine.tasks import Outcome, Task

_FULL = "full"
"""A forked worker's last message. A new fork is far cheaper than freeing millions of objects."""


def run_in_workers(
    tasks: Sequence[Task], count: int, fork: bool, on_done: Callable[[Task], None]
) -> dict[int, Outcome]:
    """Outcomes by index. Tasks for which no process could be started are left to the caller."""
    done: dict[int, Outcome] = {}
    pending = deque(range(len(tasks)))
    workers: list[_Worker] = []
    checker = Checker(count)  # each worker starts with a copy of it

    def start_worker() -> None:
        # A sandbox may allow no more processes, and a daemon may have no children.
        if pending and not multiprocessing.current_process().daemon:
            if fork:
                checker.prepare(tasks[pending[0]])
            with suppress(OSError):
                workers.append(_Worker(tasks, checker, fork, workers))

    def receive(worker: _Worker) -> None:
        try:
            outcome = worker.connection.recv()
        except (EOFError, OSError):
            index = worker.share.popleft()
            done[index] = Skipped(tasks[index].first.name, worker.cause_of_death())
            on_done(tasks[index])
        else:
            if outcome != _FULL:
                index = worker.share.popleft()
                done[index] = outcome
                on_done(tasks[index])
                return
        pending.extendleft(reversed(worker.share))
        workers.remove(worker)
        worker.stop()
        start_worker()

    try:
        for _ in range(count):
            start_worker()
        while workers and (pending or any(worker.share for worker in workers)):
            for worker in workers:
                if pending and not worker.share:
                    # Long runs of neighbours first, then short ones, so that all end together.
                    length = len(pending) // count // 2 or 1
                    worker.assign([pending.popleft() for _ in range(length)])
            ready = wait([worker.connection for worker in workers if worker.share])
            for worker in [worker for worker in workers if worker.connection in ready]:
                receive(worker)
    finally:
        for worker in workers:
            worker.stop()
    return done


class _Worker:
    def __init__(
        self, tasks: Sequence[Task], checker: Checker, fork: bool, others: list["_Worker"]
    ) -> None:
        self.share: deque[int] = deque()
        """The tasks that it has been sent and has not answered, in order."""
        self.connection, theirs = multiprocessing.Pipe()
        inherited = [worker.connection for worker in (self, *others)] if fork else []
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._process: BaseProcess = context.Process(
            target=_serve, args=(tasks, checker, fork, theirs, inherited), daemon=True
        )
        with theirs:
            self._process.start()

    def assign(self, indices: list[int]) -> None:
        self.share.extend(indices)
        with suppress(OSError):  # if it has died, waiting for its answer will tell
            self.connection.send(indices)

    def cause_of_death(self) -> str:
        self._process.join()
        status = self._process.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the process that was analysing it died ({cause})"

    def stop(self) -> None:
        self.connection.close()
        self._process.kill()
        self._process.join()


def _serve(
    tasks: Sequence[Task],
    checker: Checker,
    forked: bool,
    connection: Connection,
    inherited: list[Connection],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    for parents_end in inherited:
        parents_end.close()  # or the parent's death would go unnoticed
    with tuned_for_analysis(), suppress(EOFError, OSError):
        while True:
            for index in connection.recv():
                if forked and checker.memory.is_too_full_for(tasks[index].size):
                    connection.send(_FULL)
                    os._exit(0)
                connection.send(checker.check(tasks[index]))
