"""Works out the patch, in memory, for the project files that a run loaded."""

from collections.abc import Callable, Iterable
from pathlib import Path

from dpfix.engine.api import Result, Settings, check_with_needed
from dpfix.engine.findings import Finding
from dpfix.engine.guidance import Guidance
from dpfix.engine.projects.paths import real_path
from dpfix.engine.projects.roots import RootFinder
from dpfix.engine.results import FileResult
from dpfix.verify.protocol import is_within

_MIGRATIONS, _OBSTACLES = ("DPF701", "DPF711"), ("DPF702", "DPF712")


class UnreadableError(Exception):
    """A file that the script needs cannot be analysed, so its patch is unknown."""


class OwnFiles:
    """The files that a patch may change. `script` is the working folder for a module elsewhere."""

    def __init__(self, script: Path, settings_for: Callable[[Path], Settings]) -> None:
        self.script = real_path(script)
        self.folder = self.script if script.is_dir() else self.script.parent
        self.root = RootFinder(real_path(Path()), [self.script]).root_of(self.folder)
        self._settings_for = settings_for

    def holds(self, path: Path) -> bool:
        if not path.is_file():
            return False
        return path == self.script or (
            is_within(path, self.root) and not self._settings_for(path.parent).excludes(path)
        )

    def among(self, loaded: Iterable[str]) -> set[Path]:
        """Return the project's own files among `loaded`, and the script even if it never ran."""
        root = str(self.root)  # Most are torch's, and a string tells that far sooner than a path.
        paths = (Path(name) for name in loaded if name.startswith(root))
        return set(filter(self.holds, (self.script, *paths)))

    def check(self, paths: set[Path], guidance: Guidance | None = None) -> Result:
        # A run may crash before it loads a file that the fix for that crash needs.
        result = check_with_needed(paths, self._settings_for, self.holds, guidance=guidance)
        if result.skipped:
            raise UnreadableError(f"{result.skipped[0].path}: {result.skipped[0].reason}")
        return result


class Patcher:
    """Makes the patch that `--fix` would."""

    def __init__(self, own: OwnFiles, guidance: Guidance | None = None) -> None:
        self._own, self._guidance = own, guidance
        self._files: dict[Path, FileResult] = {}
        self.migrates = False
        """The patch turns a one-GPU program into one for several."""
        self._seen: set[Path] = set()
        self._patched: dict[str, bytes] = {}
        self._fresh: dict[str, bytes] = {}
        self._remaining: dict[Path, list[Finding]] = {}

    @property
    def remaining(self) -> list[Finding]:
        """The findings that the patch leaves."""
        return [finding for findings in self._remaining.values() for finding in findings]

    @property
    def result(self) -> Result:
        """The patch as it stands."""
        return Result(tuple(sorted(self._files.values(), key=lambda file: file.path)), ())

    @property
    def refusal(self) -> str:
        """The reason why the script is not migrated as `--to` asks, or "" if there is none."""
        left = self._remaining.get(self._own.script, [])
        obstacle = next((finding for finding in left if finding.code in _OBSTACLES), None)
        migration = next((finding for finding in left if finding.code in _MIGRATIONS), None)
        if not (cause := obstacle or migration):
            return ""
        advice = "; --unsafe-fixes tries it all the same" if obstacle and migration else ""
        return f"it is not migrated: {cause.path}:{cause.line}: {cause.message}{advice}"

    def __call__(self, loaded: Iterable[str]) -> dict[str, bytes]:
        """Return the patched bytes that are new or changed since the last call, by real path."""
        self.prepare(loaded)
        changed, self._fresh = self._fresh, {}
        return changed

    def prepare(self, loaded: Iterable[str]) -> None:
        new = self._own.among(loaded) - self._seen
        if not new:
            return
        result = self._own.check(new, self._guidance)
        if any(file.absolute_path in self._remaining for file in result.files):
            # A fix links a new file with an earlier one, whose patch may have links of its own.
            result = self._own.check(
                new | set(filter(Path.is_file, self._remaining)), self._guidance
            )
        self._seen |= new | {file.absolute_path for file in result.files}

        changed = {}
        for file in result.files:
            # The patch is not written, so a finding's place in the stored file is the one to give.
            stored = {finding.fingerprint: finding for finding in file.findings}
            path = file.absolute_path
            self._files[path] = file
            self._remaining[path] = [stored.get(left.fingerprint, left) for left in file.remaining]
            self.migrates |= _asks_to_migrate(file.findings) > _asks_to_migrate(file.remaining)
            if file.patch or str(path) in self._patched:
                content = file.patched if file.patch else path.read_bytes()
                if content != self._patched.get(str(path)):
                    changed[str(path)] = content
        self._patched |= changed
        self._fresh |= changed


def _asks_to_migrate(findings: Iterable[Finding]) -> bool:
    return any(finding.code in _MIGRATIONS for finding in findings)
