"""What every way to a verdict shares: the patch, the workspace and the last line."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Literal, NoReturn

from dpfix.verify.patching import UnreadableError
from dpfix.verify.protocol import Job, Report
from dpfix.verify.verdict.compare import Difference
from dpfix.verify.verdict.gaps import percent
from dpfix.verify.verdict.pairs import Launch
from dpfix.verify.verdict.result import Verdict

Files = dict[str, bytes]
Patch = Callable[[Iterable[str]], Files]


class StopError(Exception):
    def __init__(self, status: Literal["failed", "untested"], reason: str) -> None:
        self.status = status
        self.reason = reason


class Trip(ABC):
    def __init__(self, job: Job, launch: Launch, patch: Patch, revision: Files | None) -> None:
        self.unpatched = self.patched = replace(job, role="trial")
        self.launch = launch
        self.patch = patch
        self.revision = revision or {}
        self.verdict = Verdict()

    @property
    def subject(self) -> str:
        if self.patched.patched:
            return "the patched code"
        return "the edited code" if self.revision else "the unchanged code"

    def decide(self) -> Verdict:
        verdict = self.verdict
        with ExitStack() as stack:
            temporary = partial(TemporaryDirectory, prefix="dpfix-", ignore_cleanup_errors=True)
            workspace = self.unpatched.workspace or stack.enter_context(temporary())
            self.unpatched = self.patched = replace(self.unpatched, workspace=workspace)
            try:
                self._run()
            except StopError as stop:
                verdict.status, verdict.reason = stop.status, stop.reason
            except UnreadableError as error:
                verdict.reason = str(error)
            else:
                verdict.status, verdict.reason = "passed", _passing_reason(self.subject, verdict)
        return verdict

    @abstractmethod
    def _run(self) -> None:
        """Fills in the verdict, and raises `StopError` unless the code is verified."""

    def _extend_patch(self, loaded: list[str]) -> bool:
        more = self.patch(loaded)
        self.patched = replace(self.patched, patched={**self.patched.patched, **more})
        self.verdict.patched = self.patched.patched
        return bool(more)

    def _run_patched(self) -> Report:
        while True:
            report = self.launch(replace(self.patched, title="patched"))
            # Patched code gets further than the original, and may import files that need a patch.
            if not self._extend_patch(report.imported):
                return report

    def _fail(self, difference: Difference) -> NoReturn:
        self.verdict.difference = difference
        differs = f"its numbers differ from step {difference.step}"
        raise StopError("failed", f"{self.subject} runs, but {differs}")


def _passing_reason(subject: str, verdict: Verdict) -> str:
    exceptions = []
    if gap := verdict.batch_norm:
        size = f" (which moves the {gap.of} by {percent(gap.share)})" if gap.share >= 0 else ""
        exceptions.append(f"batch norm takes its statistics on each GPU{size}")
    if verdict.instance_norms:
        exceptions.append("instance norm keeps running statistics on each GPU")
    if verdict.draws_random_numbers:
        exceptions.append("each GPU draws its own random numbers")
    reason = f"{subject} runs and matches"
    if verdict.comparison and not verdict.comparison.losses:
        reason += " (forward only: it runs no backward pass)"
    return f"{reason}, except that {' and '.join(exceptions)}" if exceptions else reason


def require_tested(report: Report) -> None:
    if report.status == "untested":
        raise StopError("untested", report.error)
