"""Turns the command's arguments into named repositories."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from dpfix.batch.output import BatchError, is_only_output
from dpfix.engine.projects.paths import real_path

# scheme://host/path, or ssh's user@host:path.
_GIT_URL = re.compile(r"[a-z][a-z0-9+]*://.|\w[\w.-]*@[\w.-]+:.", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
# A line of a list, less any quotes around it and any comment after it.
_ENTRY = re.compile(r"""(["']?)(?P<text>.+?)\1(?:\s+#.*)?""")
_MAX_NAME_BYTES = 240
"""Leaves room for a suffix, within the 255 that file systems allow."""


@dataclass(frozen=True)
class Repository:
    name: str
    location: Path | str
    """An absolute folder, or a git URL."""
    problem: str | None = None
    """Why the argument, a file, names no repository."""

    @property
    def source(self) -> str:
        """The location, fit for a report that will be passed around."""
        return without_credentials(str(self.location))


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def list_repositories(arguments: Sequence[str], out: Path) -> list[Repository]:
    """List each once, in the order given. Later ones of the same name become NAME-2, NAME-3."""
    out = real_path(out)
    named: list[Path | str] = []
    problems: dict[Path | str, str] = {}
    for argument in arguments:
        location = _locate(argument, Path.cwd())
        if isinstance(location, str) or not os.path.isfile(location):
            named.append(location)
        elif not is_only_output(location, out):
            try:
                named += _read_list(location)
            except BatchError as error:  # a stray file in `dpfix batch *` must not stop the rest
                named.append(location)
                problems[location] = f"{argument} {error}"
    if out in named and not out.exists():
        raise BatchError(f"{out}: no such folder")
    locations = [
        each
        for each in dict.fromkeys(named)
        if isinstance(each, str) or not is_only_output(each, out)
    ]
    if problems.keys() >= set(locations):
        nothing = "no repositories were named, apart from the output folder"
        raise BatchError(next(iter(problems.values()), nothing))
    repositories = []
    taken: set[str] = set()
    for location in locations:
        stem = _name(location)
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        # Some file systems ignore case.
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        repositories.append(Repository(name, location, problems.get(location)))
    return repositories


def _read_list(path: Path) -> list[Path | str]:
    if path.suffix in (".py", ".ipynb"):
        raise BatchError("is a source file; name its folder, or run `dpfix --diff`")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BatchError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise BatchError("is not a list of repositories in UTF-8 text")
    lines = (line for line in map(str.strip, text.splitlines()) if line)
    entries = [_entry(line, path.parent) for line in lines if not line.startswith("#")]
    names_none = not any(isinstance(entry, str) or os.path.isdir(entry) for entry in entries)
    if entries and names_none and path.suffix != ".txt":
        raise BatchError("is not a list of repositories: no line names a folder or a URL")
    return entries


def _entry(line: str, folder: Path) -> Path | str:
    """Read a line of a list. A folder's name may itself hold quotes or a `#`."""
    match = _ENTRY.fullmatch(line)
    return _locate(match["text"] if match and not os.path.isdir(folder / line) else line, folder)


def _locate(text: str, folder: Path) -> Path | str:
    if _GIT_URL.match(text):
        return text
    # Unlike `Path.expanduser`, this accepts an unknown ~user.
    return real_path(folder / os.path.expanduser(text))


def _name(location: Path | str) -> str:
    if isinstance(location, Path):
        name = location.name or "root"
    else:
        path = without_credentials(location).rstrip("/").removesuffix(".git").rstrip("/")
        name = re.split(r"[/:\\]", path)[-1].strip(".") or "repository"
    name = name[:_MAX_NAME_BYTES]
    while len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = name[:-1]
    return name
