"""Takes one repository from its location to its patch."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from dpfix.batch.git import check_out, commit_fixes
from dpfix.batch.outcome import Diff, Outcome, patch_name
from dpfix.batch.output import CLONES, BatchError
from dpfix.batch.repositories import Repository, without_credentials
from dpfix.batch.resume import Journal, digest_inputs
from dpfix.engine.api import FileResult, Result, SettingsError, check
from dpfix.engine.projects.git import GitError
from dpfix.engine.settings import SettingsFor
from dpfix.source.errors import SourceError
from dpfix.source.storage import document_from

_EXPECTED_ERRORS = (BatchError, GitError, OSError, SettingsError, SourceError)


@dataclass(frozen=True)
class Runner:
    out: Path
    settings_for: SettingsFor
    jobs: int | None
    branch: str | None
    note: Callable[[str], None]
    """Adds a remark to the progress line."""

    def run(self, repository: Repository) -> Outcome:
        """Patch one repository. A failure is part of the outcome, so that the batch goes on."""
        journal = Journal(self.out)
        try:
            folder = self._folder(repository)
            outcome = self._patch(repository, folder, journal)
            if not outcome.patch and journal.has_foreign_patch(repository.name):
                self.note(f"{patch_name(repository.name)} is not from this run, and was left alone")
        except Exception as error:
            with suppress(OSError):  # an earlier run's patch must not pass for this one's
                journal.remove_patch(repository.name)
            return Outcome(repository.name, repository.source, error=_reason(error))
        if self.branch and outcome.diffs:
            try:
                if commit_fixes(folder, self.branch, self._analyse):
                    return replace(outcome, branch=self.branch)
                self.note("no branch, since the committed files need no fix")
            except Exception as error:
                return replace(outcome, error=_reason(error))
        return outcome

    def _folder(self, repository: Repository) -> Path:
        if repository.problem:
            raise BatchError(repository.problem)
        location = repository.location
        if isinstance(location, str):
            folder = self.out / CLONES / repository.name
            check_out(location, folder, self.note)
            return folder
        if not os.path.isdir(location):
            raise BatchError("not a folder" if os.path.exists(location) else "no such folder")
        return location

    def _patch(self, repository: Repository, folder: Path, journal: Journal) -> Outcome:
        inputs = digest_inputs(repository.source, folder, cache(self.settings_for))
        if outcome := journal.recall(repository.name, inputs):
            self.note("unchanged since the last run")
            return outcome
        result = self._analyse(folder)
        outcome = Outcome(
            repository.name,
            repository.source,
            files=len({file.path for file in result.files} | {s.path for s in result.skipped}),
            fixed=tuple(result.fixed),
            remaining=tuple(result.remaining_and_notes),
            skipped=result.skipped,
            diffs=tuple(_readable(file) for file in result.files if file.patch),
        )
        journal.record(outcome, inputs, result.patch)
        return outcome

    def _analyse(self, folder: Path) -> Result:
        return check([folder], self.settings_for, cwd=folder, jobs=self.jobs)


def _readable(file: FileResult) -> Diff:
    codec = document_from(file.absolute_path, file.original).codec
    _, _, hunks = file.patch.split(b"\n", 2)
    return Diff(file.path, hunks.decode(codec, errors="replace"))


def _reason(error: Exception) -> str:
    is_expected = isinstance(error, _EXPECTED_ERRORS)
    text = str(error) if is_expected else f"a bug in dpfix: {type(error).__name__}: {error}"
    return without_credentials(" ".join(text.split()))
