"""Remembers finished repositories, so that a later run does only what is missing or changed."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

import dpfix
from dpfix.batch.outcome import Outcome, patch_name
from dpfix.batch.output import STATE, in_the_way, is_foreign, require_own
from dpfix.engine.projects.roots import RootFinder
from dpfix.engine.projects.workspace import Project
from dpfix.engine.settings import SettingsFor
from dpfix.source.rewriting import write_atomically
from dpfix.source.written_modules import stored_path


@dataclass(frozen=True)
class _Record:
    version: Literal[1]
    inputs: str
    patch: str
    outcome: Outcome


class Journal:
    """Each repository's patch, and a record of it in a hidden folder of the output."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._folder = out / STATE

    def recall(self, name: str, inputs: str) -> Outcome | None:
        """Return the stored outcome, if it is current and its patch is still there."""
        record, path = self._read(name), self._out / patch_name(name)
        if record is None or record.inputs != inputs:
            return None
        is_intact = not record.patch or (
            path.is_file() and _digest(path.read_bytes()) == record.patch
        )
        return record.outcome if is_intact else None

    def record(self, outcome: Outcome, inputs: str, patch: bytes) -> None:
        """Store the outcome and its patch, or remove an earlier run's patch if this is empty."""
        name = outcome.name
        require_own(self._path(name), b'{"version": ')
        if not patch:
            self.remove_patch(name)
        elif self.has_foreign_patch(name, patch):
            raise in_the_way(self._out / patch_name(name))
        else:
            write_atomically(self._out / patch_name(name), patch)
        record = _Record(1, inputs, _digest(patch) if patch else "", outcome)
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._path(name), json.dumps(asdict(record)).encode())

    def remove_patch(self, name: str) -> None:
        if not self.has_foreign_patch(name):
            (self._out / patch_name(name)).unlink(missing_ok=True)

    def has_foreign_patch(self, name: str, new: bytes | None = None) -> bool:
        """Tell whether the patch file holds neither the recorded patch nor the `new` one."""
        record = self._read(name)
        recorded = record.patch if record else None
        path = self._out / patch_name(name)
        return is_foreign(path, lambda content: content == new or _digest(content) == recorded)

    def _read(self, name: str) -> _Record | None:
        try:
            return TypeAdapter(_Record).validate_json(self._path(name).read_bytes())
        except (OSError, ValidationError):
            return None

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_inputs(source: str, folder: Path, settings_for: SettingsFor) -> str:
    """Hash all that could change the outcome: the code, its context, the settings and dpfix."""
    root = RootFinder(folder, [folder]).root_of(folder)
    code = set(map(stored_path, [*Project(root).paths(), *Project(folder).paths()]))
    folders = sorted({path.parent for path in code if path.is_relative_to(folder)})
    settings = [settings_for(each) for each in folders]
    files = code | {each.baseline for each in settings if each.baseline and each.baseline.exists()}
    inputs = (source, _own_stamps(), settings, [_stamp(path) for path in sorted(files)])
    return _digest(ascii(inputs).encode())


@cache
def _own_stamps() -> list[tuple[str, int, int]]:
    # The version number is not enough, since dpfix is installed from git.
    return [_stamp(path) for path in sorted(Path(dpfix.__file__).parent.rglob("*.py"))]


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path), status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
