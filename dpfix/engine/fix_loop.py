"""Applies a file's fixes, pass after pass, until nothing is left to fix."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from dpfix.engine.conflicts import Batch
from dpfix.source.edits import Edit, compose, moved_range
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.parsing import compiles
from dpfix.transforms.diagnostic import Diagnostic, Fix

MAX_PASSES = 10

Diagnostics = dict[str, Diagnostic]
"""By fingerprint, in the order of the text."""


class _BadFixes(Exception):
    """The fixes of some rules have gone wrong. That is a bug in those rules."""

    def __init__(self, diagnostics: Iterable[Diagnostic], problem: str) -> None:
        self.problems = {(d.code, d.scope): problem for d in diagnostics}


@dataclass(frozen=True)
class Repair:
    found: Diagnostics
    """The original's diagnostics, less any fix that had to be withdrawn."""
    source: SourceFile
    stored_edits: list[Edit]
    """From the original's stored text to that of `source`."""
    fixed: set[str]
    remaining: Diagnostics


def repair(
    original: SourceFile,
    found: Diagnostics,
    diagnose: Callable[[SourceFile], Diagnostics],
    unsafe_fixes: bool,
) -> Repair:
    """Where a rule's fixes for a function go wrong, starts again without them, and says so."""
    problems: dict[tuple[str, str], str] = {}
    while True:
        try:
            return _run_passes(
                original,
                _withdraw(found, problems),
                lambda source: _withdraw(diagnose(source), problems),
                unsafe_fixes,
            )
        except _BadFixes as bad:
            problems.update(bad.problems)


def _run_passes(
    original: SourceFile,
    found: Diagnostics,
    diagnose: Callable[[SourceFile], Diagnostics],
    unsafe_fixes: bool,
) -> Repair:
    source, current = original, found
    total: list[Edit] = []
    first_applied: Diagnostics = {}
    for _ in range(MAX_PASSES):
        edits, applied = _plan(current, unsafe_fixes)
        stored_edits = source.document.stored_edits(edits)
        if not stored_edits:
            break
        patched = _patched(source, stored_edits)
        if patched is None:
            raise _BadFixes(_culprits(source, applied), "would not compile")
        first_applied = first_applied or applied
        total = compose(total, stored_edits, patched.document.stored)
        source = patched
        # A fix can uncover a fault: a tensor that it moves meets one that it did not.
        current = diagnose(source)
    else:
        raise _BadFixes(applied.values(), "would be needed again after each pass")

    vanished = _vanished(original, found, source, current, total) if total else set()
    return Repair(found, source, total, vanished | first_applied.keys(), current)


def _plan(diagnostics: Diagnostics, unsafe_fixes: bool) -> tuple[list[Edit], Diagnostics]:
    """A fix that overlaps an earlier one waits for the next pass."""
    batch = Batch()
    applied: Diagnostics = {}
    for key, diagnostic in diagnostics.items():
        fix = diagnostic.fix
        if fix and (unsafe_fixes or fix.safety == "safe") and batch.add(fix.edits):
            applied[key] = diagnostic
    return batch.edits, applied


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
    same = {other.segment(statement) for statement in other.tree.body}
    return [
        statement
        for statement in source.tree.body
        if source.segment(statement) not in same
        or getattr(statement, "module", None) == "__future__"
    ]


def _culprits(source: SourceFile, applied: Diagnostics) -> list[Diagnostic]:
    """The diagnostics whose fix breaks the file by itself. If none does, all are to blame."""
    stored_edits = source.document.stored_edits
    alone = [
        d for d in applied.values() if d.fix and not _patched(source, stored_edits(d.fix.edits))
    ]
    return alone or list(applied.values())


def _withdraw(diagnostics: Diagnostics, problems: dict[tuple[str, str], str]) -> Diagnostics:
    def checked(diagnostic: Diagnostic) -> Diagnostic:
        problem = problems.get((diagnostic.code, diagnostic.scope))
        if diagnostic.fix is None or problem is None:
            return diagnostic
        why = f"a bug in dpfix: this rule's fix {problem}"
        return by_hand(diagnostic, diagnostic.fix, why)

    return {key: checked(diagnostic) for key, diagnostic in diagnostics.items()}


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
