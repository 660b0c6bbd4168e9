"""Decides how many processes check the files."""

import os
import sys
import threading
from collections.abc import Callable, Sequence

from dpfix.engine.checker import Checker
from dpfix.engine.processes import memory
from dpfix.engine.processes.interpreter import tuned_for_analysis
from dpfix.engine.tasks import Outcome, Task

_CHARACTERS_PER_PROCESS = 200_000
"""For less code than this, starting a process costs more than it saves."""


def run_tasks(
    tasks: Sequence[Task], processes: int | None, on_done: Callable[[Task], None]
) -> list[Outcome]:
    """One outcome for each task, in order."""
    size = sum(task.size for task in tasks)
    count = min(processes or min(_cores(), size // _CHARACTERS_PER_PROCESS) or 1, len(tasks))
    # Forking skips the imports, but is safe only on Linux and with a single thread.
    fork = sys.platform == "linux" and threading.active_count() == 1
    done: dict[int, Outcome] = {}
    # Even one worker pays where memory must be freed along the way: it does that by ending.
    if count > 1 or (fork and size * memory.OBJECTS_PER_CHARACTER > memory.BUDGET):
        from dpfix.engine.processes.workers import run_in_workers

        done = run_in_workers(tasks, count, fork, on_done)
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
