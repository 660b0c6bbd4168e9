"""Worker processes. One that dies costs the file that it was on, and is replaced.

`concurrent.futures` gives up on all pending work when a worker dies, and cannot say which task
killed it.
"""

import multiprocessing
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from dpfix.engine.checker import Checker, Job
from dpfix.engine.findings import Skipped
from dpfix.engine.interpreter import tuned_for_analysis
from dpfix.engine.results import FileResult


def run_in_workers(jobs: Sequence[Job], count: int) -> dict[int, FileResult | Skipped]:
    """Outcomes by index. Jobs for which no process could be started are left to the caller."""
    done: dict[int, FileResult | Skipped] = {}
    pending = deque(range(len(jobs)))
    workers: list[_Worker] = []

    def start_worker() -> None:
        # A sandbox may allow no more processes, and a daemon may have no children.
        if pending and not multiprocessing.current_process().daemon:
            with suppress(OSError):
                workers.append(_Worker(jobs, count, workers))

    try:
        for _ in range(count):
            start_worker()
        while workers and (pending or any(worker.share for worker in workers)):
            for worker in workers:
                if pending and not worker.share:
                    # Long runs of neighbours first, then short ones, so that all end together.
                    worker.assign(
                        [pending.popleft() for _ in range(len(pending) // count // 2 or 1)]
                    )
            ready = wait([worker.connection for worker in workers if worker.share])
            for worker in [worker for worker in workers if worker.connection in ready]:
                index = worker.share.popleft()
                try:
                    done[index] = worker.connection.recv()
                except (EOFError, OSError):
                    done[index] = Skipped(jobs[index].name, worker.cause_of_death())
                    pending.extendleft(reversed(worker.share))
                    workers.remove(worker)
                    worker.stop()
                    start_worker()
    finally:
        for worker in workers:
            worker.stop()
    return done


class _Worker:
    def __init__(self, jobs: Sequence[Job], count: int, others: list["_Worker"]) -> None:
        self.share: deque[int] = deque()
        """The jobs that it has been sent and has not answered, in order."""
        self.connection, theirs = multiprocessing.Pipe()
        # Forking skips the imports, but is safe only on Linux and with a single thread.
        if sys.platform == "linux" and threading.active_count() == 1:
            ours = [worker.connection for worker in (self, *others)]
            start = multiprocessing.get_context("fork").Process
        else:
            ours = []
            start = multiprocessing.get_context("spawn").Process  # type: ignore[assignment]
        self._process = start(target=_serve, args=(jobs, count, theirs, ours), daemon=True)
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
    jobs: Sequence[Job], count: int, connection: Connection, inherited: list[Connection]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    for parents_end in inherited:
        parents_end.close()  # or the parent's death would go unnoticed
    checker = Checker(count)
    with tuned_for_analysis(), suppress(EOFError, OSError):
        while True:
            for index in connection.recv():
                connection.send(checker.check(jobs[index]))
