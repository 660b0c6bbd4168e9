"""Runs code before and after its patch, and decides whether the patch is proved."""

import math
from dataclasses import replace

from dpfix.verify.protocol import BareModels, Job, Overrun, Recipe, Report
from dpfix.verify.usage import count, some
from dpfix.verify.verdict.compare import Comparison, compare
from dpfix.verify.verdict.keys import changed_keys
from dpfix.verify.verdict.pairs import Launch, Pair
from dpfix.verify.verdict.result import Verdict
from dpfix.verify.verdict.steadying import instance_norms, rigid_draw
from dpfix.verify.verdict.trip import Files, Patch, StopError, Trip, require_tested

_CALLS_AFTER_HARDWARE = 10
"""The numbers are computed on the CPU, where a run that suits real GPUs would take too long."""
_SPARE_CALLS = 20


def round_trip(
    job: Job,
    launch: Launch,
    patch: Patch,
    revision: Files | None = None,
    *,
    adds_wrappers: bool = False,
) -> Verdict:
    """`revision` holds the files in which the reference differs from the working tree."""
    return _RoundTrip(job, launch, patch, revision, adds_wrappers).decide()


class _RoundTrip(Trip):
    def __init__(
        self, job: Job, launch: Launch, patch: Patch, revision: Files | None, adds_wrappers: bool
    ) -> None:
        super().__init__(job, launch, patch, revision)
        self._adds_wrappers = adds_wrappers
        self._may_be_bare = adds_wrappers or bool(revision)

    def _run(self) -> None:
        after = self._try()
        limit = self.patched.steps
        if after.gpu_kind != "virtual-cpu":
            limit = min(after.usage.calls, max(_CALLS_AFTER_HARDWARE, after.usage.last_new_call))
        subject = replace(self.patched, steps=limit)
        steps = min(after.usage.backward_passes, limit or after.usage.calls)
        bare = BareModels(after.usage.wrapped, steps)
        overrun = Overrun(2 * after.usage.calls + _SPARE_CALLS, after.usage.backward_passes)
        recipe = Recipe("", bare=bare if self._may_be_bare else BareModels(), overrun=overrun)
        original = replace(subject, patched=self.revision)
        pair = Pair(self.launch, original, subject, recipe)
        if not pair.whole.recording.is_empty:
            self.verdict.keys = changed_keys(
                pair.whole.state_keys, after.state_keys, adds_wrappers=self._adds_wrappers
            )
        else:
            cause = pair.whole.error or f"it calls no {some(list(after.usage.wrapped))}"
            if pair.whole.status == "failed" and subject.model is None:
                bare_recipe = replace(recipe, bare=bare)
                pair = Pair(self.launch, replace(original, unwrapped=True), subject, bare_recipe)
            if pair.whole.recording.is_empty:
                raise StopError("untested", f"the original gave no numbers to compare: {cause}")
            self.verdict.notes.append("the original fails in a wrapper, so it ran without one")
        comparison = self.verdict.comparison = pair.comparison

        is_edited = bool(self.revision or subject.patched)
        if is_edited and (comparison.changed_form or _ends_early(pair.whole, pair.split)):
            # What the original cannot vouch for is held to the new code on one device.
            own = Pair(self.launch, subject, subject, recipe)
            self.verdict.comparison = own.comparison
            self._judge(own, own.comparison)
            self._require_complete(own, after, limit)
            self._rule_out_mixing(own)
            comparison = compare(pair.whole.recording, pair.split.recording, allow_new_form=True)
            self.verdict.comparison = comparison
            if comparison.first and _is_unsteady_past_the_wrapper(pair):
                cause = "with random numbers or batch norm, which cannot be held still there"
                raise StopError("untested", f"the original trains past its wrapper, {cause}")
            self._judge(pair, comparison)
            self.verdict.notes.append(
                "where the original stops or returns something else, "
                f"{self.subject} was compared with itself on one device"
            )
        else:
            self._judge(pair, comparison)
            self._require_complete(pair, after, limit)
            self._rule_out_mixing(pair)
        self._require_evidence(comparison, after)
        self._require_split(after)
        self._describe(pair, after, limit)

    def _try(self) -> Report:
        """Runs the code as it is, and then patched, and returns the report of the latter."""
        self._extend_patch([])
        before = self.verdict.before = self.launch(replace(self.unpatched, title="as it is"))
        require_tested(before)
        self._extend_patch(before.imported)
        after = self.verdict.after = self._run_patched() if self.patched.patched else before
        self.verdict.warnings = list(after.warnings)
        require_tested(after)
        self.verdict.keys = changed_keys(before.state_keys, after.state_keys)
        if after.status == "failed":
            self._rule_out_bad_input(after)
            raise StopError("failed", f"{self.subject} fails")
        self.verdict.warnings += after.usage.warnings(ran_to_its_end=not after.stopped)
        if not after.usage.calls:
            never = "the script never calls a DataParallel model; try --model, or --to"
            raise StopError("untested", never)
        return after

    def _rule_out_bad_input(self, after: Report) -> None:
        if self.unpatched.model is not None:
            job = replace(self.unpatched, role="record-whole", gpu_kind="virtual-cpu")
            whole = self.launch(replace(job, title="on one GPU"))
            if not whole.usage.calls and whole.error.split(":")[0] == after.error.split(":")[0]:
                advice = "the original fails on one device too, so check --input"
                raise StopError("untested", f"{advice}: {whole.error}")

    def _judge(self, pair: Pair, comparison: Comparison) -> None:
        if comparison.first is None:
            return
        located = pair.locate(comparison.first)
        if located is None:
            self.verdict.comparison = None
            raise StopError("untested", "the original's numbers change from run to run; seed it")
        if not comparison.changed_form and (
            draw := rigid_draw(pair.whole.recording, pair.split.recording)
        ):
            self.verdict.comparison = None
            raise StopError("untested", f"each GPU draws over its own part of the batch: {draw}")
        self._fail(located)

    def _rule_out_mixing(self, pair: Pair) -> None:
        if (found := pair.hidden_mixing()) and found.first:
            self.verdict.comparison = found
            self._fail(found.first)

    def _require_complete(self, pair: Pair, after: Report, limit: int | None) -> None:
        """A recording may fail at the script's end, where a test of its accuracy often is."""
        whole, split = pair.whole, pair.split
        calls = min(after.usage.calls, limit or after.usage.calls)
        passes = after.usage.backward_passes if calls == after.usage.calls else 0
        if split.status != "passed":
            if split.usage.calls < calls or split.usage.backward_passes < passes:
                raise StopError("untested", f"{self.subject} {_ending(split)}")
        if _ends_early(whole, split):
            raise StopError("untested", f"on one GPU, the code {_ending(whole)}")
        steps = [len(report.recording.steps) for report in (split, whole)]
        was_cut = (whole.stopped or split.stopped) if limit else whole.stopped and split.stopped
        if steps[0] != steps[1] and not was_cut:
            taken = f"{'at least ' * split.stopped}{count(steps[0], 'step')}"
            expected = f"{'at least ' * whole.stopped}{steps[1]}"
            differs = f"takes {taken} where the original takes {expected}"
            raise StopError("failed", f"{self.subject} runs, but {differs}")

    def _require_evidence(self, comparison: Comparison, after: Report) -> None:
        if comparison.losses:
            if not math.isfinite(last := comparison.losses[-1].whole):
                raise StopError("untested", f"the loss is {last} on one GPU too")
        elif after.stopped:
            raise StopError("untested", "it was stopped before any backward pass; raise --steps")
        elif comparison.unmerged:
            cause = "and no backward pass shows how they are combined"
            raise StopError("untested", f"{comparison.unmerged}, {cause}")
        elif not comparison.has_finite_output:
            raise StopError("untested", "there is no loss, and no finite output to compare")

    def _require_split(self, after: Report) -> None:
        usage = after.usage
        if self.patched.gpus == 1:
            return
        if set(usage.shares) == {(1,)}:
            raise StopError("untested", "a batch of one sample reaches one GPU; use a larger one")
        if not usage.split_calls:
            raise StopError("untested", "no call was split over the GPUs")
        if usage.trained and not usage.trained_split:
            raise StopError("untested", "one GPU did all the training")

    def _describe(self, pair: Pair, after: Report, limit: int | None) -> None:
        verdict, split = self.verdict, pair.split.recording
        assert verdict.comparison is not None
        verdict.batch_norm = pair.batch_norm_gap()
        verdict.instance_norms = instance_norms(split)
        verdict.draws_random_numbers = any(any(call.draws.values()) for call in split.calls)
        if split.held_back:
            held = some(split.held_back, 2)
            verdict.notes.append(f"the original does not train {held}, so they were held still")
        if verdict.comparison.unmerged:
            verdict.notes.append(f"{verdict.comparison.unmerged}, which was not compared")
        if self.patched.model is not None:
            for name, how in verdict.comparison.mergings.items():
                verdict.notes.append(f"{name} comes from each GPU: its caller must take the {how}")
        if after.stopped or (limit or math.inf) < after.usage.calls:
            verdict.notes.append(
                f"calls after the first {limit} were not compared, "
                "and an epoch's last batch may split unevenly"
            )


def _is_unsteady_past_the_wrapper(pair: Pair) -> bool:
    is_bypassed = not any(call.trained for call in pair.whole.recording.calls)
    trained = (call for call in pair.split.recording.calls if call.trained)
    return is_bypassed and any(call.batch_norms or any(call.draws.values()) for call in trained)


def _ends_early(whole: Report, split: Report) -> bool:
    old, new = whole.recording, split.recording
    is_shorter = len(old.calls) < len(new.calls) or len(old.steps) < len(new.steps)
    return whole.status != "passed" and is_shorter


def _ending(report: Report) -> str:
    after = f" after {count(len(report.recording.calls), 'call')}" if report.gpu_kind else ""
    return f"stopped{after} while its numbers were recorded: {report.error}"
