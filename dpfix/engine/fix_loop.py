"""Applies a file's fixes, pass after pass, until nothing is left to fix."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dpfix.engine.conflicts import Batch
from dpfix.source.edits import Edit, compose, moved_range
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.parsing import compiles
from dpfix.transforms.rule import Diagnostic

MAX_PASSES = 20

Diagnostics = dict[str, Diagnostic]
"""By fingerprint, in the order of the text."""


class BugError(Exception):
    """dpfix itself is at fault. The file is left as it is."""


@dataclass(frozen=True)
class Repair:
    source: SourceFile
    stored_edits: list[Edit]
    """From the original's stored text to that of `source`."""
    fixed: set[str]
    remaining: Diagnostics


def needs_another_analysis(applied: Diagnostics, waiting: Diagnostics, left: Diagnostics) -> bool:
    """Whether to analyse the patched file, or to trust that `left` is all that remains.

    `waiting` had fixes that collided with those `applied`; `left` had none that may be used.
    Even with neither, a fix can uncover a fault: a tensor that it moves meets one that it did not.
    """
    return bool(applied)


def repair(
    original: SourceFile,
    found: Diagnostics,
    diagnose: Callable[[SourceFile], Diagnostics],
    unsafe_fixes: bool,
) -> Repair:
    source, current = original, found
    total: list[Edit] = []
    first_applied: Diagnostics = {}
    for _ in range(MAX_PASSES):
        edits, applied, waiting, left = _plan(current, unsafe_fixes)
        stored_edits = source.document.stored_edits(edits)
        if not stored_edits:
            break
        first_applied = first_applied or applied
        source = _patched(source, stored_edits, applied)
        total = compose(total, stored_edits, source.document.stored)
        if waiting or needs_another_analysis(applied, waiting, left):
            current = diagnose(source)
        else:
            current = {key: _carried_over(d, edits, source) for key, d in left.items()}
            break
    else:
        raise BugError(f"the fixes for {_codes(applied)} do not settle")

    # Python 2 and notebooks may parse without compiling, before the patch as well as after.
    if total and not compiles(source.parsable) and compiles(original.parsable):
        raise BugError(f"the fixes for {_codes(first_applied)} do not compile")
    vanished = _vanished(original, found, source, current, total) if total else set()
    return Repair(source, total, vanished | first_applied.keys(), current)


def _plan(
    diagnostics: Diagnostics, unsafe_fixes: bool
) -> tuple[list[Edit], Diagnostics, Diagnostics, Diagnostics]:
    batch = Batch()
    applied: Diagnostics = {}
    waiting: Diagnostics = {}
    left: Diagnostics = {}
    for key, diagnostic in diagnostics.items():
        fix = diagnostic.fix
        if fix is None or (fix.safety == "unsafe" and not unsafe_fixes):
            left[key] = diagnostic
        elif batch.add(fix.edits):
            applied[key] = diagnostic
        else:
            waiting[key] = diagnostic
    return batch.edits, applied, waiting, left


def _patched(source: SourceFile, stored_edits: list[Edit], applied: Diagnostics) -> SourceFile:
    try:
        return SourceFile(source.path, source.document.edited(stored_edits))
    except SourceError as error:
        raise BugError(f"the fixes for {_codes(applied)} would cause a {error}") from None


def _carried_over(diagnostic: Diagnostic, edits: list[Edit], patched: SourceFile) -> Diagnostic:
    """An unfixed diagnostic, moved to its place in the patched text."""
    start, end = moved_range(diagnostic.start, diagnostic.end, edits)
    related = tuple(
        replace(note, source=patched, offset=moved_range(note.offset, note.offset, edits)[0])
        if note.source.path == patched.path
        else note
        for note in diagnostic.related
    )
    fix = diagnostic.fix
    if fix is not None:
        moved = (Edit(*moved_range(e.start, e.end, edits), e.text) for e in fix.edits)
        fix = replace(fix, edits=tuple(moved))
    return replace(diagnostic, start=start, end=end, related=related, fix=fix)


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


def _codes(diagnostics: Diagnostics) -> str:
    return ", ".join(sorted({diagnostic.code for diagnostic in diagnostics.values()}))
