"""Results, as plain data that can cross processes. Fields mirror the JSON output."""

from dataclasses import dataclass

from dpfix.transforms.diagnostic import Safety, Severity


@dataclass(frozen=True)
class Related:
    path: str
    line: int
    message: str
    cell: int | None = None


@dataclass(frozen=True)
class TextEdit:
    """Replaces a range of the stored file's text. Lines and columns count from 1."""

    line: int
    column: int
    end_line: int
    end_column: int
    content: str


@dataclass(frozen=True)
class ProposedFix:
    safety: Safety
    note: str
    edits: tuple[TextEdit, ...]


@dataclass(frozen=True)
class Excerpt:
    """The whole lines of Python that a finding touches. The finding is `text[start:end]`."""

    text: str
    start: int
    end: int


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    path: str
    line: int
    column: int
    end_line: int
    end_column: int
    related: tuple[Related, ...]
    fix: ProposedFix | None
    advice: str
    fingerprint: str
    """Stays the same when lines move: a hash of rule, path, scope, code and occurrence."""
    cell: int | None = None
    excerpt: Excerpt | None = None
    scope: str = ""
    """The qualified name of the enclosing function or class."""

    @property
    def full_message(self) -> str:
        """The message and the advice, for formats that have one field for both."""
        return f"{self.message.rstrip('.')}. {self.advice}" if self.advice else self.message


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str
