"""Checks each file alone, and then together the files that a fix links.

Links are only found by checking, so the work goes in rounds. Without a link there is one round.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dpfix.engine.findings import Skipped
from dpfix.engine.projects.paths import display_path
from dpfix.engine.results import FileResult
from dpfix.engine.tasks import EditPolicy, FileJob, Links, OnProgress, Outcome, Task
from dpfix.engine.workers import run_tasks
from dpfix.source.diffs import creating_diff, unified_diff
from dpfix.source.edits import Edit
from dpfix.source.storage import document_from
from dpfix.transforms.migration.helper_text import helper_text

Groups = dict[Path, tuple[Path, ...]]
"""The files that each file is linked with, itself among them."""


def check_jobs(
    jobs: Sequence[FileJob], processes: int | None, on_progress: OnProgress | None = None
) -> list[FileResult | Skipped]:
    """Return one result for each job, whatever the jobs' order and the number of processes."""
    rounds = _Rounds(jobs)
    checked: set[Path] = set()

    def count(paths: Iterable[Path]) -> None:
        checked.update(paths)
        if on_progress:
            on_progress(len(checked), len(jobs))

    count([])
    while tasks := rounds.tasks():
        outcomes = run_tasks(tasks, processes, lambda task: count(task.paths))
        rounds.record(list(zip(tasks, outcomes, strict=True)))
    return list(rounds.done.values())


def link(groups: Groups, paths: Iterable[Path]) -> tuple[Path, ...]:
    """Merge the groups of these files into one, and return it."""
    group = tuple(sorted({member for path in paths for member in (path, *groups.get(path, ()))}))
    groups.update(dict.fromkeys(group, group))
    return group


class _Rounds:
    def __init__(self, jobs: Sequence[FileJob]) -> None:
        self.done: dict[Path, FileResult | Skipped] = {}
        self._jobs = {job.path: job for job in jobs}
        self._groups: Groups = {path: (path,) for path in self._jobs}
        self._failures: dict[Path, str] = {}

    def tasks(self) -> list[Task]:
        """List what is left to do."""
        settings = {path: job.settings for path, job in self._jobs.items()}
        policy = EditPolicy(settings, dict(self._failures))
        groups = {group for path, group in self._groups.items() if path not in self.done}
        tasks = (Task(tuple(self._jobs[path] for path in group), policy) for group in groups)
        # A checker holds one project at a time. Neighbours share their context, as do a package's
        # top levels, which the deeper files import.
        return sorted(tasks, key=lambda t: (t.first.root, len(t.first.path.parts), t.first.path))

    def record(self, outcomes: Sequence[tuple[Task, Outcome]]) -> None:
        failed: set[Path] = set()
        for task, outcome in outcomes:
            if isinstance(outcome, list):
                self.done.update(zip(task.paths, outcome, strict=True))
            elif isinstance(outcome, Skipped):
                failed.update(task.paths)
                # Linked files are checked again one by one, to skip only the one at fault.
                for path in task.paths:
                    self._failures[path], self._groups[path] = outcome.reason, (path,)
                    self.done.pop(path, None)
                if len(task.jobs) == 1:
                    self.done[task.first.path] = outcome
        # A result that offers to change one of those files no longer holds.
        self.done = {
            path: result
            for path, result in self.done.items()
            if isinstance(result, Skipped) or failed.isdisjoint(result.needs)
        }
        for task, outcome in outcomes:
            if isinstance(outcome, Links) and failed.isdisjoint(outcome.paths):
                for path in link(self._groups, [task.first.path, *outcome.paths]):
                    self.done.pop(path, None)


def with_new_files(results: Iterable[FileResult], cwd: Path) -> list[FileResult]:
    """Add a result for each file that a fix creates, linked with the files that need it."""
    files = {file.absolute_path: file for file in results}
    groups = {path: file.linked for path, file in files.items()}
    additions = [(path, new) for path, file in files.items() for new in file.created]
    for user, new in additions:
        uses = {name for _, other in additions if other.path == new.path for name in other.uses}
        known = files.get(new.path, FileResult(display_path(new.path, cwd), new.path))
        files[new.path] = _with_text(known, helper_text(uses, new.existing), new.existing)
        group = link(groups, [new.path, user])
        files.update((path, replace(files[path], linked=group)) for path in group)
    return list(files.values())


def _with_text(file: FileResult, text: str, existing: str) -> FileResult:
    if not existing:
        patch = creating_diff(file.path, text)
        return replace(file, patched=text.encode(), patch=patch, is_new=True)
    original = file.absolute_path.read_bytes()
    document = document_from(file.absolute_path, original)
    edits = document.stored_edits([Edit(len(document.text), len(document.text), text)])
    patch = unified_diff(file.path, document, edits)
    return replace(file, original=original, patched=document.edited(edits).encode(), patch=patch)
