"""Checks one file after another, in one process."""

import gc
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dpfix.analysis.program import Program
from dpfix.engine.findings import Finding, Skipped
from dpfix.engine.fix_loop import Diagnostics, Repair, by_hand, repair
from dpfix.engine.locating import fingerprints, locate
from dpfix.engine.paths import display_path
from dpfix.engine.project import Project
from dpfix.engine.results import FileResult
from dpfix.engine.settings import Settings
from dpfix.engine.suppression import unsuppressed
from dpfix.source.comments import keeping_comments
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.limits import TOO_DEEP
from dpfix.source.storage import document_from
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.target import Target

MEMORY_BUDGET = 8_000_000
"""Characters of parsed code that a run holds at once. Analysed, each takes about 80 bytes."""
_MAX_BUDGET_SHARES = 4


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

    @property
    def size(self) -> int:
        """About how many characters of code the file has. Most of a notebook is outputs."""
        size = os.path.getsize(self.path) if os.path.isfile(self.path) else 0
        return size // 16 if self.path.suffix == ".ipynb" else size


class Checker:
    """Keeps one project's trees and analysis from file to file. No error escapes it."""

    def __init__(self, processes: int = 1) -> None:
        self._program: Program | None = None
        self._project: Project | None = None
        self._budget = MEMORY_BUDGET // min(processes, _MAX_BUDGET_SHARES)
        self._context_size = 0
        """The characters that the first target needed, after the last drop."""
        self._discarded = 0
        """Characters of code that is no longer needed, but may be held by reference cycles."""

    def check(self, job: Job) -> FileResult | Skipped:
        try:
            return self._check(job, *self._open(job))
        except SourceError as error:
            return Skipped(job.name, str(error))
        except Exception as error:
            if self._program:  # a half-finished analysis must not reach the next file
                self._program = Program(self._program.workspace, self._program.imports)
            return Skipped(job.name, _describe(error))
        finally:
            if self._project and not self._context_size:
                self._context_size = self._project.parsed_size

    def prepare(self, job: Job) -> None:
        """Scans the job's project for imports, so that forked workers need not each do it."""
        with suppress(Exception):  # `check` will meet the same error, and report it
            self._open(job)[1].imports.dependents(job.path)

    def is_too_full_for(self, job: Job) -> bool:
        held = self._discarded + (self._project.parsed_size if self._project else 0)
        needed = 2 * job.size
        # Where one target's context fills the budget, dropping it would only repeat work.
        return held > max(self._budget - needed, self._context_size * 3 // 2)

    def _open(self, job: Job) -> tuple[Project, Program]:
        if self._project is None or self._project.root != job.root:
            self._discarded += self._project.parsed_size if self._project else 0
            self._project, self._program = Project(job.root), None
        self._program = self._program or Program(self._project)
        if self.is_too_full_for(job):
            self._project.drop_trees()
            self._program = Program(self._project, self._program.imports)
            self._context_size = self._discarded = 0
            gc.collect()
        return self._project, self._program

    def _check(self, job: Job, project: Project, program: Program) -> FileResult:
        def diagnose_version(version: SourceFile) -> Diagnostics:
            self._discarded += len(version.text) // 2  # it shares most of its tree
            return _diagnose(job, program.with_source(version, after_fixes=True), version)

        if job.data is None:
            source = project.require(job.path)
        else:
            source = SourceFile(job.path, document_from(job.path, job.data))
            program = program.with_source(source)
        found = _diagnose(job, program, source)
        if not found:
            return FileResult(job.name, job.path)

        repaired = Repair(found, source, [], set(), found)
        if job.patch:
            repaired = repair(source, found, diagnose_version, job.settings.unsafe_fixes)
        return _result(job, source, repaired)


def _result(job: Job, source: SourceFile, repaired: Repair) -> FileResult:
    findings = _findings(job, repaired.found, source)
    original = source.document.encode()
    unchanged = FileResult(job.name, job.path, findings, (), findings, original, original)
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
        key: _with_usable_fix(diagnostic, source)
        for key, diagnostic in zip(keys, found, strict=True)
        if key not in job.accepted
    }


def _with_usable_fix(diagnostic: Diagnostic, source: SourceFile) -> Diagnostic:
    """Sees to what every fix owes its file: comments are kept, and the edits can be stored."""
    if diagnostic.fix is None:
        return diagnostic
    fix = replace(diagnostic.fix, edits=keeping_comments(source, diagnostic.fix.edits))
    try:
        source.document.stored_edits(fix.edits)
    except SourceError as error:
        return by_hand(diagnostic, fix, str(error))
    return replace(diagnostic, fix=fix)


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
