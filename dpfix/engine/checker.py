"""Checks one file after another, in one process."""

import gc
import os
from dataclasses import dataclass, replace
from pathlib import Path

from dpfix.analysis.program import Program
from dpfix.engine.findings import Finding, Skipped
from dpfix.engine.fix_loop import BugError, Diagnostics, repair
from dpfix.engine.locating import fingerprints, locate
from dpfix.engine.paths import display_path
from dpfix.engine.project import Project
from dpfix.engine.results import FileResult
from dpfix.engine.settings import Settings
from dpfix.engine.suppression import unsuppressed
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.limits import TOO_DEEP
from dpfix.source.storage import document_from
from dpfix.transforms.rule import Diagnostic
from dpfix.transforms.target import Target

MEMORY_BUDGET = 5_000_000
"""Characters of parsed code, after which trees and analysis are dropped between two targets."""


@dataclass(frozen=True)
class Job:
    """All that is needed to check one file."""

    path: Path
    name: str
    """How reports spell `path`."""
    cwd: Path
    root: Path
    settings: Settings
    accepted: frozenset[str]
    """The fingerprints in the baseline."""
    patch: bool
    data: bytes | None = None
    """The content, if it is not to be read from `path`."""


class Checker:
    """Keeps one project's trees and analysis from file to file. No error escapes it."""

    def __init__(self) -> None:
        self._project: Project | None = None
        self._program: Program | None = None
        self._budget = 0
        self._discarded = 0
        """Characters of code that is no longer needed, but may be held by reference cycles."""

    def check(self, job: Job) -> FileResult | Skipped:
        project, program = self._open(job.root)
        try:
            return self._check(job, project, program)
        except SourceError as error:
            return Skipped(job.name, str(error))
        except Exception as error:
            # A half-finished analysis must not reach the next file.
            self._program = None
            return Skipped(job.name, _describe(error))
        finally:
            # Where a single target needs more than the budget, dropping it would only repeat work.
            self._budget = self._budget or max(MEMORY_BUDGET, project.parsed_size * 3 // 2)

    def _open(self, root: Path) -> tuple[Project, Program]:
        if self._project is None or self._project.root != root:
            self._discarded += self._project.parsed_size if self._project else 0
            self._project, self._program = Project(root), None
        project = self._project
        if self._budget and project.parsed_size + self._discarded > self._budget:
            project.drop_trees()
            self._program = None
            self._budget = self._discarded = 0
            gc.collect()
        if self._program is None:
            self._program = Program(project)
        return project, self._program

    def _check(self, job: Job, project: Project, program: Program) -> FileResult:
        def diagnose_version(version: SourceFile) -> Diagnostics:
            self._discarded += len(version.text)
            return _diagnose(job, program.with_source(version), version)

        if job.data is None:
            source = project.require(job.path)
            found = _diagnose(job, program, source)
        else:
            source = SourceFile(job.path, document_from(job.path, job.data))
            found = diagnose_version(source)
        if not found:
            return FileResult(job.name, job.path)

        findings = _findings(job, found, source)
        original = source.document.encode()
        unchanged = FileResult(job.name, job.path, findings, (), findings, original, original)
        if not job.patch:
            return unchanged
        repaired = repair(source, found, diagnose_version, job.settings.unsafe_fixes)
        if not repaired.stored_edits:
            return unchanged

        from dpfix.source.diffs import unified_diff

        return replace(
            unchanged,
            fixed=tuple(finding for finding in findings if finding.fingerprint in repaired.fixed),
            remaining=_findings(job, repaired.remaining, repaired.source),
            patched=repaired.source.document.encode(),
            patch=unified_diff(job.name, source.document, repaired.stored_edits),
        )


def _diagnose(job: Job, program: Program, source: SourceFile) -> Diagnostics:
    target = Target(program, source, job.settings.options)
    found = [diagnostic for rule in job.settings.rules for diagnostic in rule.check(target)]
    found = unsuppressed(found, source)
    if not found:
        return {}
    found.sort(key=lambda d: (d.start, d.end, d.code, d.message))
    keys = fingerprints(found, source.text, display_path(job.path, job.root))
    return {
        key: _without_unstorable_fix(diagnostic, source)
        for key, diagnostic in zip(keys, found, strict=True)
        if key not in job.accepted
    }


def _without_unstorable_fix(diagnostic: Diagnostic, source: SourceFile) -> Diagnostic:
    if diagnostic.fix is not None:
        try:
            source.document.stored_edits(diagnostic.fix.edits)
        except SourceError as error:
            advice = f"Do this by hand, because {error}: {diagnostic.fix.note}"
            return replace(diagnostic, fix=None, advice=advice)
    return diagnostic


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
    if isinstance(error, BugError):
        return f"a bug in dpfix: {error}"
    frame = traceback.extract_tb(error.__traceback__, limit=-1)[0]
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return f"a bug in dpfix: {summary} ({Path(frame.filename).name}:{frame.lineno})"
