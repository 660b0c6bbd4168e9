"""Comments that silence findings: `# dpfix: ignore[DPF101]` and `# noqa: DPF101`."""

import re
from bisect import bisect_right

from dpfix.source.files import SourceFile
from dpfix.source.lexing import comments
from dpfix.transforms.diagnostic import Diagnostic

_HINT = re.compile(r"(?i)#\s*(?:dpfix:|noqa\s*:.*DPF)")
_EVERYTHING = re.compile(r"(?i)#\s*dpfix:\s*ignore\b(?![-:]|\s*(?:[\[(]|DPF))")
# A noqa with no codes was written for some other tool, so it silences nothing here.
_CODES = re.compile(r"(?i)#\s*(?:dpfix:\s*ignore\s*\[|noqa\s*:)((?:[\s,]*[A-Z]+\d+)+)")


def unsuppressed(diagnostics: list[Diagnostic], source: SourceFile) -> list[Diagnostic]:
    """Drop each diagnostic that has a comment for it on any of its lines."""
    if not diagnostics or not _HINT.search(source.text):
        return diagnostics

    def line_of(offset: int) -> int:
        return bisect_right(source.line_starts, offset)

    by_line = {line_of(comment.start()): comment[0] for comment in comments(source.parsable)}

    def is_silenced(found: Diagnostic) -> bool:
        lines = range(line_of(found.start), line_of(max(found.start, found.end - 1)) + 1)
        return any(_silences(by_line.get(line, ""), found.code) for line in lines)

    return [diagnostic for diagnostic in diagnostics if not is_silenced(diagnostic)]


def _silences(comment: str, code: str) -> bool:
    listed = " ".join(_CODES.findall(comment)).upper().replace(",", " ").split()
    return code in listed or _EVERYTHING.search(comment) is not None
