"""Turns the command's arguments into named repositories."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

# scheme://host/path, or ssh's user@host:path.
_GIT_URL = re.compile(r"[a-z][a-z0-9+]*://.|\w[\w.-]*@[\w.-]+:.", re.IGNORECASE)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


class BatchError(Exception):
    """Its message is shown to the user as it is."""


@dataclass(frozen=True)
class Repository:
    name: str
    location: Path | str
    """An absolute folder, or a git URL."""

    @property
    def source(self) -> str:
        """The location, fit for a report that will be passed around."""
        return without_credentials(str(self.location))


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def list_repositories(arguments: Sequence[str], out: Path) -> list[Repository]:
    """In the order given, each once. Later ones with the same name become NAME-2, NAME-3."""
    locations = dict.fromkeys(location for text in arguments for location in _expand(text))
    # `dpfix batch * --out out` names its own output the second time.
    locations.pop(out.resolve(), None)
    if not locations:
        raise BatchError("no repositories were named, apart from the output folder")
    repositories = []
    taken: set[str] = set()
    for location in locations:
        stem = _name(location)
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        # Some file systems ignore case.
        name = next(name for name in names if name.casefold() not in taken)
        taken.add(name.casefold())
        repositories.append(Repository(name, location))
    return repositories


def _expand(argument: str) -> Iterator[Path | str]:
    location = _locate(argument, Path.cwd())
    if isinstance(location, str) or not location.is_file():
        yield location
        return
    if location.suffix in (".py", ".ipynb"):
        raise BatchError(f"{argument} is a source file; name its folder, or run `dpfix --diff`")
    try:
        lines = location.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise BatchError(f"cannot read {argument}: {error.strerror}") from None
    except UnicodeDecodeError:
        lines = None
    if lines is None or any("\0" in line for line in lines):
        raise BatchError(f"{argument} is not a list of repositories in UTF-8 text")
    for line in map(str.strip, lines):
        if line and not line.startswith("#"):
            yield _locate(line, location.parent)


def _locate(text: str, folder: Path) -> Path | str:
    if _GIT_URL.match(text):
        return text
    # Unlike Path's own methods, these accept an unknown ~user and a symlink loop.
    return Path(os.path.realpath(folder / os.path.expanduser(text)))


def _name(location: Path | str) -> str:
    if isinstance(location, Path):
        return location.name or "root"
    path = without_credentials(location).rstrip("/").removesuffix(".git").rstrip("/")
    return re.split(r"[/:\\]", path)[-1].strip(".") or "repository"
