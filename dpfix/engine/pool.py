"""Decides how many processes check the files."""

import os
from collections.abc import Sequence

from dpfix.engine.checker import Checker, Job
from dpfix.engine.findings import Skipped
from dpfix.engine.interpreter import tuned_for_analysis
from dpfix.engine.results import FileResult

_BYTES_PER_PROCESS = 200_000
"""For less code than this, starting a process costs more than it saves."""


def run_jobs(jobs: Sequence[Job], processes: int | None) -> list[FileResult | Skipped]:
    """One outcome for each job, in no fixed order."""
    # A checker holds one project at a time, and neighbouring files share their context.
    jobs = sorted(jobs, key=lambda job: (job.root, job.path))
    count = min(processes or _worthwhile_processes(jobs), len(jobs))
    done: dict[int, FileResult | Skipped] = {}
    if count > 1:
        from dpfix.engine.workers import run_in_workers

        done = run_in_workers(jobs, count)
    checker = Checker()
    with tuned_for_analysis():
        return [done.get(index) or checker.check(job) for index, job in enumerate(jobs)]


def _worthwhile_processes(jobs: Sequence[Job]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    size = sum(os.path.getsize(job.path) for job in jobs if os.path.isfile(job.path))
    return min(cores or 1, size // _BYTES_PER_PROCESS)
