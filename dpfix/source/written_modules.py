"""Paths for the modules that a notebook's `%%writefile` cells hold.

Each is analysed as a file of its own, in a folder that is not on disk: `lab.ipynb/%%writefile/`.
The notebook's other cells are there too, under its own name. So they all import each other
first, and then the files around the notebook.
"""

from collections.abc import Iterable
from pathlib import Path

_FOLDER = "%%writefile"


def module_paths(notebook: Path, written: Iterable[str]) -> list[Path]:
    """List the paths under which a notebook is analysed, given the modules that it writes."""
    paths = [notebook / _FOLDER / name for name in written]
    return [notebook / _FOLDER / notebook.name, *paths] if paths else [notebook]


def stored_path(path: Path) -> Path:
    """Return the file on disk that holds a module."""
    parts = path.parts
    return Path(*parts[: parts.index(_FOLDER)]) if _FOLDER in parts else path


def written_name(path: Path) -> str | None:
    """Return the name under which a notebook writes this module, such as `src/net.py`, if any."""
    stored = stored_path(path)
    if stored == path or path.suffix != ".py":
        return None
    return path.relative_to(stored / _FOLDER).as_posix()


def identifying_path(path: Path) -> Path:
    """Return a module's path in fingerprints, which stays when its notebook gains such a cell."""
    return path if written_name(path) else stored_path(path)
