"""Takes one repository from its location to its patch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from dpfix.batch.branch import commit_fixes
from dpfix.batch.clones import check_out
from dpfix.batch.outcome import Diff, Outcome, patch_name
from dpfix.batch.repositories import BatchError, Repository, without_credentials
from dpfix.batch.resume import Journal, digest_inputs
from dpfix.engine.api import FileResult, Result, Settings, SettingsError, check
from dpfix.engine.git import GitError
from dpfix.source.errors import SourceError
from dpfix.source.storage import document_from, write_atomically

_EXPECTED_ERRORS = (BatchError, GitError, OSError, SettingsError, SourceError)


@dataclass(frozen=True)
class Migration:
    out: Path
    settings_for: Callable[[Path], Settings]
    jobs: int | None
    branch: str | None
    note: Callable[[str], None]
    """Told about things worth a word in the progress line."""

    def run(self, repository: Repository) -> Outcome:
        """A failure is part of the outcome, so that the batch goes on."""
        try:
            folder = self._folder(repository)
            outcome = self._patch(repository, folder)
        except Exception as error:
            # An earlier run's patch must not pass for this one's.
            (self.out / patch_name(repository.name)).unlink(missing_ok=True)
            return Outcome(repository.name, repository.source, error=_describe(error))
        if self.branch and outcome.diffs:
            try:
                if commit_fixes(folder, self.branch, self._analyse):
                    return replace(outcome, branch=self.branch)
                self.note("no branch, since the committed files need no fix")
            except Exception as error:
                return replace(outcome, error=_describe(error))
        return outcome

    def _folder(self, repository: Repository) -> Path:
        location = repository.location
        if isinstance(location, str):
            folder = self.out / "clones" / repository.name
            check_out(location, folder, self.note)
            return folder
        if not location.is_dir():
            raise BatchError("not a folder" if location.exists() else "no such folder")
        return location

    def _patch(self, repository: Repository, folder: Path) -> Outcome:
        journal = Journal(self.out)
        inputs = digest_inputs(repository.source, folder, cache(self.settings_for))
        if outcome := journal.recall(repository.name, inputs):
            self.note("unchanged since the last run")
            return outcome
        result = self._analyse(folder)
        outcome = Outcome(
            repository.name,
            repository.source,
            files=len(result.files) + len(result.skipped),
            fixed=tuple(result.fixed),
            remaining=tuple(result.remaining_and_notes),
            skipped=result.skipped,
            diffs=tuple(_readable(file) for file in result.files if file.patch),
        )
        path = self.out / patch_name(repository.name)
        if result.patch:
            write_atomically(path, result.patch)
        else:
            path.unlink(missing_ok=True)
        journal.record(outcome, inputs)
        return outcome

    def _analyse(self, folder: Path) -> Result:
        return check([folder], self.settings_for, cwd=folder, jobs=self.jobs)


def _readable(file: FileResult) -> Diff:
    codec = document_from(file.absolute_path, file.original).codec
    _, _, hunks = file.patch.split(b"\n", 2)
    return Diff(file.path, hunks.decode(codec, errors="replace"))


def _describe(error: Exception) -> str:
    is_expected = isinstance(error, _EXPECTED_ERRORS)
    text = str(error) if is_expected else f"a bug in dpfix: {type(error).__name__}: {error}"
    return without_credentials(" ".join(text.split()))
