"""Works out the patch, in memory, for the project files that a run loaded."""

from collections.abc import Callable, Iterable
from pathlib import Path

from dpfix.engine.api import Settings, check
from dpfix.engine.findings import Finding
from dpfix.engine.paths import real_path
from dpfix.engine.roots import RootFinder

_INSTALLED = {"site-packages", "dist-packages"}


class UnreadableError(Exception):
    """A file that the script needs cannot be analysed, so its patch is unknown."""


class Patcher:
    """`script` is the working folder for a module that is found elsewhere."""

    def __init__(self, script: Path, settings_for: Callable[[Path], Settings]) -> None:
        self._script = real_path(script)
        folder = self._script if script.is_dir() else self._script.parent
        self._root = RootFinder(real_path(Path()), [self._script]).root_of(folder)
        self._settings_for = settings_for
        self._seen: set[Path] = {self._script} if script.is_dir() else set()
        self.remaining: list[Finding] = []
        """What is still wrong in the files that it has patched, or left alone."""

    def __call__(self, loaded: Iterable[str]) -> dict[str, bytes]:
        """The patched bytes of those files that are new to it and have a fix, by real path."""
        new = {self._script, *filter(self._is_own, map(Path, loaded))} - self._seen
        self._seen |= new
        if not new:
            return {}
        result = check(sorted(new), self._settings_for)
        if result.skipped:
            raise UnreadableError(f"{result.skipped[0].path}: {result.skipped[0].reason}")
        # The patch is not written, so a finding's place in the stored file is the one to give.
        stored = {finding.fingerprint: finding for finding in result.findings}
        self.remaining += [stored.get(left.fingerprint, left) for left in result.remaining]
        return {str(file.absolute_path): file.patched for file in result.files if file.patch}

    def _is_own(self, path: Path) -> bool:
        return (
            path.is_relative_to(self._root)
            and _INSTALLED.isdisjoint(path.relative_to(self._root).parts)
            and path.is_file()
            and not self._settings_for(path.parent).excludes(path)
        )
