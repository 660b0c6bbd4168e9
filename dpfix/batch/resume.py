"""Remembers finished repositories, so that a later run does only what is missing or changed."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

import dpfix
from dpfix.batch.outcome import Outcome, patch_name
from dpfix.engine.project import Project
from dpfix.engine.roots import RootFinder
from dpfix.engine.settings import Settings
from dpfix.source.storage import write_atomically


@dataclass(frozen=True)
class _Record:
    version: Literal[1]
    inputs: str
    patch: str
    outcome: Outcome


class Journal:
    """One record for each repository, in a hidden folder of the output."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._folder = out / ".state"

    def recall(self, name: str, inputs: str) -> Outcome | None:
        """None unless the record is readable, current, and its patch is still there."""
        try:
            record = TypeAdapter(_Record).validate_json(self._path(name).read_bytes())
            is_current = (record.inputs, record.patch) == (inputs, self._patch_digest(name))
        except (OSError, ValidationError):
            return None
        return record.outcome if is_current else None

    def record(self, outcome: Outcome, inputs: str) -> None:
        record = _Record(1, inputs, self._patch_digest(outcome.name), outcome)
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._path(outcome.name), json.dumps(asdict(record)).encode())

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def _patch_digest(self, name: str) -> str:
        path = self._out / patch_name(name)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def digest_inputs(source: str, folder: Path, settings_for: Callable[[Path], Settings]) -> str:
    """Changes when the outcome could: with the code, its context, the settings or dpfix itself."""
    root = RootFinder(folder, [folder]).root_of(folder)
    code = {*Project(root).paths(), *Project(folder).paths()}
    folders = sorted({path.parent for path in code if path.is_relative_to(folder)})
    settings = [settings_for(each) for each in folders]
    files = code | {each.baseline for each in settings if each.baseline and each.baseline.exists()}
    inputs = (source, _own_stamps(), settings, [_stamp(path) for path in sorted(files)])
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()


@cache
def _own_stamps() -> list[tuple[str, int, int]]:
    # The version number is not enough, since dpfix is installed from git.
    return [_stamp(path) for path in sorted(Path(dpfix.__file__).parent.rglob("*.py"))]


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path), status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
