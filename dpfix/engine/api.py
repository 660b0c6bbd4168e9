"""The engine's front door: check files, and write what the check proposes."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from dpfix.analysis.project.imports import Imports
from dpfix.engine.baseline import read_fingerprints
from dpfix.engine.findings import Skipped
from dpfix.engine.guidance import Guidance
from dpfix.engine.linking import check_jobs
from dpfix.engine.new_files import with_new_files
from dpfix.engine.projects.discovery import find_targets
from dpfix.engine.projects.paths import display_path, real_path
from dpfix.engine.projects.pins import pinned_torch
from dpfix.engine.projects.roots import RootFinder
from dpfix.engine.projects.workspace import Project
from dpfix.engine.rejoining import rejoined
from dpfix.engine.results import FileResult, Result
from dpfix.engine.settings import Settings, SettingsError, load_settings
from dpfix.engine.tasks import Job, OnProgress
from dpfix.source.rewriting import rewrite_together
from dpfix.source.storage import modules_in
from dpfix.source.written_modules import stored_path

__all__ = [
    "FileResult",
    "Result",
    "Settings",
    "SettingsError",
    "check",
    "check_source",
    "check_with_needed",
    "load_settings",
    "write_fixes",
]

SettingsSource = Settings | Callable[[Path], Settings] | None
"""Settings for all files, or for each folder. None reads each file's nearest `[tool.dpfix]`."""


def check(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    settings: SettingsSource = None,
    *,
    cwd: Path | None = None,
    jobs: int | None = 1,
    patch: bool = True,
    progress: OnProgress | None = None,
) -> Result:
    """Checks files and folders, and works out their patch. Writes nothing.

    Paths, given and reported, are relative to `cwd`. `jobs=None` uses all cores where that pays.
    `patch=False` only lists findings, which is quicker. A file that cannot be analysed is listed
    in `Result.skipped`; bad settings raise `SettingsError`. `progress` is told how many files
    are done, and of how many.
    """
    return _check(paths, settings, cwd, jobs, patch, progress=progress)


def _check(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    settings: SettingsSource,
    cwd: Path | None,
    jobs: int | None,
    patch: bool,
    guidance: Guidance | None = None,
    progress: OnProgress | None = None,
) -> Result:
    cwd = real_path(cwd or Path())
    given = [cwd / path for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    # A dead link, or a pipe, is reported by the name that the user knows.
    named = [real if os.path.exists(real := real_path(path)) else path for path in given]
    settings_for = _per_folder(settings)
    targets, unreadable = find_targets(named, settings_for)
    roots = RootFinder(cwd, named)
    targets = sorted({*targets, *_imported_by(set(targets) & set(named), settings_for, roots)})
    plan = _planner(settings_for, roots, patch)
    planned = (plan(path, display_path(path, cwd)) for path in targets)
    if guidance:  # it comes from runs, which know only files on disk
        modules = [replace(job, guidance=guidance) for job in planned]
    else:
        modules = [module for job in planned for module in _for_each_module(job)]
    outcomes = with_new_files(rejoined(check_jobs(modules, jobs, progress), cwd), cwd)
    outcomes += [Skipped(display_path(path, cwd), reason) for path, reason in unreadable]
    return _collect(outcomes)


def check_with_needed(
    paths: Iterable[Path],
    settings: SettingsSource,
    may_add: Callable[[Path], bool],
    *,
    cwd: Path | None = None,
    jobs: int | None = 1,
    guidance: Guidance | None = None,
) -> Result:
    """Checks files, given by real path, and those that their fixes need and `may_add` allows."""
    targets = set(paths)
    while True:
        result = _check(targets, settings, cwd, jobs, True, guidance)
        needed = {path for file in result.files for path in file.needs} - targets
        if not (added := set(filter(may_add, needed))):
            return result
        targets |= added


def check_source(
    data: bytes,
    filename: str | os.PathLike[str] | None = None,
    settings: SettingsSource = None,
    *,
    cwd: Path | None = None,
    patch: bool = True,
) -> Result:
    """Checks `data` as if it were stored at `filename`, with that file's project as context."""
    cwd = real_path(cwd or Path())
    path = real_path(cwd / (filename or "stdin.py"))
    settings_for = _per_folder(settings)
    if settings_for(path.parent).excludes_named(path):
        return _collect([])
    plan = _planner(settings_for, RootFinder(cwd, [path]), patch)
    job = plan(path, display_path(path, cwd) if filename else "-")
    return _collect(rejoined(check_jobs(_for_each_module(replace(job, data=data)), 1), cwd))


def write_fixes(result: Result) -> Result:
    """Stores each patched file, and of linked files all or none.

    One that is not written is also listed as skipped, and the findings of its group as unfixed.
    """
    outcomes: list[FileResult | Skipped] = [*result.skipped]
    for group in result.groups:
        patched = {file.absolute_path: file for file in group if file.patch}
        problems = rewrite_together([file.rewrite for file in patched.values()])
        if not problems:
            outcomes += group
            continue
        cause = patched[next(iter(problems))].path
        blocked = f"not written: a fix links it with {cause}, which was not written"
        outcomes += [Skipped(f.path, problems.get(p, blocked)) for p, f in patched.items()]
        outcomes += [
            replace(file, fixed=(), remaining=file.findings, patched=file.original, patch=b"")
            for file in group
        ]
    return _collect(outcomes)


def _imported_by(
    named: set[Path], settings_for: Callable[[Path], Settings], roots: RootFinder
) -> Iterator[Path]:
    """A migration is of a whole program, so a script's project files are targets too."""
    imports_in = cache(lambda root: Imports(Project(root)))
    for script in (path for path in named if settings_for(path.parent).to):
        imports = imports_in(roots.root_of(script.parent))
        needed = {stored_path(p) for own in modules_in(script) for p in imports.may_be_run_by(own)}
        yield from (path for path in needed if not settings_for(path.parent).excludes(path))


def _for_each_module(job: Job) -> list[Job]:
    return [replace(job, path=path) for path in modules_in(job.path, job.data)]


def _per_folder(settings: SettingsSource) -> Callable[[Path], Settings]:
    if isinstance(settings, Settings):
        return lambda folder: settings
    return cache(settings or load_settings)


def _planner(
    settings_for: Callable[[Path], Settings], roots: RootFinder, patch: bool
) -> Callable[[Path, str], Job]:
    read_baseline, read_pin = cache(read_fingerprints), cache(pinned_torch)

    def plan(path: Path, name: str) -> Job:
        settings, root = settings_for(path.parent), roots.root_of(path.parent)
        if settings.torch_version is None and (pinned := read_pin(root)):
            settings = replace(settings, torch_version=pinned)
        accepted = read_baseline(settings.baseline) if settings.baseline else frozenset()
        return Job(path, name, roots.cwd, root, settings, accepted, patch)

    return plan


def _collect(outcomes: Iterable[FileResult | Skipped]) -> Result:
    ordered = sorted(outcomes, key=lambda outcome: outcome.path)
    return Result(
        files=tuple(outcome for outcome in ordered if isinstance(outcome, FileResult)),
        skipped=tuple(outcome for outcome in ordered if isinstance(outcome, Skipped)),
    )
