"""Runs code before and after its patch, and decides whether the patch is proved."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from dpfix.verify.compare import Comparison, KeyChanges, changed_keys, compare, same_shapes
from dpfix.verify.patching import UnreadableError
from dpfix.verify.protocol import Job, Report, Role, Status

_COMPARED_CALLS = 10

Launch = Callable[[Job], Report]
Patch = Callable[[Iterable[str]], dict[str, bytes]]


@dataclass
class Verdict:
    """What is None was not reached."""

    status: Status = "untested"
    reason: str = ""
    patched: list[str] = field(default_factory=list)
    before: Report | None = None
    after: Report | None = None
    comparison: Comparison | None = None
    keys: KeyChanges | None = None


class _StopError(Exception):
    def __init__(self, status: Literal["failed", "untested"], reason: str) -> None:
        self.status = status
        self.reason = reason


def round_trip(job: Job, launch: Launch, patch: Patch) -> Verdict:
    trip = _RoundTrip(replace(job, role="trial"), launch, patch)
    verdict = trip.verdict
    try:
        trip.run()
    except _StopError as stop:
        verdict.status, verdict.reason = stop.status, stop.reason
    except UnreadableError as error:
        verdict.reason = str(error)
    else:
        verdict.status, verdict.reason = "passed", f"{trip.subject} runs and matches"
    return verdict


class _RoundTrip:
    def __init__(self, job: Job, launch: Launch, patch: Patch) -> None:
        self.original = self.patched = job
        self.launch = launch
        self.patch = patch
        self.verdict = Verdict()

    @property
    def subject(self) -> str:
        return "the patched code" if self.patched.patched else "the unchanged code"

    def run(self) -> None:
        self._extend_patch([])
        before = self.verdict.before = self.launch(self.original)
        _require_tested(before)
        self._extend_patch(before.imported)
        after = self.verdict.after = self._run_patched() if self.patched.patched else before
        _require_tested(after)
        self.verdict.keys = changed_keys(before.state_keys, after.state_keys)
        if after.status == "failed":
            self._rule_out_bad_input(after)
            raise _StopError("failed", f"{self.subject} fails")
        if not after.completed_calls:
            raise _StopError("untested", "the script never calls a DataParallel model; try --model")
        if after.unsplit_calls == after.completed_calls:
            raise _StopError("untested", "a batch of one sample reaches one GPU; use a larger one")

        reference = self._record(self.original, "record-whole")
        self.verdict.keys = changed_keys(reference.state_keys, after.state_keys)
        comparison = self.verdict.comparison = self._compare_with(reference)
        if not comparison.matches:
            self._require_repeatable(reference)
            raise _StopError("failed", f"{self.subject} runs, but its numbers differ")

    def _extend_patch(self, loaded: list[str]) -> bool:
        more = {path: data.decode("latin-1") for path, data in self.patch(loaded).items()}
        self.patched = replace(self.patched, patched={**self.patched.patched, **more})
        self.verdict.patched = sorted(self.patched.patched)
        return bool(more)

    def _run_patched(self) -> Report:
        report = self.launch(self.patched)
        # Patched code gets further than the original did, and may import files that need a patch.
        while self._extend_patch(report.imported):
            report = self.launch(self.patched)
        return report

    def _rule_out_bad_input(self, after: Report) -> None:
        if self.original.model is not None:
            whole = self.launch(_recording(self.original, "record-whole"))
            if not whole.records and whole.error.split(":")[0] == after.error.split(":")[0]:
                advice = "the original fails on one device too, so check --input"
                raise _StopError("untested", f"{advice}: {whole.error}")

    def _record(self, job: Job, role: Role) -> Report:
        report = self.launch(_recording(job, role))
        if not report.records:
            whose = "original" if job is self.original else "patched code"
            cause = report.error or "it calls no DataParallel model"
            raise _StopError("untested", f"the {whose} gave no numbers to compare: {cause}")
        return report

    def _compare_with(self, reference: Report) -> Comparison:
        split = self._record(self.patched, "record-split")
        comparison = compare(reference.records, split.records)
        excuses = [call for call in reference.records if call.depends_on_split]
        if comparison.matches or not excuses or not same_shapes(reference.records, split.records):
            return comparison
        whole = self._record(self.patched, "record-whole")
        note = (
            f"{excuses[0].model} {excuses[0].depends_on_split}, so its split batch was compared "
            "by shape, and its numbers on one device"
        )
        return replace(compare(reference.records, whole.records), note=note)

    def _require_repeatable(self, reference: Report) -> None:
        again = self._record(self.original, "record-whole")
        if not compare(reference.records, again.records).matches:
            raise _StopError("untested", "the original's numbers change from run to run; seed it")


def _recording(job: Job, role: Role) -> Job:
    # No real GPU lets the original mix devices, and both sides need the same random streams.
    steps = min(job.steps or _COMPARED_CALLS, _COMPARED_CALLS)
    return replace(job, role=role, gpu_kind="virtual-cpu", steps=steps)


def _require_tested(report: Report) -> None:
    if report.status == "untested":
        raise _StopError("untested", report.error)
