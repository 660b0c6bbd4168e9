"""Does one task after another, in one process."""

import gc
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from dpfix.analysis.program import Program
from dpfix.analysis.queries.wrappers.wrapping import is_wrapped
from dpfix.engine.diagnosing import diagnose, may_skip_wrappers, other_files, with_allowed_fix
from dpfix.engine.findings import Finding, MadeFix, Skipped
from dpfix.engine.fix_loop import Repair, Wanted, repair
from dpfix.engine.guidance import without_cheating
from dpfix.engine.locating import locate
from dpfix.engine.passes import Diagnoses, Diagnostics, Sources
from dpfix.engine.processes.interpreter import with_room_for_frames
from dpfix.engine.processes.memory import Memory
from dpfix.engine.projects.workspace import Project
from dpfix.engine.results import FileResult
from dpfix.engine.tasks import Job, Links, Outcome, Task
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.limits import TOO_DEEP
from dpfix.source.storage import document_from
from dpfix.transforms.diagnostic import Diagnostic


class _LinksFound(Exception):
    def __init__(self, paths: set[Path]) -> None:
        self.links = Links(frozenset(paths))


class Checker:
    """Keeps one project's trees and analysis from file to file. No error escapes it."""

    def __init__(self, processes: int = 1) -> None:
        self._program: Program | None = None
        self._project: Project | None = None
        self.memory = Memory(processes)

    def check(self, task: Task) -> Outcome:
        try:
            return with_room_for_frames(partial(self._check, task, *self._open(task)))
        except _LinksFound as found:
            return found.links
        except SourceError as error:
            return Skipped(task.first.name, str(error))
        except Exception as error:
            if self._program:  # a half-finished analysis must not reach the next file
                self._program = Program(self._program.workspace, self._program.imports)
            return Skipped(task.first.name, _describe(error))
        finally:
            self.memory.spend(task.size)

    def prepare(self, task: Task) -> None:
        """Scans the task's project for imports, so that forked workers need not each do it."""
        with suppress(Exception):  # `check` will meet the same error, and report it
            self._open(task)[1].imports.dependents(task.first.path)

    def _open(self, task: Task) -> tuple[Project, Program]:
        if self._project is None or self._project.root != task.first.root:
            self._project, self._program = _project_for(task, task.first.root), None
        self._program = self._program or Program(self._project)
        if self.memory.is_too_full_for(task.size):
            self._project.drop_trees()
            self._program = Program(self._project, self._program.imports)
            gc.collect()
            self.memory.start_over()
        return self._project, self._program

    def _check(self, task: Task, project: Project, program: Program) -> list[FileResult]:
        # Linked files may belong to nested projects, and each is seen within its own.
        programs = {project.root: program}
        projects = {project.root: project}
        for root in {job.root for job in task.jobs} - {project.root}:
            projects[root] = _project_for(task, root)
            programs[root] = Program(projects[root])
        originals = {job.path: _read(job, projects[job.root]) for job in task.jobs}
        if task.first.data is not None:
            programs = _with_sources(programs, originals)
        needs: dict[Path, set[Path]] = {path: set() for path in originals}

        def diagnose_patched(sources: Sources) -> Diagnoses:
            patched = {p: source for p, source in sources.items() if source is not originals[p]}
            job, is_alone = task.first, len(sources) == 1
            seen = _with_sources(programs, patched, after_fixes=is_alone)
            skips = is_alone and may_skip_wrappers(
                job, programs[job.root], originals[job.path], found[job.path]
            )
            return _diagnose_all(task, seen, sources, needs, skips_wrappers=skips)

        found = _diagnose_all(task, programs, originals, needs)
        if task.first.patch and any(found.values()):
            wants, is_guided = _wanted(task), task.first.guidance is not None
            repairs = repair(originals, found, diagnose_patched, wants, keeps_history=is_guided)
        else:
            repairs = {p: Repair(found[p], originals[p], [], set(), found[p]) for p in originals}
        linked = task.paths if len(task.jobs) > 1 else ()
        return [
            replace(
                _result(job, originals[job.path], repairs[job.path], linked, needs[job.path]),
                is_wrapped=_is_wrapped(job, programs[job.root], originals[job.path]),
                is_to_migrate=job.settings.to is not None,
            )
            for job in task.jobs
        ]


