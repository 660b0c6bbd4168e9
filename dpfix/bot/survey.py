"""Finds what a pull request touches or causes, and the patch for that alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dpfix.bot.changes import ChangedFile
from dpfix.bot.errors import BotError
from dpfix.bot.trees import Trees
from dpfix.engine.api import Result, Settings, SettingsError, check, check_with_needed
from dpfix.engine.baseline import read_fingerprints, write_baseline
from dpfix.engine.findings import Finding
from dpfix.engine.results import FileResult

SettingsFor = Callable[[Path], Settings]


def survey(trees: Trees, changes: Sequence[ChangedFile], settings_for: SettingsFor) -> Result:
    """The findings that are this change's to answer for, and the files that their fixes need."""
    with trees.head() as head:
        try:
            return _survey(trees, head, {c.filename: c for c in changes}, settings_for)
        except SettingsError as error:
            raise BotError(str(error).replace(f"{head}/", "")) from None


def _survey(
    trees: Trees, head: Path, changes: Mapping[str, ChangedFile], settings_for: SettingsFor
) -> Result:
    def with_baselines(baselines: Mapping[Path, Path]) -> SettingsFor:
        return lambda folder: replace(settings_for(folder), baseline=baselines.get(folder))

    everything = check([head], with_baselines({}), cwd=head, jobs=None, patch=False)
    old = _baselined(everything, settings_for)
    untouched = [
        f for f in everything.findings_and_notes if not _is_touched(f, changes) and f not in old
    ]
    if untouched:
        with trees.base(head) as base:
            paths = {_old_place(finding, changes)[0] for finding in untouched}
            before = check(paths, with_baselines({}), cwd=base, jobs=None, patch=False)
        old |= _found_before(untouched, before, changes)

    # With the old findings as its baseline, the engine patches only the new ones.
    baselines = _write_baselines(everything, old, head / ".git")
    targets = {
        head / finding.path for finding in everything.findings_and_notes if finding not in old
    }
    # A fix may need a file that the pull request leaves alone.
    checked = {file.absolute_path for file in everything.files}
    new = check_with_needed(
        targets, with_baselines(baselines), checked.__contains__, cwd=head, jobs=None
    )
    unread = [file for file in everything.skipped if file.path in changes]
    return replace(new, skipped=(*unread, *new.skipped))


def _write_baselines(result: Result, old: set[Finding], store: Path) -> dict[Path, Path]:
    """One for each folder, since equal files of two sub-projects have equal fingerprints."""
    by_folder: dict[Path, list[FileResult]] = {}
    for file in result.files:
        if findings := tuple(old.intersection(file.findings)):
            known = replace(file, findings=findings)
            by_folder.setdefault(file.absolute_path.parent, []).append(known)
    baselines = {folder: store / f"baseline-{n}.json" for n, folder in enumerate(by_folder)}
    for folder, files in by_folder.items():
        write_baseline(baselines[folder], Result(tuple(files), ()))
    return baselines


def _baselined(result: Result, settings_for: SettingsFor) -> set[Finding]:
    accepted: set[Finding] = set()
    for file in result.files:
        if file.findings and (baseline := settings_for(file.absolute_path.parent).baseline):
            fingerprints = read_fingerprints(baseline)
            accepted.update(f for f in file.findings if f.fingerprint in fingerprints)
    return accepted


def _is_touched(finding: Finding, changes: Mapping[str, ChangedFile]) -> bool:
    change = changes.get(finding.path)
    if change is None:
        return False
    lines = range(finding.line, finding.end_line + 1)
    return change.old_path is None or not change.added_lines.isdisjoint(lines)


def _found_before(
    findings: Sequence[Finding], before: Result, changes: Mapping[str, ChangedFile]
) -> set[Finding]:
    """A place survives a rename, and a fingerprint survives a change with no patch."""
    untraceable = {change.old_path for change in changes.values() if not change.is_spelled_out}
    places = {
        (f.code, f.path, f.line, f.column)
        for f in before.findings_and_notes
        if f.path not in untraceable
    }
    fingerprints = {(f.path, f.fingerprint) for f in before.findings_and_notes}
    return {
        finding
        for finding in findings
        if (_old_place(finding, changes)[0], finding.fingerprint) in fingerprints
        or (finding.code, *_old_place(finding, changes), finding.column) in places
    }


def _old_place(finding: Finding, changes: Mapping[str, ChangedFile]) -> tuple[str, int]:
    change = changes.get(finding.path)
    if change is None:
        return finding.path, finding.line
    return change.old_path or finding.path, change.old_line(finding.line)
