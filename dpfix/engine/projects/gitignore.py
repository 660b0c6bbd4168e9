"""Which files git ignores, and file patterns in the syntax of `.gitignore`."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dpfix.engine.projects.git import Git

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Patterns:
    """Patterns that apply below the folder `base`."""

    base: Path
    lines: tuple[str, ...]

    def match(self, path: Path, is_folder: bool) -> bool | None:
        """Return True for a match, False if a `!` pattern takes it back, None if none applies."""
        prefix = os.path.join(self.base, "")
        name = str(path)
        if not name.startswith(prefix):
            return None
        return self._spec.check_file(name[len(prefix) :] + ("/" if is_folder else "")).include

    def match_as_git(self, path: Path, is_folder: bool) -> bool | None:
        """Like `match`, but judge a folder as git does: to pathspec, `!*/` does not undo `*`."""
        return (self._for_folders if is_folder else self).match(path, is_folder=False)

    def malformed(self) -> list[str]:
        return [line for line in self.lines if _compile([line]) is None]

    @cached_property
    def _for_folders(self) -> "Patterns":
        return Patterns(self.base, tuple(re.sub(r"/\s*$", "", line) for line in self.lines))

    @cached_property
    def _spec(self) -> "GitIgnoreSpec":
        malformed = self.malformed()  # git passes over those
        spec = _compile([line for line in self.lines if line not in malformed])
        assert spec is not None
        return spec


def _compile(lines: list[str]) -> "GitIgnoreSpec | None":
    from pathspec import GitIgnoreSpec  # most runs have no pattern

    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error):
        return None


_Rules = frozenset[Path] | list[Patterns]
"""What git says that it ignores or, where git cannot be asked, the patterns in force."""


class GitIgnore:
    """The ignore rules in force while walking down from the folder `top`."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._rules: dict[Path, _Rules] = {}

    def enter(self, folder: Path) -> None:
        is_a_start = folder == self._top or os.path.exists(folder / ".git")
        rules = _rules_from_above(folder) if is_a_start else self._rules[folder.parent]
        if isinstance(rules, list):
            rules = rules + _read(folder / ".gitignore", folder)
        self._rules[folder] = rules

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """Tell whether a path is ignored. It must lie directly in a folder that was entered."""
        rules = self._rules[path.parent]
        if isinstance(rules, frozenset):
            return path in rules or path.parent in rules
        matches = (patterns.match_as_git(path, is_folder) for patterns in reversed(rules))
        return next((match for match in matches if match is not None), False)


def _rules_from_above(folder: Path) -> _Rules:
    chain = [folder, *folder.parents]
    repository = next((each for each in chain if os.path.exists(each / ".git")), None)
    if repository is None:
        return []
    if (ignored := _ask_git(repository, folder)) is not None:
        return ignored
    inherited = _read(repository / ".git/info/exclude", repository)
    for above in reversed(chain[1 : chain.index(repository) + 1]):
        inherited += _read(above / ".gitignore", above)
    # Someone who names an ignored folder wants it checked.
    return [patterns for patterns in inherited if not patterns.match_as_git(folder, True)]


def _ask_git(repository: Path, folder: Path) -> frozenset[Path] | None:
    """List what git ignores. Return None if it cannot tell, or ignores the whole folder."""
    git = Git(folder, {"GIT_CEILING_DIRECTORIES": str(repository.parent)})
    # A file-system monitor is a program that the repository's configuration names.
    safely = ("-c", "core.fsmonitor=false")
    if folder != repository and git.query(*safely, "check-ignore", "--no-index", "--", str(folder)):
        return None
    untracked = ("--others", "--ignored", "--exclude-standard", "--directory")
    listing = git.query(*safely, "ls-files", "-z", *untracked)
    if listing is None:
        return None
    return frozenset(folder / name for name in listing.split("\0") if name)


def _read(path: Path, base: Path) -> list[Patterns]:
    try:
        text = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""
    except OSError:
        return []
    return [Patterns(base, tuple(text.splitlines()))] if text else []
