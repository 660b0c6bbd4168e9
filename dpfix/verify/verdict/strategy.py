"""The one comparison: a pair of recorded runs, and the strategy for replicas or for ranks."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import replace
from statistics import fmean
from tempfile import mkdtemp
from typing import Self

from dpfix.verify.protocol import Controls, Job, Recipe, Reference, Report, Role
from dpfix.verify.records import CallRecord, Operation, Recording
from dpfix.verify.verdict.compare import Comparison, Difference, compare
from dpfix.verify.verdict.controls import batch_norms
from dpfix.verify.verdict.divergence import Search, first_divergence
from dpfix.verify.verdict.program import Program
from dpfix.verify.verdict.tolerances import gap
from dpfix.verify.verdict.verdict import BatchNormGap

_MOST_ROUNDS = 3
STEPS_AFTER_HARDWARE = 10
"""The numbers are computed on the CPU, where a run that suits real GPUs would take too long."""
SPARE_STEPS = 20
"""With the weights held still, a wait for a low loss is endless. So each recording has a limit."""


class Pair:
    """A reference's run on one device, `whole`, and the subject's on N GPUs, `split`."""

    def __init__(self, strategy: "Strategy", reference: Job, subject: Job, recipe: Recipe) -> None:
        """Record both, again if the strategy learns better controls. `recipe` gets a folder."""
        self._strategy = strategy
        self._reference_job, self._subject_job = reference, subject
        self.is_partial = False
        """The reference vouches only for a part of the run, as another pair does for the rest."""
        self._record(recipe)
        for _ in range(_MOST_ROUNDS - 1):
            if not self.comparison.differences:
                break
            if (controls := strategy.learn(self)) == self.recipe.controls:
                break
            self._record(replace(self.recipe, controls=controls))

    def recorded_again(self, recipe: Recipe) -> Self:
        pair = copy(self)
        pair._record(recipe)
        return pair

    def with_new_subject_run(self, recipe: Recipe, title: str) -> Self:
        """Return a new pair, with the same reference and a new run of the subject."""
        pair = copy(self)
        pair.recipe, pair.split = recipe, self._run_subject(recipe, title)
        pair.comparison = self._strategy.compare(self.whole.recording, pair.split)
        return pair

    def repeated_reference(self) -> Report | None:
        """Run the reference again, at another time. Return None if its numbers are not the same."""
        for skewed_clock in (True, False):  # The script may train for a set time.
            recipe = replace(self.recipe, skewed_clock=skewed_clock)
            again = self._run_reference(recipe, "seeing what changes from run to run")
            old, new = self.whole.recording, again.recording
            is_as_long = (again.status, len(new.steps)) == (self.whole.status, len(old.steps))
            if is_as_long and not compare(old, new).differences:
                return again
        return None

    def locate(
        self, difference: Difference, search: Search = first_divergence
    ) -> Difference | None:
        """Trace both runs to find a difference's line. None if the reference does not repeat."""
        call = difference.call if difference.kind in ("output", "state") else None
        recipe = self._strategy.up_to(self.recipe, self.split.recording, difference.step, call)
        recipe = self._strategy.tracing(recipe, difference)
        whole = self._run_reference(recipe, "finding the difference")
        if compare(self.whole.recording, whole.recording).differences:
            return None
        if not (expected := self._strategy.trace_of(whole)):
            return difference
        actual = self._strategy.trace_of(self._run_subject(recipe, "finding the difference"))
        divergence = search(expected, actual) if actual else None
        return _at(divergence, difference) if divergence else difference

    def batch_norm_gap(self) -> BatchNormGap | None:
        """Measure how far each GPU's own statistics move the first step that uses batch norm."""
        frozen = self.split.recording
        is_split = [len(call.rows) > 1 or bool(self.split.ranks) for call in frozen.calls]
        calls = enumerate(frozen.calls)
        index = next((at for at, call in calls if call.batch_norms and is_split[at]), None)
        if index is None:
            return None
        layers, call = sorted(batch_norms(frozen)), frozen.calls[index]
        has_loss = bool(call.trained or self.split.ranks) and call.step <= len(frozen.steps)
        unfrozen = self.recipe.controls.free_batch_norms.union(layers)
        recipe = replace(
            self.recipe, controls=replace(self.recipe.controls, free_batch_norms=unfrozen)
        )
        recipe = self._strategy.up_to(recipe, frozen, call.step, None if has_loss else index)
        free = self._run_subject(recipe, "measuring batch norm")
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
        if _may_need_autocast(self.whole, recipe.controls):
            self._record(replace(recipe, controls=replace(recipe.controls, autocast=True)))
        elif self.whole.recording.is_empty:
            self.split, self.comparison = Report("untested"), Comparison()
        else:
            self.split = self._run_subject(self.recipe, "split over the GPUs")
            self.comparison = self._strategy.compare(self.whole.recording, self.split)

    def _run_reference(self, recipe: Recipe, title: str) -> Report:
        own = replace(recipe, folder=self._new_folder())
        return self._run(self._reference_job, "record-whole", own, title)

    def _run_subject(self, recipe: Recipe, title: str) -> Report:
        whole = self.whole.recording
        if self.whole.status != "passed" and self._subject_job.by_step:
            # A script may fail at its end once its weights are held still, in a test of accuracy.
            last = max(len(whole.steps) - 1, 1)
            recipe = replace(recipe, steps=min(recipe.steps or last, last))
        following = replace(recipe, reference=self._strategy.reference(whole))
        return self._run(self._subject_job, "record-split", following, title)

    def _run(self, job: Job, role: Role, recipe: Recipe, title: str) -> Report:
        # No real GPU lets the original mix devices, and both sides need the same arithmetic.
        return self._strategy.program.launch(
            replace(job, role=role, gpu_kind="virtual-cpu", recipe=recipe, title=title)
        )

    def _new_folder(self) -> str:
        return mkdtemp(dir=self._subject_job.workspace)


