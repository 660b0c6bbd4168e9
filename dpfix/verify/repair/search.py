"""Looks for the smallest patch that the verdict passes. The rules make every edit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dpfix.engine.findings import MadeFix
from dpfix.engine.guidance import Guidance
from dpfix.observations import Observations
from dpfix.verify.launch import scratch_folder
from dpfix.verify.patching import OwnFiles, UnreadableError
from dpfix.verify.protocol import Inspection, Job
from dpfix.verify.repair import evidence
from dpfix.verify.repair.attempts import Attempt, Session, standing
from dpfix.verify.repair.limits import LimitedLaunch, LimitError
from dpfix.verify.repair.outcome import Outcome, Reason, outcome_of
from dpfix.verify.verdict.program import Files
from dpfix.verify.verdict.verdict import Verdict


def repair(
    job: Job, launch: LimitedLaunch, own: OwnFiles, revision: Files | None = None
) -> Outcome:
    with scratch_folder() as workspace:
        search = _Search(Session(replace(job, workspace=workspace), launch, own, revision))
        try:
            verdict = search.run()
        except LimitError as limit:
            verdict = search.verdict_at(limit)
        except UnreadableError as error:
            verdict = Verdict("untested", str(error))
        return outcome_of(search.best, verdict, search.left_out)


class _Search:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.best = session.unpatched
        self.left_out: dict[str, Reason] = {}
        """Why the fix of the finding with each fingerprint is withheld."""

    def run(self) -> Verdict:
        original = self.session.unpatched
        if original.trial.status == "untested":
            return original.verdict
        if original.inspected.status == "untested" and not original.inspected.inspection.reached:
            return Verdict("untested", original.inspected.error, before=original.trial)
        self.best = self.session.attempt(Guidance(original.inspected.inspection.observations.facts))
        self.best = self._learn(self.best)
        while not self.best.passes and (better := self._improved()):
            self.best = better
        self._prune()
        self.best.inspected  # noqa: B018 (the report says which edits it executed)
        return self.best.verdict

    def _learn(self, attempt: Attempt) -> Attempt:
        """Patch and run, until a run shows nothing that changes the patch."""
        tried: list[Files] = []
        while attempt.patched not in tried:
            tried.append(attempt.patched)
            refused = [f for f in attempt.fixes if evidence.trains_past_the_wrapper(attempt, f)]
            self._leave_out(refused, "bypasses the wrapper")
            for guidance in _growing_guidance(
                attempt.without(*refused), attempt.inspected.inspection
            ):
                if attempt.patched == tried[-1] and guidance != attempt.guidance:
                    attempt = self.session.attempt(guidance)
        return attempt

    def _improved(self) -> Attempt | None:
        best = self.best
        for guidance, dropped in self._alternatives():
            changed = self.session.attempt(guidance)
            if changed.patched != best.patched:
                changed = self._learn(changed)
                if standing(changed, best) == "better":
                    self._leave_out(dropped, "does harm")
                    return changed
        return None

    def _alternatives(self) -> Iterator[tuple[Guidance, list[MadeFix]]]:
        best = self.best
        if not best.guidance.portability:
            yield replace(best.guidance, portability=True), []
        for fix in sorted(best.fixes, key=lambda fix: fix.is_safe):
            if not self._is_certain(fix) and evidence.coverage(best, fix) != "not executed":
                yield best.without(fix), [fix]
        for model in sorted(best.inspected.inspection.observations.time_major):
            yield _with_observations(best.guidance, Observations(time_major=frozenset([model]))), []

    def _prune(self) -> None:
        """Drop the unsafe fixes that the run does not need, and the safe ones that it disproves."""
        doubtful = [fix for fix in self.best.fixes if self._is_doubtful(fix)]
        if len(doubtful) > 1:
            self._drop_if_idle(doubtful)
        tested: set[str] = set()
        while True:
            waiting = (f for f in self.best.fixes if f.finding.fingerprint not in tested)
            if (fix := next(waiting, None)) is None:
                return
            tested.add(fix.finding.fingerprint)
            if _needs_proof(fix) or self._may_be_disproved(fix):
                self._drop_if_idle([fix])

    def _drop_if_idle(self, fixes: list[MadeFix]) -> None:
        changed = self.session.attempt(self.best.without(*fixes))
        if standing(changed, self.best) == "worse":
            return
        keys = {fix.finding.fingerprint for fix in fixes}
        left = [finding for finding in changed.result.remaining if finding.fingerprint in keys]
        inspection = changed.inspected.inspection
        is_disproved = changed.runs and all(evidence.was_reached(f, inspection) for f in left)
        if is_disproved or all(map(_needs_proof, fixes)):
            self._leave_out(fixes, "not needed" if is_disproved and changed.passes else "unproved")
            self.best = changed

    def _is_confirmed(self, fix: MadeFix) -> bool:
        return evidence.is_confirmed(fix.finding, self.session.unpatched.inspected.inspection)

    def _is_certain(self, fix: MadeFix) -> bool:
        return not _needs_proof(fix) and self._is_confirmed(fix)

    def _is_doubtful(self, fix: MadeFix) -> bool:
        """Return whether a fix is so unlikely to be needed that one run can dismiss all such."""
        if fix.finding.severity != "error":
            return not self._is_confirmed(fix)
        return not fix.is_safe and evidence.coverage(self.best, fix) == "not executed"

    def _may_be_disproved(self, fix: MadeFix) -> bool:
        is_executed = evidence.coverage(self.best, fix) == "executed"
        return is_executed and not self._is_certain(fix) and self.best.passes

    def _leave_out(self, fixes: list[MadeFix], reason: Reason) -> None:
        self.left_out.update((fix.finding.fingerprint, reason) for fix in fixes)

    def verdict_at(self, limit: LimitError) -> Verdict:
        """Return the verdict at a limit. A patch that still fails may only be unfinished."""
        with suppress(LimitError):
            if self.best.passes:
                risk = "the patch may hold fixes that it does not need"
                self.best.verdict.warnings.append(f"it stopped after {limit}, so {risk}")
                return self.best.verdict
        before, after = (
            self.session.launch.earlier(self.session.trial_job(patched))
            for patched in ({}, self.best.patched)
        )
        reason = f"no patch was proved within {limit}"
        return Verdict("untested", reason, self.best.patched, before, after)


def _growing_guidance(guidance: Guidance, inspection: Inspection) -> Iterator[Guidance]:
    """Yield guidance that uses ever more of a run. Moving operands is the last resort."""
    guidance = _with_observations(guidance, inspection.observations.facts)
    yield guidance
    if inspection.mismatches:
        guidance = replace(guidance, portability=True)
        yield guidance
        yield _with_observations(guidance, Observations(strays=inspection.observations.strays))


def _with_observations(guidance: Guidance, observations: Observations) -> Guidance:
    return replace(guidance, observations=guidance.observations | observations)


def _needs_proof(fix: MadeFix) -> bool:
    """Return whether a fix is unsafe, or mends what already works under DataParallel."""
    return not fix.is_safe or fix.finding.severity != "error"
