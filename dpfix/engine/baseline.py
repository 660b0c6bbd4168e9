"""The baseline file: findings that a project has accepted, so that only new ones fail its CI."""

import json
import os
from pathlib import Path

from dpfix.engine.projects.paths import display_path, real_path
from dpfix.engine.results import Result
from dpfix.engine.settings import SettingsError
from dpfix.source.rewriting import write_atomically

VERSION = 1
_FIELDS = ("path", "code", "fingerprint")

_Entry = tuple[str, ...]


def read_fingerprints(path: Path) -> frozenset[str]:
    return frozenset(fingerprint for _, _, fingerprint in _read(path))


def write_baseline(path: Path, result: Result) -> None:
    """Record the findings in `result`, and keep the entries of files that it does not cover."""
    folder = real_path(path).parent
    names = {display_path(file.absolute_path, folder): file for file in result.files}
    entries: list[_Entry] = [
        (name, finding.code, finding.fingerprint)
        for name, file in names.items()
        for finding in file.findings
    ]
    if os.path.exists(path) and os.path.getsize(path):
        entries += [e for e in _read(path) if e[0] not in names and os.path.exists(folder / e[0])]
    findings = [dict(zip(_FIELDS, entry, strict=True)) for entry in sorted(entries)]
    text = json.dumps({"version": VERSION, "findings": findings}, indent=2) + "\n"
    write_atomically(path, text.encode())


def _read(path: Path) -> list[_Entry]:
    try:
        baseline = json.loads(path.read_bytes())
        version = baseline["version"]
        if version == VERSION:
            return [tuple(str(entry[key]) for key in _FIELDS) for entry in baseline["findings"]]
    except FileNotFoundError:
        raise SettingsError(f"{path}: no such baseline; make it with --write-baseline") from None
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}") from None
    except (KeyError, RecursionError, TypeError, ValueError):
        raise SettingsError(f"{path}: not a dpfix baseline") from None
    raise SettingsError(f"{path}: baseline version {version!r}, but this dpfix reads {VERSION}")