def _may_need_autocast(report: Report, controls: Controls) -> bool:
    """Return whether a run may have failed only because autocast was turned off."""
    names_a_type = any(word in report.error.lower() for word in ("half", "float16"))
    was_turned_off = report.recording.asked_for_autocast and not controls.autocast
    return report.status == "failed" and names_a_type and was_turned_off


def _at(operation: Operation, difference: Difference) -> Difference:
    layer = f"{operation.layer} ({operation.name})" if operation.layer else operation.name
    return replace(difference, layer=layer, location=operation.location)


class Strategy(ABC):
    """What differs between verifying replicas and ranks. Any method may raise `StopError`."""

    def __init__(self, program: Program) -> None:
        self.program, self.verdict = program, program.verdict

    # The stages of a verification, in order.

    @abstractmethod
    def try_original(self) -> Report: ...

    @abstractmethod
    def try_patched(self, before: Report) -> Report:
        """Run the patched code, with its own random numbers and weights."""

    @abstractmethod
    def check_trials(self, before: Report, after: Report) -> None: ...

    @abstractmethod
    def record(self, before: Report, after: Report) -> list[Pair]:
        """Record the pairs that must all agree. The last has the original as its reference."""

    @abstractmethod
    def explain(self, pair: Pair, difference: Difference) -> Difference | None:
        """Add a difference's place and cause. None if the original does not repeat its numbers."""

    @abstractmethod
    def check_length(self, pair: Pair, after: Report) -> bool:
        """Require that both runs got far enough. Return whether their steps must be as many."""

    @abstractmethod
    def hidden_mixing(self, pair: Pair) -> Comparison | None:
        """Look for samples that are mixed although the runs agree."""

    def result_cause(self, pair: Pair) -> str:
        """Say why the runs print or write different things."""
        return ""

    @abstractmethod
    def finish(self, pair: Pair, after: Report) -> None:
        """Make the last checks, and add to the verdict the differences that pass."""

    # How a `Pair` lines up its two runs: by call for replicas, and by step for ranks.

    @abstractmethod
    def compare(self, whole: Recording, split: Report) -> Comparison: ...

    @abstractmethod
    def reference(self, whole: Recording) -> Reference: ...

    @abstractmethod
    def learn(self, pair: Pair) -> Controls:
        """Return the controls with which to record again a pair that differs."""

    @abstractmethod
    def up_to(self, recipe: Recipe, split: Recording, step: int, call: int | None) -> Recipe:
        """Return a recipe that stops after the step, or after one of its calls."""

    @abstractmethod
    def tracing(self, recipe: Recipe, difference: Difference) -> Recipe: ...

    @abstractmethod
    def trace_of(self, report: Report) -> CallRecord | None: ...
