"""Decides which project a file belongs to. The rest of that project is its context."""

import os
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path

from dpfix.engine.projects.discovery import code_and_folders
from dpfix.engine.projects.paths import real_path

_MARKERS = (".git", ".hg", "pyproject.toml")
_MAX_GUESSED_SIZE = 2_000
"""Code files and folders. A larger tree with no marker is taken for several unrelated things."""


def shared_folders() -> set[Path]:
    """List the folders that hold many unrelated things, and are nobody's project."""
    home = Path(os.path.expanduser("~"))
    folders = [home, home.parent, *(home / name for name in ("Desktop", "Documents", "Downloads"))]
    temporary = ("/", "/tmp", "/var/tmp", os.environ.get("TMPDIR"), os.environ.get("TEMP"))
    return {real_path(Path(folder)) for folder in (*folders, *temporary) if folder}


class RootFinder:
    def __init__(self, cwd: Path, named: Iterable[Path]) -> None:
        self.cwd = cwd
        self._named = set(named)
        self._shared = shared_folders()
        self._roots: dict[Path, Path] = {}
        self._is_one_project = cache(_is_small_and_holds_no_repository)

    def root_of(self, folder: Path) -> Path:
        if folder not in self._roots:
            chain = list(takewhile(self._may_be_project, (folder, *folder.parents)))
            marked = (f for f in chain if any(os.path.exists(f / name) for name in _MARKERS))
            self._roots[folder] = next(marked, None) or self._guess(folder, chain)
        return self._roots[folder]

    def _may_be_project(self, folder: Path) -> bool:
        return folder not in self._shared and folder != folder.parent

    def _guess(self, root: Path, chain: list[Path]) -> Path:
        """Climb out of packages, and on to folders that hold code or that the user is in."""
        while os.path.exists(root / "__init__.py") and root != root.parent:
            root = root.parent
        for folder in chain:
            if folder not in root.parents:
                continue
            adjacent = root.parent in (folder, folder / "src")
            likely = folder == self.cwd or (adjacent and _holds_code(folder))
            if folder in self._named or (likely and self._is_one_project(folder)):
                root = folder
        return root


def _children(folder: Path) -> list[tuple[Path, bool]]:
    try:
        return list(code_and_folders(folder))
    except OSError:
        return []


def _holds_code(folder: Path) -> bool:
    return any(not is_folder for _, is_folder in _children(folder))


def _is_small_and_holds_no_repository(top: Path) -> bool:
    size = 0
    pending = [top]
    while pending:
        folder = pending.pop()
        children = _children(folder)
        size += len(children)
        if size > _MAX_GUESSED_SIZE or os.path.exists(folder / ".git"):
            return False
        pending += [path for path, is_folder in children if is_folder]
    return True
