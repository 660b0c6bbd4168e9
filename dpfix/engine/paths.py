"""The two spellings of a path: the one that identifies a file, and the one that people see."""

import os
from pathlib import Path


def real_path(path: Path) -> Path:
    """Absolute and free of links. Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


def display_path(path: Path, base: Path) -> str:
    try:
        return os.path.relpath(path, base).replace(os.sep, "/")
    except ValueError:  # on another Windows drive
        return path.as_posix()
