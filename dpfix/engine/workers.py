"""Runs the tasks, in worker processes where that pays.

A worker that dies costs the task that it was on, and is replaced. `concurrent.futures` would give
up on all pending work, and cannot say which task killed the worker.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from dpfix.engine import memory
from dpfix.engine.checker import Checker
from dpfix.engine.findings import Skipped
from dpfix.engine.memory import tuned_for_analysis
from dpfix.engine.tasks import Outcome, Task

_CHARACTERS_PER_PROCESS = 200_000
"""The least code for which starting a process pays."""

_FULL = "full"
"""A forked worker's last message. A new fork is far cheaper than freeing millions of objects."""


def run_tasks(
    tasks: Sequence[Task], processes: int | None, on_done: Callable[[Task], None]
) -> list[Outcome]:
    """Return one outcome for each task, in order."""
    size = sum(task.size for task in tasks)
    count = min(processes or min(_cores(), size // _CHARACTERS_PER_PROCESS) or 1, len(tasks))
    # Forking skips the imports, but is safe only on Linux and with a single thread.
    fork = sys.platform == "linux" and threading.active_count() == 1
    done: dict[int, Outcome] = {}
    # Even one worker pays where memory must be freed along the way: it does that by ending.
    if count > 1 or (fork and size * memory.OBJECTS_PER_CHARACTER > memory.BUDGET):
        done = _run_in_workers(tasks, count, fork, on_done)
    checker = Checker()
    with tuned_for_analysis():
        for index, task in enumerate(tasks):
            if index not in done:
                done[index] = checker.check(task)
                on_done(task)
    return [done[index] for index in range(len(tasks))]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _run_in_workers(
    tasks: Sequence[Task], count: int, fork: bool, on_done: Callable[[Task], None]
) -> dict[int, Outcome]:
    """Return outcomes by index. Tasks for which no process could start are left to the caller."""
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
            answer = worker.connection.recv()
            has_ended = answer == _FULL
        except (EOFError, OSError):
            answer = Skipped(tasks[worker.share[0]].first.name, worker.cause_of_death())
            has_ended = True
        if answer != _FULL:
            index = worker.share.popleft()
            done[index] = answer
            on_done(tasks[index])
        if has_ended:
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
