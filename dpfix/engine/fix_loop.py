"""Applies the fixes of a file, or of linked files, pass after pass until none is left."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from dpfix.engine.conflicts import Batch
from dpfix.engine.passes import Candidate, Diagnoses, Diagnostics, History, Made, Sources
from dpfix.source.edits import Edit, compose, moved_range
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.parsing import compiles
from dpfix.transforms.diagnostic import Diagnostic, Fix, NewFile

MAX_PASSES = 10
"""For one file. Each linked file adds one, as its fixes may wait for those of the others."""

Wanted = Callable[[Path, str, Diagnostic], bool]
"""Whether to make the fix of a file's diagnostic with this fingerprint."""
_Problems = dict[tuple[Path, str, str], str]
"""What is wrong with the fixes of a rule, by file, rule and function."""


class _BadFixes(Exception):
    """The fixes of some rules have gone wrong. That is a bug in those rules."""

    def __init__(self, fixes: Iterable[Candidate], problem: str) -> None:
        self.problems: _Problems = {
            (fix.path, fix.diagnostic.code, fix.diagnostic.scope): problem for fix in fixes
        }


@dataclass(frozen=True)
class Repair:
    found: Diagnostics
    """The original's diagnostics, less any fix that had to be withdrawn."""
    source: SourceFile
    stored_edits: list[Edit]
    """From the original's stored text to that of `source`."""
    fixed: set[str]
    remaining: Diagnostics
    made: tuple[Made, ...] = ()
    created: tuple[NewFile, ...] = ()


def repair(
    originals: Sources,
    found: Diagnoses,
    diagnose: Callable[[Sources], Diagnoses],
    wants: Wanted,
    keeps_history: bool = False,
) -> dict[Path, Repair]:
    """Where a rule's fixes for a function go wrong, starts again without them, and says so.

    `originals` holds every file that a fix changes.
    """
    problems: _Problems = {}
    while True:
        try:
            return _run_passes(
                originals,
                _withdraw(found, problems),
                lambda sources: _withdraw(diagnose(sources), problems),
                wants,
                keeps_history,
            )
        except _BadFixes as bad:
            problems.update(bad.problems)


def _run_passes(
    originals: Sources,
    found: Diagnoses,
    diagnose: Callable[[Sources], Diagnoses],
    wants: Wanted,
    keeps_history: bool = False,
) -> dict[Path, Repair]:
    sources, current = originals, found
    totals: dict[Path, list[Edit]] = {path: [] for path in originals}
    first_applied: list[Candidate] = []
    created: dict[Path, tuple[NewFile, ...]] = dict.fromkeys(originals, ())
    history = History() if keeps_history else None
    for _ in range(MAX_PASSES + len(originals) - 1):
        stored_edits, applied = _plan(sources, _candidates(sources, current, wants))
        if not stored_edits:
            break
        for fix in applied:
            created[fix.path] += fix.diagnostic.fix.created if fix.diagnostic.fix else ()
        if history:
            history.record(sources, current, applied)
        sources = dict(sources)
        for path, edits in stored_edits.items():
            patched = _patched(sources[path], edits)
            if patched is None:
                raise _BadFixes(_culprits(sources[path], applied), "would not compile")
            sources[path] = patched
            totals[path] = compose(totals[path], edits, patched.document.stored)
        first_applied = first_applied or applied
        # A fix can uncover a fault: a tensor that it moves meets one that it did not.
        current = history.with_lasting_keys(diagnose(sources)) if history else diagnose(sources)
    else:
        raise _BadFixes(applied, "would be needed again after each pass")

    def repair_of(path: Path) -> Repair:
        fixed = {fix.key for fix in first_applied if fix.path == path}
        if first_applied:
            fixed |= _vanished(
                originals[path], found[path], sources[path], current[path], totals[path]
            )
        own = tuple(fix for fix in history.made if fix.source.path == path) if history else ()
        return Repair(
            found[path], sources[path], totals[path], fixed, current[path], own, created[path]
        )

    return {path: repair_of(path) for path in originals}


def _candidates(sources: Sources, diagnoses: Diagnoses, wants: Wanted) -> Iterable[Candidate]:
    for path, diagnostics in diagnoses.items():
        for key, diagnostic in diagnostics.items():
            fix = diagnostic.fix
            if fix and wants(path, key, diagnostic):
                others = {other.source.path: other.edits for other in fix.elsewhere}
                candidate = Candidate(path, key, diagnostic, {path: fix.edits, **others})
                if any(o.source.text != sources[o.source.path].text for o in fix.elsewhere):
                    raise _BadFixes([candidate], "would edit an outdated version of another file")
                yield candidate


def _plan(
    sources: Sources, candidates: Iterable[Candidate]
) -> tuple[dict[Path, list[Edit]], list[Candidate]]:
    """The stored edits of one pass. A fix that overlaps an earlier one, in any file, waits."""
    batches = {path: Batch() for path in sources}
    applied = []
    for fix in candidates:
        if all(batches[path].has_room_for(edits) for path, edits in fix.edits.items()):
            applied.append(fix)
            for path, edits in fix.edits.items():
                batches[path].add(edits)
    stored = {path: sources[path].document.stored_edits(batches[path].edits) for path in sources}
    return {path: edits for path, edits in stored.items() if edits}, applied


def _patched(source: SourceFile, stored_edits: list[Edit]) -> SourceFile | None:
    """The file after the edits, or None if they break it."""
    try:
        patched = SourceFile(source.path, source.document.edited(stored_edits), earlier=source)
    except SourceError:
        return None
    # Python 2 and notebooks may parse without compiling, before the edits as well as after.
    if compiles(_changed(patched, source)) or not compiles(_changed(source, patched)):
        return patched
    return None


def _changed(source: SourceFile, other: SourceFile) -> list[ast.stmt]:
    """The top-level statements that `other` lacks, and those whose place in the file matters."""
    kept = set(other.tree.body)
    moved = {other.segment(statement) for statement in kept.difference(source.tree.body)}
    return [
        statement
        for statement in source.tree.body
        if (statement not in kept and source.segment(statement) not in moved)
        or getattr(statement, "module", None) == "__future__"
    ]


def _culprits(source: SourceFile, applied: list[Candidate]) -> list[Candidate]:
    """The fixes that break the file by themselves. If none does, all that edit it are to blame."""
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
    """The diagnostic without a fix that cannot be made, and with that fix as its advice."""
    return replace(diagnostic, fix=None, advice=f"{fix.note} Do that by hand ({why}).")


def _vanished(
    original: SourceFile,
    found: Diagnostics,
    patched: SourceFile,
    remaining: Diagnostics,
    stored_edits: list[Edit],
) -> set[str]:
    """The diagnostics whose code, after the patch, has no diagnostic of the same rule."""

    def stored_range(source: SourceFile, diagnostic: Diagnostic) -> tuple[int, int]:
        offset = source.document.stored_offset
        return offset(diagnostic.start), offset(max(diagnostic.end, diagnostic.start + 1))

    def survives(diagnostic: Diagnostic) -> bool:
        ranges = survivors.get(diagnostic.code)
        if not ranges:
            return False
        start, end = moved_range(*stored_range(original, diagnostic), stored_edits)
        return any(start < other_end and other_start < end for other_start, other_end in ranges)

    survivors: dict[str, list[tuple[int, int]]] = {}
    for diagnostic in remaining.values():
        survivors.setdefault(diagnostic.code, []).append(stored_range(patched, diagnostic))
    return {key for key, diagnostic in found.items() if not survives(diagnostic)}
