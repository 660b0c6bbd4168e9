"""The script under test, as it is and with its patch, and a way to run it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, NoReturn

from dpfix.verify.protocol import Job, Report
from dpfix.verify.verdict.verdict import Verdict

Files = dict[str, bytes]
Launch = Callable[[Job], Report]
Patch = Callable[[Iterable[str]], Files]
"""Takes the files that a run has loaded, and gives the patched bytes that are new."""


class StopError(Exception):
    """Ends a verification that cannot pass."""

    def __init__(self, status: Literal["failed", "untested"], reason: str) -> None:
        self.status = status
        self.reason = reason


class Program:
    def __init__(self, job: Job, launch: Launch, patch: Patch, revision: Files | None) -> None:
        """`revision` holds the files in which the original differs from the working tree."""
        self.unpatched = self.patched = replace(job, role="trial")
        self.launch = launch
        self.revision = revision or {}
        self.verdict = Verdict()
        self._patch = patch

    @property
    def name(self) -> str:
        if self.patched.patched:
            return "the patched code"
        return "the edited code" if self.revision else "the unchanged code"

    def extend_patch(self, loaded: list[str]) -> bool:
        more = self._patch(loaded)
        self.patched = replace(self.patched, patched={**self.patched.patched, **more})
        self.verdict.patched = self.patched.patched
        return bool(more)

    def run_patched(self) -> Report:
        while True:
            report = self.launch(replace(self.patched, title="patched"))
            # Patched code gets further than the original, and may import files that need a patch.
            if not self.extend_patch(report.imported):
                return report

    def fail(self, fault: str, *others: str) -> NoReturn:
        self.verdict.warnings += others
        raise StopError("failed", f"{self.name} runs, but {fault}")


def require_tested(report: Report) -> None:
    if report.status == "untested":
        raise StopError("untested", report.error)
