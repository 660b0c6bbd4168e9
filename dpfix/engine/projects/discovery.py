"""Finds the Python files and notebooks below a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dpfix.engine.projects.gitignore import GitIgnore
from dpfix.engine.settings import SettingsFor

SUFFIXES = (".py", ".ipynb")

_FOREIGN_FOLDERS = {"__pycache__", "dist-packages", "node_modules", "site-packages", "venv"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta", "bin/activate_this.py")


def find_targets(
    named: Iterable[Path], settings_for: SettingsFor
) -> tuple[set[Path], dict[Path, str]]:
    """Find the files to check, and the folders that could not be listed, each with the reason.

    A named file is a target whatever its name is, even if it is missing.
    """

    def excluded(path: Path, is_folder: bool) -> bool:
        return settings_for(path.parent).excludes(path, is_folder)

    targets: set[Path] = set()
    unreadable: dict[Path, str] = {}
    for path in named:
        if os.path.isdir(path):
            targets.update(walk(path, excluded, unreadable))
        elif not settings_for(path.parent).excludes_named(path):
            targets.add(path)
    return targets, unreadable


def walk(
    top: Path, excluded: Callable[[Path, bool], bool], unreadable: dict[Path, str] | None = None
) -> Iterator[Path]:
    """Yield code files in no fixed order. Links are not followed, so none leads out or loops."""
    gitignore = GitIgnore(top)
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            children = list(code_and_folders(folder))
        except OSError as error:
            if unreadable is not None:
                unreadable[folder] = f"cannot be read: {error.strerror}"
            continue
        gitignore.enter(folder)
        for path, is_folder in children:
            if excluded(path, is_folder) or gitignore.ignores(path, is_folder):
                continue
            if is_folder:
                pending.append(path)
            else:
                yield path


def code_and_folders(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Yield a folder's code files, and the folders in it that may hold the user's own code."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _FOREIGN_FOLDERS and not _is_environment(entry.path):
                    yield folder / entry.name, True
            elif entry.name.endswith(SUFFIXES) and entry.is_file(follow_symlinks=False):
                yield folder / entry.name, False


def _is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in _ENVIRONMENT_MARKERS)
