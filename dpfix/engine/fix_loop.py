"""Applies the fixes of a file, or of linked files, pass after pass until none is left."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from dpfix.engine.findings import Ranges
from dpfix.source.edits import Edit, EditSet, compose, moved_range
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.parsing import compiles
from dpfix.transforms.diagnostic import Diagnostic, Fix, NewFile

Diagnostics = dict[str, Diagnostic]
"""One file's diagnostics by fingerprint, in the order of the text."""
Diagnoses = dict[Path, Diagnostics]
Sources = dict[Path, SourceFile]

MAX_PASSES = 10
"""The passes for one file. Each linked file adds one, as its fixes may wait for the others'."""

Wanted = Callable[[Path, str, Diagnostic], bool]
"""Whether to make the fix of a file's diagnostic with this fingerprint."""
_Problems = dict[tuple[Path, str, str], str]
"""What is wrong with the fixes of a rule, by file, rule and function."""


@dataclass(frozen=True)
class _Candidate:
    """A fix that the settings allow."""

    path: Path
    key: str
    diagnostic: Diagnostic
    edits: dict[Path, tuple[Edit, ...]]


@dataclass(frozen=True)
class AppliedFix:
    """A fix that some pass made."""

    key: str
    diagnostic: Diagnostic
    source: SourceFile
    """The file as that pass found it."""
    ranges: Ranges
    """What it wrote, in the latest text."""


class _History:
    """A record of each fix made, and of each finding left, for `verify --repair`."""

    def __init__(self) -> None:
        self.made: list[AppliedFix] = []
        self._passes = 0
        self._left: dict[str, tuple[Path, str, int, int]] = {}
        """The file, rule and range of each finding that the last pass did not fix."""

    def record(self, sources: Sources, found: Diagnoses, applied: list[_Candidate]) -> None:
        edits = {
            path: sorted({edit for fix in applied for edit in fix.edits.get(path, ())})
            for path in sources
        }

        def moved(ranges: Iterable[tuple[Path, int, int]]) -> Ranges:
            # An insertion's empty range comes back reversed, around the new text.
            ends = ((path, moved_range(start, end, edits[path])) for path, start, end in ranges)
            return tuple((path, min(both), max(both)) for path, both in ends)

        for fix in applied:
            ranges = tuple((p, e.start, e.end) for p, own in fix.edits.items() for e in own)
            self.made.append(AppliedFix(fix.key, fix.diagnostic, sources[fix.path], ranges))
        self.made = [replace(fix, ranges=moved(fix.ranges)) for fix in self.made]
        fixed = {fix.key for fix in applied}
        self._left = {
            key: (path, d.code, *moved_range(d.start, d.end, edits[path]))
            for path, diagnostics in found.items()
            for key, d in diagnostics.items()
            if key not in fixed
        }
        self._passes += 1

    def with_lasting_keys(self, found: Diagnoses) -> Diagnoses:
        """Key findings as earlier passes did. Fixing one changes the fingerprints of its equals."""
        left = dict(self._left)

        def key_of(path: Path, fingerprint: str, new: Diagnostic) -> str:
            for key, (old_path, code, start, end) in left.items():
                if (old_path, code) == (path, new.code) and start < new.end and new.start < end:
                    del left[key]
                    return key
            return f"{fingerprint}-{self._passes}"

        return {
            path: {key_of(path, key, new): new for key, new in diagnostics.items()}
            for path, diagnostics in found.items()
        }


class _BadFixes(Exception):
    """The fixes of some rules have gone wrong. That is a bug in those rules."""

    def __init__(self, fixes: Iterable[_Candidate], problem: str) -> None:
        self.problems: _Problems = {
            (fix.path, fix.diagnostic.code, fix.diagnostic.scope): problem for fix in fixes
        }


@dataclass
class Patched:
    """One file, after the passes so far."""

    found: Diagnostics
    """The original's diagnostics, less any fix that had to be withdrawn."""
    source: SourceFile
    remaining: Diagnostics
    stored_edits: list[Edit] = field(default_factory=list)
    """From the original's stored text to that of `source`."""
    fixed: set[str] = field(default_factory=set)
    made: list[AppliedFix] = field(default_factory=list)
    created: tuple[NewFile, ...] = ()


def apply_fixes(
    originals: Sources,
    found: Diagnoses,
    diagnose: Callable[[Sources], Diagnoses],
    wants: Wanted,
    keeps_history: bool,
) -> dict[Path, Patched]:
    """Patch `originals`, which holds every file that a fix changes.

    If a rule's fixes for a function go wrong, turn them into advice and start again.
    """
    problems: _Problems = {}
    while True:
        try:
            return _run_passes(
                originals,
                _withdraw(found, problems),
                lambda sources: _withdraw(diagnose(sources), problems),
                wants,
                _History() if keeps_history else None,
            )
        except _BadFixes as bad:
            problems.update(bad.problems)


