"""The two spellings of a path: the one that identifies a file, and the one that people see."""

import os
from pathlib import Path

from dpfix.source.written_modules import stored_path


def real_path(path: Path) -> Path:
    """Make a path absolute and free of links. Unlike `Path.resolve`, a loop raises no error."""
    return Path(os.path.realpath(path))


def display_path(path: Path, base: Path) -> str:
    try:
        return os.path.relpath(path, base).replace(os.sep, "/")
    except ValueError:  # on another Windows drive
        return path.as_posix()


def stored_name(module: Path, base: Path) -> str:
    """Return the display path of the file that holds a module, which may be a notebook."""
    return display_path(stored_path(module), base)
