"""One patch, and the runs that show how good it is. Each is made only when it is asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dpfix.engine.api import Result
from dpfix.engine.findings import MadeFix
from dpfix.engine.guidance import Guidance
from dpfix.verify.isolation.tree import remove_folder
from dpfix.verify.patching import OwnFiles
from dpfix.verify.protocol import Job, Report
from dpfix.verify.repair.limits import LimitedLaunch
from dpfix.verify.verdict.driver import decide
from dpfix.verify.verdict.replicas import Replicas
from dpfix.verify.verdict.verdict import Verdict

Files = dict[str, bytes]


class Bench:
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
        """The patch that the rules make, for the project's files that runs have loaded so far."""
        return Attempt(self, guidance, self.own.check(self._loaded, guidance))

    def trial_job(self, patched: Files) -> Job:
        return replace(self.job, patched=patched, title="patched" if patched else "as it is")

    def survey(self, patched: Files) -> Report:
        # Only a virtual GPU can go on after a mismatch.
        has_hardware = self.unpatched.trial.gpu_kind in ("real", "virtual-gpu")
        job = replace(
            self.trial_job(patched),
            gpu_kind="virtual-gpu" if has_hardware else "virtual-cpu",
            surveyed=str(self.own.root),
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
    def __init__(self, bench: Bench, guidance: Guidance, result: Result) -> None:
        self.bench = bench
        self.guidance = guidance
        self.result = result
        self.patched = {str(f.absolute_path): f.patched for f in result.files if f.patch}

    @property
    def fixes(self) -> list[MadeFix]:
        return [fix for file in self.result.files for fix in file.made]

    def without(self, *fixes: MadeFix) -> Guidance:
        """Several findings may share one fix."""
        edits = {fix.ranges for fix in fixes}
        keys = (fix.finding.fingerprint for fix in self.fixes if fix.ranges in edits)
        return replace(self.guidance, withheld=self.guidance.withheld.union(keys))

    @cached_property
    def trial(self) -> Report:
        return self.bench.launch(self.bench.trial_job(self.patched))

    @property
    def runs(self) -> bool:
        return self.trial.status == "passed"

    @cached_property
    def surveyed(self) -> Report:
        return self.bench.survey(self.patched)

    @cached_property
    def verdict(self) -> Verdict:
        return self.bench.verdict(self.patched)

    @property
    def passes(self) -> bool:
        return self.runs and self.verdict.status == "passed"