def _run_passes(
    originals: Sources,
    found: Diagnoses,
    diagnose: Callable[[Sources], Diagnoses],
    wants: Wanted,
    history: _History | None,
) -> dict[Path, Patched]:
    files = {path: Patched(found[path], source, found[path]) for path, source in originals.items()}
    sources, current = originals, found
    for number in range(MAX_PASSES + len(originals) - 1):
        stored_edits, applied = _plan(sources, _candidates(sources, current, wants))
        if not stored_edits:
            break
        for fix in applied:
            files[fix.path].created += fix.diagnostic.fix.created if fix.diagnostic.fix else ()
            if number == 0:
                files[fix.path].fixed.add(fix.key)
        if history:
            history.record(sources, current, applied)
        for path, edits in stored_edits.items():
            file, patched = files[path], _patched(sources[path], edits)
            if patched is None:
                raise _BadFixes(_culprits(sources[path], applied), "would not compile")
            file.source = patched
            file.stored_edits = compose(file.stored_edits, edits, patched.document.stored)
        sources = {path: file.source for path, file in files.items()}
        # A fix can uncover a fault: a tensor that it moves meets one that it did not.
        current = history.with_lasting_keys(diagnose(sources)) if history else diagnose(sources)
    else:
        raise _BadFixes(applied, "would be needed again after each pass")

    if sources is originals:
        return files
    for path, file in files.items():
        file.remaining = current[path]
        file.fixed |= _vanished(originals[path], file)
        file.made = [fix for fix in history.made if fix.source.path == path] if history else []
    return files


def _candidates(sources: Sources, diagnoses: Diagnoses, wants: Wanted) -> Iterable[_Candidate]:
    for path, diagnostics in diagnoses.items():
        for key, diagnostic in diagnostics.items():
            fix = diagnostic.fix
            if fix and wants(path, key, diagnostic):
                others = {other.source.path: other.edits for other in fix.elsewhere}
                candidate = _Candidate(path, key, diagnostic, {path: fix.edits, **others})
                if any(o.source.text != sources[o.source.path].text for o in fix.elsewhere):
                    raise _BadFixes([candidate], "would edit an outdated version of another file")
                yield candidate


def _plan(
    sources: Sources, candidates: Iterable[_Candidate]
) -> tuple[dict[Path, list[Edit]], list[_Candidate]]:
    """Choose one pass's fixes and their stored edits. One that overlaps an earlier fix waits."""
    edit_sets = {path: EditSet() for path in sources}
    applied = []
    for fix in candidates:
        if all(edit_sets[path].has_room_for(edits) for path, edits in fix.edits.items()):
            applied.append(fix)
            for path, edits in fix.edits.items():
                edit_sets[path].add(edits)
    stored = {path: sources[path].document.stored_edits(edit_sets[path].edits) for path in sources}
    return {path: edits for path, edits in stored.items() if edits}, applied


def _patched(source: SourceFile, stored_edits: list[Edit]) -> SourceFile | None:
    """Return the file after the edits, or None if they break it."""
    try:
        patched = SourceFile(source.path, source.document.edited(stored_edits), earlier=source)
    except SourceError:
        return None
    # Python 2 and notebooks may parse without compiling, before the edits as well as after.
    if compiles(_changed(patched, source)) or not compiles(_changed(source, patched)):
        return patched
    return None


def _changed(source: SourceFile, other: SourceFile) -> list[ast.stmt]:
    """List the top-level statements that `other` lacks, and the `__future__` imports."""
    kept = set(other.tree.body)
    moved = {other.segment(statement) for statement in kept.difference(source.tree.body)}
    return [
        statement
        for statement in source.tree.body
        if (statement not in kept and source.segment(statement) not in moved)
        or getattr(statement, "module", None) == "__future__"
    ]


def _culprits(source: SourceFile, applied: list[_Candidate]) -> list[_Candidate]:
    """Find the fixes that break the file by themselves. If none does, blame all that edit it."""
    stored_edits = source.document.stored_edits
    editing = [fix for fix in applied if fix.edits.get(source.path)]
    alone = [fix for fix in editing if not _patched(source, stored_edits(fix.edits[source.path]))]
    return alone or editing


def _withdraw(diagnoses: Diagnoses, problems: _Problems) -> Diagnoses:
    def checked(path: Path, diagnostic: Diagnostic) -> Diagnostic:
        problem = problems.get((path, diagnostic.code, diagnostic.scope))
        if diagnostic.fix is None or problem is None:
            return diagnostic
        why = f"a bug in dpfix: this rule's fix {problem}"
        return by_hand(diagnostic, diagnostic.fix, why)

    return {
        path: {key: checked(path, diagnostic) for key, diagnostic in diagnostics.items()}
        for path, diagnostics in diagnoses.items()
    }


def by_hand(diagnostic: Diagnostic, fix: Fix, why: str) -> Diagnostic:
    """Turn a fix that cannot be made into advice."""
    return replace(diagnostic, fix=None, advice=f"{fix.note} Do that by hand ({why}).")


def _vanished(original: SourceFile, patched: Patched) -> set[str]:
    """Find the diagnostics whose code, after the patch, has no diagnostic of the same rule."""

    def stored_range(source: SourceFile, diagnostic: Diagnostic) -> tuple[int, int]:
        offset = source.document.stored_offset
        return offset(diagnostic.start), offset(max(diagnostic.end, diagnostic.start + 1))

    def survives(diagnostic: Diagnostic) -> bool:
        ranges = survivors.get(diagnostic.code)
        if not ranges:
            return False
        start, end = moved_range(*stored_range(original, diagnostic), patched.stored_edits)
        return any(start < other_end and other_start < end for other_start, other_end in ranges)

    survivors: dict[str, list[tuple[int, int]]] = {}
    for diagnostic in patched.remaining.values():
        survivors.setdefault(diagnostic.code, []).append(stored_range(patched.source, diagnostic))
    return {key for key, diagnostic in patched.found.items() if not survives(diagnostic)}
