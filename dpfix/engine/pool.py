"""Decides how many processes check the files."""

import os
import sys
import threading
from collections.abc import Sequence

from dpfix.engine.checker import MEMORY_BUDGET, Checker, Job
from dpfix.engine.findings import Skipped
from dpfix.engine.interpreter import tuned_for_analysis
from dpfix.engine.results import FileResult

_CHARACTERS_PER_PROCESS = 200_000
"""For less code than this, starting a process costs more than it saves."""


def run_jobs(jobs: Sequence[Job], processes: int | None) -> list[FileResult | Skipped]:
    """One outcome for each job, in no fixed order."""
    # A checker holds one project at a time, and neighbouring files share their context.
    jobs = sorted(jobs, key=lambda job: (job.root, job.path))
    size = sum(job.size for job in jobs)
    count = min(processes or min(_cores(), size // _CHARACTERS_PER_PROCESS) or 1, len(jobs))
    # Forking skips the imports, but is safe only on Linux and with a single thread.
    fork = sys.platform == "linux" and threading.active_count() == 1
    done: dict[int, FileResult | Skipped] = {}
    # Even one worker pays where memory must be freed along the way: it does that by ending.
    if count > 1 or (fork and size > MEMORY_BUDGET):
        from dpfix.engine.workers import run_in_workers

        done = run_in_workers(jobs, count, fork)
    checker = Checker()
    with tuned_for_analysis():
        return [done.get(index) or checker.check(job) for index, job in enumerate(jobs)]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
