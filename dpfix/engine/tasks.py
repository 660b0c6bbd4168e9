"""The work that a checker is given, and what it answers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dpfix.engine.editable import Editable
from dpfix.engine.findings import Skipped
from dpfix.engine.guidance import Guidance
from dpfix.engine.results import FileResult
from dpfix.engine.settings import Settings


@dataclass(frozen=True)
class Job:
    """All that is needed to check one file."""

    path: Path
    name: str
    """How reports spell `path`."""
    cwd: Path
    root: Path
    settings: Settings
    accepted: frozenset[str]
    """The fingerprints in the baseline."""
    patch: bool
    data: bytes | None = None
    """The content, if it is not to be read from `path`."""
    guidance: Guidance | None = None

    @property
    def size(self) -> int:
        """About how many characters of code the file has. Most of a notebook is outputs."""
        size = os.path.getsize(self.path) if os.path.isfile(self.path) else 0
        return size // 16 if self.path.suffix == ".ipynb" else size


@dataclass(frozen=True)
class Task:
    """One file, or several that fixes link, in the order of their paths."""

    jobs: tuple[Job, ...]
    editable: Editable

    @property
    def first(self) -> Job:
        return self.jobs[0]

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(job.path for job in self.jobs)

    @property
    def size(self) -> int:
        return sum(job.size for job in self.jobs)


@dataclass(frozen=True)
class Links:
    """Fixes change these targets too, so the task must be done again with them in it."""

    paths: frozenset[Path]


Outcome = list[FileResult] | Links | Skipped
"""`Skipped` has the first file's name, and stands for the whole task."""

OnProgress = Callable[[int, int], None]
"""Is told how many files are done, and of how many."""
