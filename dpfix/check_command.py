"""What `dpfix`, `dpfix --diff` and `dpfix --fix` do with their arguments."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TextIO

from dpfix.engine import api
from dpfix.engine.api import Result, Settings, SettingsError
from dpfix.engine.baseline import write_baseline
from dpfix.engine.findings import Finding
from dpfix.engine.overrides import Overrides
from dpfix.report import summary, text
from dpfix.report.progress import progress_line
from dpfix.report.style import Style, log_line, without_commands

CLEAN, FINDINGS, ERROR = 0, 1, 2
_SMALL_NUMBERS = {str(number) for number in range(1, 100)}


@dataclass(frozen=True)
class Request:
    paths: Sequence[str]
    overrides: Overrides = field(default_factory=Overrides)
    diff: bool = False
    fix: bool = False
    write_baseline: Path | None = None
    output_format: str = "full"
    statistics: bool = False
    exit_zero: bool = False
    stdin_filename: str | None = None
    jobs: int | None = None
    quiet: bool = False

    @property
    def targets(self) -> Sequence[str]:
        return self.paths or ["."]

    @property
    def reads_stdin(self) -> bool:
        return "-" in self.paths or self.stdin_filename is not None

    @property
    def for_people(self) -> bool:
        return self.output_format in ("full", "concise")


def everyday_request(arguments: Sequence[str]) -> Request | None:
    """None for any but the commonest options. Starting typer takes longer than checking a file."""
    rest, jobs = list(arguments), None
    if "-j" in rest[:-1] and rest[(at := rest.index("-j")) + 1] in _SMALL_NUMBERS:
        jobs = int(rest[at + 1])
        del rest[at : at + 2]
    flags = {argument for argument in rest if argument.startswith("-")}
    if not flags <= {"--diff", "--fix", "--force-exclude"}:
        return None
    paths = [argument for argument in rest if argument not in flags]
    overrides = Overrides(force_exclude="--force-exclude" in flags)
    return Request(paths, overrides, diff="--diff" in flags, fix="--fix" in flags, jobs=jobs)


def run(request: Request) -> int:
    """Returns the exit status."""
    try:
        _check_usage(request)
        if request.write_baseline:
            return _record_baseline(request, request.write_baseline)
        result = _check_stdin(request) if request.reads_stdin else _check_files(request)
    except SettingsError as error:
        _say(str(error))
        return ERROR
    _report(request, result)
    if result.skipped:
        return ERROR
    standing = result.remaining if request.fix else result.findings
    return FINDINGS if standing and not request.exit_zero else CLEAN


def _check_usage(request: Request) -> None:
    if request.diff + request.fix + bool(request.write_baseline) > 1:
        raise SettingsError("choose one of --diff, --fix and --write-baseline")
    if request.reads_stdin and set(request.paths) - {"-"}:
        raise SettingsError("standard input cannot be checked together with other paths")
    if request.reads_stdin and request.write_baseline:
        raise SettingsError("--write-baseline needs files, not standard input")
    if request.statistics and not request.for_people:
        raise SettingsError(f"--statistics has no {request.output_format} format")
    if "" in request.paths:  # an unset shell variable must not mean the whole folder
        raise SettingsError("a path is empty")


def _check_files(request: Request) -> Result:
    patch = request.diff or request.fix
    result = _check(request, request.overrides.resolve(), patch)
    return api.write_fixes(result) if request.fix else result


def _check(request: Request, settings_for: Callable[[Path], Settings], patch: bool) -> Result:
    with nullcontext() if request.quiet else progress_line(sys.stderr) as progress:
        return api.check(
            request.targets, settings_for, jobs=request.jobs, patch=patch, progress=progress
        )


def _check_stdin(request: Request) -> Result:
    if sys.stdin is None:
        raise SettingsError("standard input is closed")
    data = sys.stdin.buffer.read()
    patch = request.diff or request.fix
    try:
        settings_for = request.overrides.resolve()
        result = api.check_source(data, request.stdin_filename, settings_for, patch=patch)
        data = next((file.patched for file in result.files if file.patch), data)
    finally:
        if request.fix:  # an editor replaces its buffer with this, whatever went wrong
            _write_bytes(data)
    return result


def _record_baseline(request: Request, path: Path) -> int:
    settings_for = request.overrides.resolve()

    def without_baseline(folder: Path) -> Settings:
        return replace(settings_for(folder), baseline=None)

    result = _check(request, without_baseline, patch=False)
    write_baseline(path, result)
    _report_skipped(result)
    if not request.quiet:
        recorded = summary.tally(result.findings_and_notes) or "0 findings"
        print(f"Recorded {recorded} in {path}.", file=sys.stderr)
    return ERROR if result.skipped else CLEAN


def _report(request: Request, result: Result) -> None:
    if request.diff:
        _write_bytes(text.colour_patch(result.patch, Style.of(sys.stdout)))
    stdout_is_taken = request.diff or (request.fix and request.reads_stdin)
    stream = sys.stderr if stdout_is_taken else sys.stdout
    talkative = request.for_people and not request.quiet

    if talkative and not request.statistics:
        added = {file.path for file in result.files if file.is_new}
        fixes = text.render_fixed(result.fixed, added, Style.of(sys.stderr))
        sys.stderr.write(without_commands(fixes))
    findings = result.remaining_and_notes if request.fix else result.unfixed
    if request.diff and (request.statistics or not request.for_people):
        findings = result.findings_and_notes
    stream.write(_render(request, findings, result, stream))
    stream.flush()
    if request.for_people or not stdout_is_taken:  # else it would corrupt the report that has them
        _report_skipped(result)
    if talkative:
        print(summary.render(result, diff=request.diff, fix=request.fix), file=sys.stderr)


def _render(request: Request, findings: list[Finding], result: Result, stream: TextIO) -> str:
    if request.statistics:
        return summary.render_statistics(findings)
    if request.output_format == "full":
        return without_commands(text.render_full(findings, Style.of(stream)))
    if request.output_format == "concise":
        return without_commands(text.render_concise(findings, Style.of(stream)))
    module = import_module(f"dpfix.report.{request.output_format}")
    report = str(module.render(findings, result.skipped))
    # The others are JSON, where an escape keeps the value and hides `##[name]` from a CI runner.
    return report if request.output_format == "github" else report.replace("##", "#\\u0023")


def _report_skipped(result: Result) -> None:
    for skipped in result.skipped:
        _say(f"{skipped.path}: {skipped.reason}")


def _say(problem: str) -> None:
    print(f"dpfix: {log_line(problem)}", file=sys.stderr)


def _write_bytes(data: bytes) -> None:
    """Code and patches keep the file's encoding and line ends, so they bypass the text layer."""
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
