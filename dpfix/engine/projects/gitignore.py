"""Which files git ignores."""

import os
from pathlib import Path

from dpfix.engine.projects.git import Git
from dpfix.engine.projects.patterns import Patterns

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
        """`path` must lie directly in a folder that was entered."""
        rules = self._rules[path.parent]
        if isinstance(rules, frozenset):
            return path in rules or path.parent in rules
        verdicts = (patterns.own_verdict(path, is_folder) for patterns in reversed(rules))
        return next((verdict for verdict in verdicts if verdict is not None), False)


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
    return [patterns for patterns in inherited if not patterns.own_verdict(folder, True)]


def _ask_git(repository: Path, folder: Path) -> frozenset[Path] | None:
    """None if git is missing, refuses the repository, or ignores the whole folder."""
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
