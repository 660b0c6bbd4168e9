"""The torch version that a project pins."""

import re
from pathlib import Path

_PIN = re.compile(r"^[\s-]*(?:py)?torch\s*(?:===?|=|~=|<=)\s*(\d+)\.(\d+)", re.MULTILINE)
_FILES = ("requirements.txt", "environment.yml", "environment.yaml")


def pinned_torch(root: Path) -> tuple[int, int] | None:
    """From a requirements or conda file at the project's root. A lower bound pins nothing."""
    for path in (root / name for name in _FILES):
        if path.is_file() and (pin := _PIN.search(path.read_text("utf-8-sig", errors="replace"))):
            return int(pin[1]), int(pin[2])
    return None
