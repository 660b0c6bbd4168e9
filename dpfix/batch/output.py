"""The output folder. It may hold the user's files too, and batch changes only its own."""

import os
from collections.abc import Callable
from pathlib import Path

from dpfix.engine.projects.discovery import walk

SUMMARY, PAGE, CLONES, STATE = "summary.json", "report.html", "clones", ".state"

_HEAD_SIZE = 1_000
_SIGNATURES = {
    SUMMARY: b'{\n  "version": 1,\n  "repositories": [\n    {\n      "name": ',
    PAGE: b"<title>dpfix report</title>",
}


class BatchError(Exception):
    """A failure whose message is shown to the user as it is."""


def check_reports_are_own(out: Path) -> None:
    for name, signature in _SIGNATURES.items():
        require_own(out / name, signature)


def require_own(path: Path, signature: bytes) -> None:
    """Raise unless the name is free, or its file has `signature` near the start."""
    if is_foreign(path, lambda content: signature in content[:_HEAD_SIZE]):
        raise in_the_way(path)


def is_foreign(path: Path, is_own: Callable[[bytes], bool]) -> bool:
    return os.path.lexists(path) and not (path.is_file() and is_own(path.read_bytes()))


def in_the_way(path: Path) -> BatchError:
    return BatchError(
        f"{path} is in the way, and is not as dpfix wrote it; move it, or use another --out"
    )


def is_only_output(path: Path, out: Path) -> bool:
    """Tell whether `path` is what `dpfix batch *` picks up from an earlier run."""
    if path == out:
        return out.is_dir() and not any(walk(out, lambda below, _: below == out / CLONES))
    if path.parent != out or not (out / STATE).is_dir():
        return False
    if path.is_dir():
        return path.name == CLONES and (path / ".gitignore").exists()
    return path.name in _SIGNATURES or path.suffix == ".patch"
