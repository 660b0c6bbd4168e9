"""File patterns in the syntax of `.gitignore`."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Patterns:
    """Patterns that apply below the folder `base`."""

    base: Path
    lines: tuple[str, ...]

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """True if the path matches, False if a `!` pattern takes it back, None if none applies."""
        prefix = os.path.join(self.base, "")
        name = str(path)
        if not name.startswith(prefix):
            return None
        return self._spec.check_file(name[len(prefix) :] + ("/" if is_folder else "")).include

    def own_verdict(self, path: Path, is_folder: bool) -> bool | None:
        """As `verdict`, but as git judges a folder: pathspec does not let `!*/` take back `*`."""
        return (self._for_folders if is_folder else self).verdict(path, is_folder=False)

    def malformed(self) -> list[str]:
        return [line for line in self.lines if _compile([line]) is None]

    @cached_property
    def _for_folders(self) -> "Patterns":
        return Patterns(self.base, tuple(re.sub(r"/\s*$", "", line) for line in self.lines))

    @cached_property
    def _spec(self) -> "GitIgnoreSpec":
        spec = _compile(list(self.lines))
        if spec is None:  # git passes over lines that it cannot read
            spec = _compile([line for line in self.lines if _compile([line]) is not None])
        assert spec is not None
        return spec


def _compile(lines: list[str]) -> "GitIgnoreSpec | None":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error):
        return None
