"""Records some code on one device and the patched code on N GPUs, and looks into the result."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from tempfile import mkdtemp

from dpfix.verify.protocol import Job, Recipe, Reference, Report, Role, Steadying
from dpfix.verify.records import CallRecord, Operation, Recording
from dpfix.verify.verdict.compare import Comparison, Difference, compare
from dpfix.verify.verdict.gaps import gap
from dpfix.verify.verdict.parting import first_mixing, first_parting
from dpfix.verify.verdict.steadying import batch_norms, drawn_for_each_row, learn

Launch = Callable[[Job], Report]
_Search = Callable[[CallRecord, CallRecord], Operation | None]

_MOST_ROUNDS = 3
_STEPS_WITH_VARIED_DRAWS = 5


@dataclass(frozen=True)
class BatchNormGap:
    layers: list[str]
    of: str
    """What was measured: "loss" or "output"."""
    share: float
    losses: tuple[float, float] | None = None
    """With the whole batch's statistics, and with each GPU's own."""


class Pair:
    """`whole` is the reference's run and `split` the subject's."""

    def __init__(self, launch: Launch, reference: Job, subject: Job, recipe: Recipe) -> None:
        """`recipe` holds what all runs share. Its folder and steadying are chosen here."""
        self._launch = launch
        self._reference_job, self._subject_job = reference, subject
        self._recipe = recipe
        self._lifelike: Pair | None = None
        """The same runs with each row's own draws. Batch norm's gap may depend on them."""
        steadying = Steadying()
        for _ in range(_MOST_ROUNDS):
            self._record(steadying)
            if not self.comparison.differences:
                break
            steadying = learn(self._recipe.steadying, self.whole.recording, self.split.recording)
            if steadying == self._recipe.steadying:
                break

    def locate(self, difference: Difference, search: _Search = first_parting) -> Difference | None:
        """Runs both again up to the difference, traced. None if the reference does not repeat."""
        calls = sum(call.step <= difference.step for call in self.split.recording.calls)
        if difference.kind in ("output", "state") and difference.call is not None:
            calls = difference.call + 1
        recipe = replace(self._recipe, calls=calls, traced_call=difference.call)
        leading = replace(recipe, folder=self._new_folder())
        whole = self._run(self._reference_job, "record-whole", leading, "finding the difference")
        if compare(self.whole.recording, whole.recording).differences:
            return None
        if difference.call is None:
            return difference
        split = self._follow(recipe, "finding the difference").recording
        traced = [call for run in (whole.recording, split) for call in run.calls if call.trace]
        parting = search(*traced) if len(traced) == 2 else None
        if parting is None:
            return difference
        layer = f"{parting.layer} ({parting.name})"
        return replace(difference, layer=layer, location=parting.location)

    def hidden_mixing(self) -> Comparison | None:
        """Where the runs agree, looks for what a small weight or equal draws for all rows hide.

        Both signs can be innocent, so each counts only if it leads to a line that mixes rows.
        """
        if found := self._mixing(self.comparison.faint):
            return found
        kinds = drawn_for_each_row(self.whole.recording, self.split.recording)
        if not kinds:
            return None
        runs = (self.whole.recording, self.split.recording)
        calls = max(sum(c.step <= _STEPS_WITH_VARIED_DRAWS for c in run.calls) for run in runs)
        varied = copy(self)
        varied._record(replace(self._recipe.steadying, varied_draws=kinds), calls)
        if not varied.comparison.differences:
            self._lifelike = varied
        return varied._mixing(varied.comparison.first or varied.comparison.faint)

    def _mixing(self, sign: Difference | None) -> Comparison | None:
        """The comparison, with `sign` as its first difference, if mixed rows explain that."""
        located = self.locate(sign, first_mixing) if sign and sign.call is not None else None
        if located is None or not located.layer:
            return None
        cause = located.cause or "this combines samples, and each GPU has only its own"
        losses = [
            replace(loss, matches=False) if (located.kind, located.step) == ("loss", step) else loss
            for step, loss in enumerate(self.comparison.losses, 1)
        ]
        differences = {**self.comparison.differences, located.kind: replace(located, cause=cause)}
        return replace(self.comparison, losses=losses, differences=differences)

    def batch_norm_gap(self) -> BatchNormGap | None:
        """How far each GPU's own statistics move the first step that uses batch norm."""
        if self._lifelike and (found := self._lifelike.batch_norm_gap()):
            return replace(found, layers=sorted(batch_norms(self.split.recording)))
        frozen = self.split.recording
        calls = enumerate(frozen.calls)
        index = next((at for at, call in calls if call.batch_norms and len(call.rows) > 1), None)
        if index is None:
            return None
        layers, call = sorted(batch_norms(frozen)), frozen.calls[index]
        has_loss = call.trained and call.step <= len(frozen.steps)
        limit = sum(other.step <= call.step for other in frozen.calls) if has_loss else index + 1
        steadying = replace(self._recipe.steadying, free_batch_norms=frozenset(layers))
        recipe = replace(self._recipe, steadying=steadying, calls=limit)
        free = self._follow(recipe, "measuring batch norm").recording
        if has_loss and call.step <= len(free.steps) and self._subject_job.model is None:
            whole, split = (run.steps[call.step - 1].loss for run in (frozen, free))
            share = abs(split - whole) / max(abs(whole), abs(split), 1e-12)
            return BatchNormGap(layers, "loss", share, (whole, split))
        outputs = free.calls[index].outputs if index < len(free.calls) else {}
        shares = [gap(call.outputs[name].whole, outputs[name].whole) for name in outputs]
        return BatchNormGap(layers, "output", max(shares, default=float("nan")))

    def _record(self, steadying: Steadying, calls: int | None = None) -> None:
        self._recipe = replace(
            self._recipe, folder=self._new_folder(), steadying=steadying, calls=calls
        )
        self.whole = self._run(self._reference_job, "record-whole", self._recipe, "on one GPU")
        if may_need_autocast(self.whole, steadying):
            self._record(replace(steadying, autocast=True), calls)
        elif self.whole.recording.is_empty:
            self.split, self.comparison = Report("untested"), Comparison()
        else:
            self.split = self._follow(self._recipe, "split over the GPUs")
            self.comparison = compare(self.whole.recording, self.split.recording)

    def _follow(self, recipe: Recipe, title: str) -> Report:
        following = replace(recipe, reference=_reference(self.whole.recording))
        return self._run(self._subject_job, "record-split", following, title)

    def _run(self, job: Job, role: Role, recipe: Recipe, title: str) -> Report:
        # No real GPU lets the original mix devices, and both sides need the same arithmetic.
        return self._launch(
            replace(job, role=role, gpu_kind="virtual-cpu", recipe=recipe, title=title)
        )

    def _new_folder(self) -> str:
        return mkdtemp(dir=self._subject_job.workspace)


def may_need_autocast(report: Report, steadying: Steadying) -> bool:
    """Some code feeds half-precision tensors to weights that only autocast converts."""
    names_a_type = any(word in report.error.lower() for word in ("half", "float16"))
    was_turned_off = report.recording.asked_for_autocast and not steadying.autocast
    return report.status == "failed" and names_a_type and was_turned_off


def _reference(recording: Recording) -> Reference:
    return Reference(recording.parameters, recording.calls[0].outputs if recording.calls else {})
