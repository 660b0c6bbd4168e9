"""What an inspection shows about one fix, or about its finding."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Literal

from dpfix.engine.findings import Finding, MadeFix
from dpfix.engine.projects.paths import real_path
from dpfix.source.files import SourceFile
from dpfix.source.storage import document_from
from dpfix.verify.protocol import Inspection, Line
from dpfix.verify.repair.attempts import Attempt

Coverage = Literal["executed", "partly executed", "not executed"]


def coverage(attempt: Attempt, fix: MadeFix) -> Coverage:
    ran = {answer for edit in fix.ranges for answer in _ran(attempt, *edit)}
    return "partly executed" if len(ran) == 2 else "executed" if True in ran else "not executed"


def _ran(attempt: Attempt, path: Path, start: int, end: int) -> Iterator[bool]:
    """Yield whether the expressions in or around an edit ran. An import, say, yields nothing."""
    if (source := _patched_source(attempt, path)) is None:
        return
    watched = attempt.inspected.inspection.ran.get(str(path))
    if watched is None:
        yield False
        return
    spans = [(source.offset(*at[:2]), source.offset(*at[2:]), ran) for at, ran in watched.items()]
    inside = [ran for first, last, ran in spans if start <= first and last <= end]
    around = [(last - first, ran) for first, last, ran in spans if first <= start and end <= last]
    if inside or around:
        yield any(inside) if inside else min(around)[1]
    elif start == end or "import" not in source.text[start:end].split():
        # What is removed or reworded, as in `self.register_buffer(`, runs if what follows does.
        following = [(first, ran) for first, _, ran in spans if first >= start]
        yield min(following)[1] if following else True


def edited_lines(attempt: Attempt, fix: MadeFix) -> list[Line]:
    """Return the lines that a fix edits, numbered as in the patched files."""
    lines: set[Line] = set()
    for path, start, end in fix.ranges:
        if source := _patched_source(attempt, path):
            written = source.text[start:end]
            first = source.text.count("\n", 0, end - len(written.lstrip("\n"))) + 1
            last = first + written.strip("\n").count("\n")
            lines.update((str(path), line) for line in range(first, last + 1))
    return sorted(lines)


def trains_past_the_wrapper(attempt: Attempt, fix: MadeFix) -> bool:
    """Return whether a fix unwraps a model on a line that then trains it on one GPU."""
    bypasses = attempt.inspected.inspection.bypasses
    return fix.finding.code == "DPF403" and not bypasses.isdisjoint(edited_lines(attempt, fix))


def is_confirmed(finding: Finding, original: Inspection) -> bool:
    """Return whether a stray tensor was made, or met another, at the finding's line."""
    place = _line(finding.path, finding.line)
    return any(place in (found.origin, *found.stack[:1]) for found in original.mismatches)


def was_reached(finding: Finding, inspection: Inspection) -> bool:
    """Return whether the run passed through every place that a finding names."""
    places = [(finding.path, finding.line), *((r.path, r.line) for r in finding.related)]
    for path, line in (_line(*place) for place in places):
        watched = inspection.ran.get(path)
        if watched is None or not all(ran for span, ran in watched.items() if span[0] == line):
            return False
    return True


def _line(shown_path: str, line: int) -> Line:
    return str(real_path(Path(shown_path))), line


def _patched_source(attempt: Attempt, path: Path) -> SourceFile | None:
    content = attempt.patched.get(str(path))
    return None if content is None else _parsed(path, content)


@cache
def _parsed(path: Path, content: bytes) -> SourceFile:
    return SourceFile(path, document_from(path, content))
