"""Records some code on one device and the patched code on N GPUs, and looks into the result."""

from copy import copy
from dataclasses import replace
from statistics import fmean
from tempfile import mkdtemp
from typing import Protocol, Self

from dpfix.verify.protocol import Job, Recipe, Reference, Report, Role, Steadying
from dpfix.verify.records import CallRecord, Operation, Recording
from dpfix.verify.verdict.compare import Comparison, Difference, compare
from dpfix.verify.verdict.gaps import gap
from dpfix.verify.verdict.parting import Search, first_parting
from dpfix.verify.verdict.program import Launch
from dpfix.verify.verdict.steadying import batch_norms
from dpfix.verify.verdict.verdict import BatchNormGap

_MOST_ROUNDS = 3


class Alignment(Protocol):
    """How the recordings of a split run line up with those of a whole one."""

    def compare(self, whole: Recording, split: Report) -> Comparison: ...

    def reference(self, whole: Recording) -> Reference: ...

    def learn(self, pair: "Pair") -> Steadying:
        """How to record a pair again that differs."""

    def up_to(self, recipe: Recipe, split: Recording, step: int, call: int | None) -> Recipe:
        """A recipe that stops after the step, or after one of its calls."""

    def tracing(self, recipe: Recipe, difference: Difference) -> Recipe: ...

    def trace_of(self, report: Report) -> CallRecord | None: ...


class Pair:
    """`whole` is the reference's run and `split` the subject's."""

    def __init__(
        self, launch: Launch, alignment: Alignment, reference: Job, subject: Job, recipe: Recipe
    ) -> None:
        """`recipe` holds what all runs share. Its folder is chosen here."""
        self._launch, self._alignment = launch, alignment
        self._reference_job, self._subject_job = reference, subject
        self.is_partial = False
        """The reference vouches only for a part of the run, as another pair does for the rest."""
        self._record(recipe)
        for _ in range(_MOST_ROUNDS - 1):
            if not self.comparison.differences:
                break
            if (steadying := alignment.learn(self)) == self.recipe.steadying:
                break
            self._record(replace(self.recipe, steadying=steadying))

    def recorded_again(self, recipe: Recipe) -> Self:
        pair = copy(self)
        pair._record(recipe)
        return pair

    def followed_again(self, recipe: Recipe, title: str) -> Self:
        """With the same reference, and a new run of the subject."""
        pair = copy(self)
        pair.recipe, pair.split = recipe, self._follow(recipe, title)
        pair.comparison = self._alignment.compare(self.whole.recording, pair.split)
        return pair

    def repeated_reference(self) -> Report | None:
        """A second run, at another time. None if its numbers are not the same."""
        for skewed_clock in (True, False):  # The script may train for a set time.
            recipe = replace(self.recipe, skewed_clock=skewed_clock)
            again = self._lead(recipe, "seeing what changes from run to run")
            old, new = self.whole.recording, again.recording
            is_as_long = (again.status, len(new.steps)) == (self.whole.status, len(old.steps))
            if is_as_long and not compare(old, new).differences:
                return again
        return None

    def locate(self, difference: Difference, search: Search = first_parting) -> Difference | None:
        """Runs both again up to the difference, traced. None if the reference does not repeat."""
        call = difference.call if difference.kind in ("output", "state") else None
        recipe = self._alignment.up_to(self.recipe, self.split.recording, difference.step, call)
        recipe = self._alignment.tracing(recipe, difference)
        whole = self._lead(recipe, "finding the difference")
        if compare(self.whole.recording, whole.recording).differences:
            return None
        if not (expected := self._alignment.trace_of(whole)):
            return difference
        actual = self._alignment.trace_of(self._follow(recipe, "finding the difference"))
        parting = search(expected, actual) if actual else None
        return _at(parting, difference) if parting else difference

    def batch_norm_gap(self) -> BatchNormGap | None:
        """How far each GPU's own statistics move the first step that uses batch norm."""
        frozen = self.split.recording
        is_split = [len(call.rows) > 1 or bool(self.split.ranks) for call in frozen.calls]
        calls = enumerate(frozen.calls)
        index = next((at for at, call in calls if call.batch_norms and is_split[at]), None)
        if index is None:
            return None
        layers, call = sorted(batch_norms(frozen)), frozen.calls[index]
        has_loss = bool(call.trained or self.split.ranks) and call.step <= len(frozen.steps)
        unfrozen = self.recipe.steadying.free_batch_norms.union(layers)
        recipe = replace(
            self.recipe, steadying=replace(self.recipe.steadying, free_batch_norms=unfrozen)
        )
        recipe = self._alignment.up_to(recipe, frozen, call.step, None if has_loss else index)
        free = self._follow(recipe, "measuring batch norm")
        got_there = all(call.step <= len(run.steps) for run in free.recordings)
        if has_loss and got_there and self._subject_job.model is None:
            whole, split = (
                fmean(run.steps[call.step - 1].loss for run in report.recordings)
                for report in (self.split, free)
            )
            share = abs(split - whole) / max(abs(whole), abs(split), 1e-12)
            return BatchNormGap(layers, "loss", share, (whole, split))
        outputs = free.recording.calls[index].outputs if index < len(free.recording.calls) else {}
        shares = [gap(call.outputs[name].whole, outputs[name].whole) for name in outputs]
        return BatchNormGap(layers, "output", max(shares, default=float("nan")))

    def _record(self, recipe: Recipe) -> None:
        self.recipe = replace(recipe, folder=self._new_folder())
        self.whole = self._run(self._reference_job, "record-whole", self.recipe, "on one GPU")
        if _may_need_autocast(self.whole, recipe.steadying):
            self._record(replace(recipe, steadying=replace(recipe.steadying, autocast=True)))
        elif self.whole.recording.is_empty:
            self.split, self.comparison = Report("untested"), Comparison()
        else:
            self.split = self._follow(self.recipe, "split over the GPUs")
            self.comparison = self._alignment.compare(self.whole.recording, self.split)

    def _lead(self, recipe: Recipe, title: str) -> Report:
        own = replace(recipe, folder=self._new_folder())
        return self._run(self._reference_job, "record-whole", own, title)

    def _follow(self, recipe: Recipe, title: str) -> Report:
        whole = self.whole.recording
        if self.whole.status != "passed" and self._subject_job.by_step:
            # A script may fail at its end once its weights are held still, in a test of accuracy.
            last = max(len(whole.steps) - 1, 1)
            recipe = replace(recipe, steps=min(recipe.steps or last, last))
        following = replace(recipe, reference=self._alignment.reference(whole))
        return self._run(self._subject_job, "record-split", following, title)

    def _run(self, job: Job, role: Role, recipe: Recipe, title: str) -> Report:
        # No real GPU lets the original mix devices, and both sides need the same arithmetic.
        return self._launch(
            replace(job, role=role, gpu_kind="virtual-cpu", recipe=recipe, title=title)
        )

    def _new_folder(self) -> str:
        return mkdtemp(dir=self._subject_job.workspace)


def _may_need_autocast(report: Report, steadying: Steadying) -> bool:
    """Some code feeds half-precision tensors to weights that only autocast converts."""
    names_a_type = any(word in report.error.lower() for word in ("half", "float16"))
    was_turned_off = report.recording.asked_for_autocast and not steadying.autocast
    return report.status == "failed" and names_a_type and was_turned_off


def _at(operation: Operation, difference: Difference) -> Difference:
    layer = f"{operation.layer} ({operation.name})" if operation.layer else operation.name
    return replace(difference, layer=layer, location=operation.location)
