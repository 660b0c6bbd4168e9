"""The torch version that a project pins."""

import re
from pathlib import Path

_PIN = re.compile(r"^[\s-]*(?:py)?torch\s*(?:===?|=|~=|<=)\s*(\d+)\.(\d+)", re.MULTILINE)
_FILES = ("requirements.txt", "environment.yml", "environment.yaml")


def pinned_torch(root: Path) -> tuple[int, int] | None:
    """From a requirements or conda file at the project's root. A lower bound pins nothing."""
    for path in (root / name for name in _FILES):
        if path.is_file() and (pin := _PIN.search(_ascii_of(path))):
            return int(pin[1]), int(pin[2])
    return None


def _ascii_of(path: Path) -> str:
    """A pin is plain ASCII, so no other byte matters."""
    return path.read_text("ascii", errors="ignore").replace("\0", "")
