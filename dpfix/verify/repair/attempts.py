"""One patch, the runs that show how good it is, made on demand, and the better of two."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from dpfix.engine.api import Result
from dpfix.engine.findings import MadeFix
from dpfix.engine.guidance import Guidance
from dpfix.verify.isolation.tree import remove_folder
from dpfix.verify.patching import OwnFiles
from dpfix.verify.protocol import Job, Report
from dpfix.verify.repair.limits import LimitedLaunch
from dpfix.verify.verdict.driver import decide
from dpfix.verify.verdict.program import Files
from dpfix.verify.verdict.replicas import Replicas
from dpfix.verify.verdict.verdict import Verdict

Standing = Literal["better", "same", "worse"]
"""What cannot be ranked counts as worse."""


class Session:
    """What all attempts share."""

    def __init__(
        self, job: Job, launch: LimitedLaunch, own: OwnFiles, revision: Files | None
    ) -> None:
        self.job = replace(job, role="trial")
        self.launch = launch
        self.own = own
        self._revision = revision
        self._loaded = own.among([])
        self._verdicts: dict[object, Verdict] = {}
        self.unpatched = Attempt(self, Guidance(), Result((), ()))

    def attempt(self, guidance: Guidance) -> "Attempt":
        """Return the patch that the rules make for the files that runs have loaded so far."""
        return Attempt(self, guidance, self.own.check(self._loaded, guidance))

    def trial_job(self, patched: Files) -> Job:
        return replace(self.job, patched=patched, title="patched" if patched else "as it is")

    def inspect(self, patched: Files) -> Report:
        # Only a virtual GPU can go on after a mismatch.
        has_hardware = self.unpatched.trial.gpu_kind in ("real", "virtual-gpu")
        job = replace(
            self.trial_job(patched),
            gpu_kind="virtual-gpu" if has_hardware else "virtual-cpu",
            inspected=str(self.own.root),
            title=f"looking for faults in the {'patched' if patched else 'original'} code",
        )
        report = self.launch(job)
        self._loaded |= self.own.among(report.imported)
        return report

    def verdict(self, patched: Files) -> Verdict:
        key = frozenset(patched.items())
        if key not in self._verdicts:
            self._verdicts[key] = decide(
                self.job, self.launch, _once(patched), Replicas, self._revision
            )
            # Each comparison leaves the reference's weights behind.
            for folder in filter(Path.is_dir, Path(self.job.workspace).iterdir()):
                remove_folder(folder)
        return self._verdicts[key]


def _once(patched: Files) -> Callable[[object], Files]:
    waiting = [patched]
    return lambda loaded: waiting.pop() if waiting else {}


class Attempt:
    def __init__(self, session: Session, guidance: Guidance, result: Result) -> None:
        self.session = session
        self.guidance = guidance
        self.result = result
        self.patched = {str(f.absolute_path): f.patched for f in result.files if f.patch}

    @property
    def fixes(self) -> list[MadeFix]:
        return [fix for file in self.result.files for fix in file.made]

    def without(self, *fixes: MadeFix) -> Guidance:
        """Return guidance that withholds these fixes, from every finding that shares one."""
        edits = {fix.ranges for fix in fixes}
        keys = (fix.finding.fingerprint for fix in self.fixes if fix.ranges in edits)
        return replace(self.guidance, withheld=self.guidance.withheld.union(keys))

    @cached_property
    def trial(self) -> Report:
        return self.session.launch(self.session.trial_job(self.patched))

    @property
    def runs(self) -> bool:
        return self.trial.status == "passed"

    @cached_property
    def inspected(self) -> Report:
        return self.session.inspect(self.patched)

    @cached_property
    def verdict(self) -> Verdict:
        return self.session.verdict(self.patched)

    @property
    def passes(self) -> bool:
        return self.runs and self.verdict.status == "passed"


def standing(changed: Attempt, current: Attempt) -> Standing:
    """Say whether a change to the patch brings the run closer to the original's on one GPU."""
    if changed.patched == current.patched:
        return "same"
    if current.runs:
        return _by_numbers(changed.verdict, current.verdict) if changed.runs else "worse"
    return "better" if changed.runs else _by_reach(changed.inspected, current.inspected)


def _by_numbers(new: Verdict, old: Verdict) -> Standing:
    if new.status != old.status:
        return "better" if new.status == "passed" else "worse"
    first, old_first = (v.comparison.first if v.comparison else None for v in (new, old))
    if old_first and (first.step > old_first.step if first else new.results):
        return "better"
    # A second wrap, or a layer that is not registered, changes no number and is still a fault.
    is_alike = new.keys == old.keys and set(new.warnings) <= set(old.warnings)
    return "same" if is_alike and _outcome(new) == _outcome(old) else "worse"


def _outcome(verdict: Verdict) -> object:
    differences = verdict.comparison.differences.values() if verdict.comparison else ()
    # The reason starts with what was run, which is the patched or the unchanged code.
    reason = verdict.reason.partition(" code ")[2] or verdict.reason
    return reason, [(found.kind, found.step, found.text) for found in differences]


def _by_reach(new: Report, old: Report) -> Standing:
    """Rank two runs that fail. The better gets further, or else has fewer mismatches."""
    if new.inspection.unreached & old.inspection.reached or new.usage.calls < old.usage.calls:
        return "worse"
    if new.inspection.reached & old.inspection.unreached or new.usage.calls > old.usage.calls:
        return "better"
    mismatches, old_mismatches = len(new.inspection.mismatches), len(old.inspection.mismatches)
    if new.error != old.error or mismatches > old_mismatches:
        return "worse"
    return "better" if mismatches < old_mismatches else "same"
