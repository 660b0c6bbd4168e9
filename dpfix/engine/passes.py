"""What a pass of the fix loop works on, and a record of what became of each finding."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from dpfix.engine.findings import Ranges
from dpfix.source.edits import Edit, moved_range
from dpfix.source.files import SourceFile
from dpfix.transforms.diagnostic import Diagnostic

Diagnostics = dict[str, Diagnostic]
"""By fingerprint, in the order of the text."""
Diagnoses = dict[Path, Diagnostics]
Sources = dict[Path, SourceFile]


@dataclass(frozen=True)
class Candidate:
    """A fix that the settings allow."""

    path: Path
    key: str
    diagnostic: Diagnostic
    edits: dict[Path, tuple[Edit, ...]]


@dataclass(frozen=True)
class Made:
    """A fix that some pass made."""

    key: str
    diagnostic: Diagnostic
    source: SourceFile
    """The file as that pass found it."""
    ranges: Ranges
    """What it wrote, in the latest text."""


class History:
    def __init__(self) -> None:
        self.made: list[Made] = []
        self._passes = 0
        self._left: dict[str, tuple[Path, str, int, int]] = {}
        """The file, rule and range of each finding that the last pass did not fix."""

    def record(self, sources: Sources, found: Diagnoses, applied: list[Candidate]) -> None:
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
            self.made.append(Made(fix.key, fix.diagnostic, sources[fix.path], ranges))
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
        """A fingerprint counts equal findings, so it changes once an earlier twin is fixed."""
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