def _project_for(task: Task, root: Path) -> Project:
    guidance = task.first.guidance
    return Project(root, guidance.observations if guidance else None)


def _wanted(task: Task) -> Wanted:
    unsafe_in = {job.path for job in task.jobs if job.settings.unsafe_fixes}
    guidance = task.first.guidance

    def wants(path: Path, key: str, diagnostic: Diagnostic) -> bool:
        is_safe = diagnostic.fix is not None and diagnostic.fix.safety == "safe"
        return (is_safe or path in unsafe_in) and (not guidance or guidance.wants(key, diagnostic))

    return wants


def _is_wrapped(job: Job, program: Program, source: SourceFile) -> bool | None:
    is_assumed = job.settings.assume_wrapped or job.settings.to is not None
    return is_assumed or is_wrapped(program, program.file_of(source))


def _read(job: Job, project: Project) -> SourceFile:
    if job.data is None:
        return project.require(job.path)
    return SourceFile(job.path, document_from(job.path, job.data))


def _with_sources(
    programs: dict[Path, Program], sources: Sources, after_fixes: bool = False
) -> dict[Path, Program]:
    for source in sources.values():
        programs = {
            root: program.with_source(source, after_fixes=after_fixes)
            for root, program in programs.items()
        }
    return programs


def _diagnose_all(
    task: Task,
    programs: dict[Path, Program],
    sources: Sources,
    needs: dict[Path, set[Path]],
    skips_wrappers: bool = False,
) -> Diagnoses:
    """Adds to `needs` the other files that each file's fixes would change, if they were allowed."""
    diagnoses: Diagnoses = {}
    linked: set[Path] = set()
    for job in task.jobs:
        program, source = programs[job.root], sources[job.path]
        found = diagnoses[job.path] = diagnose(job, program, source, skips_wrappers=skips_wrappers)
        for key, diagnostic in found.items():
            needs[job.path].update(other_files(diagnostic))
            found[key] = with_allowed_fix(diagnostic, job, task.editable)
            if job.guidance:
                found[key] = without_cheating(found[key], source)
            linked.update(other_files(found[key]))
    # An unsafe fix that is only listed links too: its edits must fit the other file as patched.
    if task.first.patch and (missing := linked - sources.keys()):
        raise _LinksFound(missing)
    return diagnoses


def _result(
    job: Job, source: SourceFile, repaired: Repair, linked: tuple[Path, ...], needs: set[Path]
) -> FileResult:
    result = FileResult(job.name, job.path, linked=linked, needs=frozenset(needs))
    if not (repaired.found or linked):
        return result
    findings = _findings(job, repaired.found, source)
    original = source.document.encode()
    result = replace(
        result, findings=findings, remaining=findings, original=original, patched=original
    )
    if not (repaired.stored_edits or linked):
        return result

    from dpfix.source.diffs import unified_diff

    edits = repaired.stored_edits
    return replace(
        result,
        fixed=tuple(finding for finding in findings if finding.fingerprint in repaired.fixed),
        remaining=_findings(job, repaired.remaining, repaired.source),
        patched=repaired.source.document.encode(),
        patch=unified_diff(job.name, source.document, edits) if edits else b"",
        created=repaired.created,
        made=tuple(
            MadeFix(locate(fix.diagnostic, fix.key, fix.source, job.name, job.cwd), fix.ranges)
            for fix in repaired.made
        ),
    )


def _findings(job: Job, diagnostics: Diagnostics, source: SourceFile) -> tuple[Finding, ...]:
    return tuple(locate(d, key, source, job.name, job.cwd) for key, d in diagnostics.items())


def _describe(error: Exception) -> str:
    import traceback

    if os.environ.get("DPFIX_TRACEBACK"):
        traceback.print_exception(error, limit=-30)
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, RecursionError):
        return f"too deep to analyse: a very long chain of calls, or {TOO_DEEP}"
    frame = traceback.extract_tb(error.__traceback__, limit=-1)[0]
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return f"a bug in dpfix: {summary} ({Path(frame.filename).name}:{frame.lineno})"
