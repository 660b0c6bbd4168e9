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
    """Drops each diagnostic that has a comment for it on any of its lines."""
    if not diagnostics or not _HINT.search(source.text):
        return diagnostics

    def line_of(offset: int) -> int:
        return bisect_right(source.line_starts, offset)

    by_line = {line_of(comment.start()): comment[0] for comment in comments(source.parsable)}
    return [
        diagnostic
        for diagnostic in diagnostics
        if not any(
            _silences(by_line.get(line, ""), diagnostic.code)
            for line in range(
                line_of(diagnostic.start), line_of(max(diagnostic.start, diagnostic.end - 1)) + 1
            )
        )
    ]


def _silences(comment: str, code: str) -> bool:
    listed = " ".join(_CODES.findall(comment)).upper().replace(",", " ").split()
    return code in listed or _EVERYTHING.search(comment) is not None
