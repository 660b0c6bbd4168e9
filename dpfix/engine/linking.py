"""Checks each file alone, and then together the files that a fix links.

Links are only found by checking, so the work goes in rounds. Without a link there is one round.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from dpfix.engine.editable import Editable
from dpfix.engine.findings import Skipped
from dpfix.engine.processes.pool import run_tasks
from dpfix.engine.results import FileResult
from dpfix.engine.tasks import Job, Links, OnProgress, Outcome, Task


def check_jobs(
    jobs: Sequence[Job], processes: int | None, on_progress: OnProgress | None = None
) -> list[FileResult | Skipped]:
    """One result for each job. None depends on the jobs' order, or on the number of processes."""
    progress = _Progress(jobs)
    done: set[Path] = set()

    def on_done(task: Task) -> None:
        done.update(task.paths)
        if on_progress:
            on_progress(len(done), len(jobs))

    if on_progress:
        on_progress(0, len(jobs))
    while tasks := progress.tasks():
        progress.record(list(zip(tasks, run_tasks(tasks, processes, on_done), strict=True)))
    return list(progress.done.values())


def _turn(job: Job) -> tuple[Path, int, Path]:
    """A checker holds one project at a time. Neighbours share their context, as do a package's
    top levels, which the deeper files import."""
    return job.root, len(job.path.parts), job.path


class _Progress:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.done: dict[Path, FileResult | Skipped] = {}
        self._jobs = {job.path: job for job in jobs}
        self._groups: dict[Path, tuple[Path, ...]] = {path: (path,) for path in self._jobs}
        self._failures: dict[Path, str] = {}

    def tasks(self) -> list[Task]:
        """What is left to do."""
        settings = {path: job.settings for path, job in self._jobs.items()}
        editable = Editable(settings, dict(self._failures))
        groups = {group for path, group in self._groups.items() if path not in self.done}
        tasks = (Task(tuple(self._jobs[path] for path in group), editable) for group in groups)
        return sorted(tasks, key=lambda task: _turn(task.first))

    def record(self, outcomes: Sequence[tuple[Task, Outcome]]) -> None:
        failed: set[Path] = set()
        for task, outcome in outcomes:
            if isinstance(outcome, list):
                self.done.update(zip(task.paths, outcome, strict=True))
            elif isinstance(outcome, Skipped):
                failed.update(task.paths)
                self._record_failure(task, outcome)
        # A result that offers to change one of those files no longer holds.
        self.done = {
            path: result
            for path, result in self.done.items()
            if isinstance(result, Skipped) or failed.isdisjoint(result.needs)
        }
        for task, outcome in outcomes:
            if isinstance(outcome, Links) and failed.isdisjoint(outcome.paths):
                self._join([task.first.path, *outcome.paths])

    def _record_failure(self, task: Task, skipped: Skipped) -> None:
        """Linked files are checked again one by one, so that only the one at fault is skipped."""
        for path in task.paths:
            self._failures[path] = skipped.reason
            self._groups[path] = (path,)
            self.done.pop(path, None)
        if len(task.jobs) == 1:
            self.done[task.first.path] = skipped

    def _join(self, paths: Iterable[Path]) -> None:
        group = tuple(sorted({member for path in paths for member in self._groups[path]}))
        for path in group:
            self._groups[path] = group
            self.done.pop(path, None)
