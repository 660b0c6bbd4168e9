"""Which files git ignores."""

import os
from functools import cached_property
from pathlib import Path

from dpfix.engine.patterns import Patterns


class GitIgnore:
    """The ignore rules in force while walking down from the folder `top`."""

    def __init__(self, top: Path) -> None:
        self._top = top
        chain = [top, *top.parents]
        repository = next((folder for folder in chain if os.path.exists(folder / ".git")), None)
        self._in_repository = repository is not None
        inherited: list[Patterns] = []
        if repository is not None:
            inherited += _read(repository / ".git/info/exclude", repository)
            for folder in reversed(chain[1 : chain.index(repository) + 1]):
                inherited += _read(folder / ".gitignore", folder)
        # Someone who names an ignored folder wants it checked.
        self._rules = {top.parent: [rules for rules in inherited if not rules.verdict(top, True)]}

    def enter(self, folder: Path) -> None:
        self._rules[folder] = self._rules[folder.parent] + _read(folder / ".gitignore", folder)

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """`path` must lie directly in a folder that was entered."""
        verdicts = (rules.verdict(path, is_folder) for rules in reversed(self._rules[path.parent]))
        matches = next((verdict for verdict in verdicts if verdict is not None), False)
        return matches and path not in self._tracked

    @cached_property
    def _tracked(self) -> set[Path]:
        """Committed code, and its folders. A pattern such as `models/` does not hide those."""
        if not self._in_repository:
            return set()
        import subprocess

        # A file-system monitor is a program that the repository's configuration names.
        command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "*.py", "*.ipynb"]
        try:
            listing = subprocess.run(command, cwd=self._top, capture_output=True).stdout
        except OSError:
            return set()
        files = {self._top / os.fsdecode(name) for name in listing.split(b"\0") if name}
        folders = {file.parent for file in files}
        return files.union(folders, *(folder.parents for folder in folders))


def _read(path: Path, base: Path) -> list[Patterns]:
    try:
        text = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""
    except OSError:
        return []
    return [Patterns(base, tuple(text.splitlines()))] if text else []
