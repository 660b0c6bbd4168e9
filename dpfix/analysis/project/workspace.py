"""What the analysis needs from whoever owns the files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from dpfix.analysis.project.observed import Observed
from dpfix.source.files import SourceFile


class Workspace(Protocol):
    """One project's files. All paths are absolute."""

    @property
    def root(self) -> Path: ...

    @property
    def observed(self) -> Observed: ...

    def paths(self) -> Sequence[Path]:
        """Return every Python file and notebook of the project, sorted."""

    def text(self, path: Path) -> str:
        """Return the file's Python text without parsing it, or "" if it cannot be read."""

    def load(self, path: Path) -> SourceFile | None:
        """Return the parsed file, or None if it is missing or cannot be parsed."""
