"""Compares the recordings of two runs, as far as both go."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from dpfix.verify.records import CallRecord, Recording, StepRecord
from dpfix.verify.verdict.calls import check_outputs, merging, per_gpu_outputs, state_differences
from dpfix.verify.verdict.gradients import (
    gradient_difference,
    moved_while_unused,
    update_differences,
)
from dpfix.verify.verdict.tolerances import HALF_PRECISION_TOLERANCE, TOLERANCE

Kind = Literal["output", "state", "loss", "gradient", "update", "printed", "file"]
_IN_A_STEP: tuple[Kind, ...] = ("output", "state", "loss", "gradient", "update")
_SUM_ROUNDING, _MOST_SUM_ROUNDING = 1e-6, 1e-3
_FAINT = 2e-6


@dataclass(frozen=True)
class Difference:
    kind: Kind
    step: int
    text: str
    call: int | None = None
    """The index of the call in which the runs probably part."""
    layer: str = ""
    location: str = ""
    cause: str = ""


@dataclass(frozen=True)
class Loss:
    whole: float
    split: float
    matches: bool


@dataclass
class Comparison:
    calls: int = 0
    losses: list[Loss] = field(default_factory=list)
    differences: dict[Kind, Difference] = field(default_factory=dict)
    """The first of each kind."""
    changed_form: bool = False
    """Some call is missing, or returns other things or other shapes."""
    unmerged: str = ""
    """The first output that came from each GPU and could not be compared."""
    mergings: dict[str, str] = field(default_factory=dict)
    """For outputs that came from each GPU, whether their mean or their sum is the whole batch's."""
    has_finite_output: bool = False
    faint: Difference | None = None
    """A gap in the loss that is within the tolerance, but more than rounding in most steps."""

    loss_scale: float = 1
    """What each rank multiplies its loss by, which `losses` leave out."""

    @property
    def first(self) -> Difference | None:
        def order(found: Difference) -> tuple[int, float, int]:
            call = (found.call or 0) if found.kind in ("output", "state") else math.inf
            return found.step, call, _IN_A_STEP.index(found.kind)

        return min(self.differences.values(), key=order, default=None)

    def add(self, difference: Difference) -> None:
        self.differences.setdefault(difference.kind, difference)

    def including(self, difference: Difference) -> "Comparison":
        """Return this comparison with a difference that was too small to count by itself."""
        place = difference.kind, difference.step
        losses = [
            replace(loss, matches=False) if place == ("loss", step) else loss
            for step, loss in enumerate(self.losses, 1)
        ]
        differences = {**self.differences, difference.kind: difference}
        return replace(self, losses=losses, differences=differences)


def compare(whole: Recording, split: Recording, *, allow_new_form: bool = False) -> Comparison:
    """Compare two recordings. `allow_new_form` leaves out outputs whose form has changed."""
    tolerance = HALF_PRECISION_TOLERANCE if whole.half_precision else TOLERANCE
    comparison = Comparison()
    pairs = list(_paired_calls(whole, split, comparison, allow_new_form))
    for index, old, new in pairs:
        comparison.calls += 1
        call = f"call {index + 1} ({new.model})"
        check = check_outputs(old, new, tolerance)
        comparison.changed_form |= check.in_form
        if check.difference and not (check.in_form and allow_new_form):
            comparison.add(Difference("output", new.step, f"{call}: {check.difference}", index))
        if check.unmerged and not comparison.unmerged:
            comparison.unmerged = f"{call} returns {check.unmerged} once from each GPU"
        for name in per_gpu_outputs(old, new):
            if how := merging(old.outputs[name], new.outputs[name], tolerance):
                comparison.mergings.setdefault(name, how)
        sketches = [] if check.in_form else [output.whole for output in old.outputs.values()]
        comparison.has_finite_output |= any(s.elements > s.non_finite for s in sketches)
        for text in state_differences(old, new, whole.state_uses, tolerance):
            comparison.add(Difference("state", new.step, f"after {call}: {text}", index))
    _compare_steps(whole, split, pairs, comparison, tolerance)
    return comparison


Paired = tuple[int, CallRecord, CallRecord]


def _paired_calls(
    whole: Recording, split: Recording, comparison: Comparison, allow_new_form: bool
) -> Iterator[Paired]:
    expected = {step: list(calls) for step, calls in groupby(whole.calls, lambda call: call.step)}
    last_step = min(len(whole.steps), len(split.steps)) + 1
    for step, numbered in groupby(enumerate(split.calls), lambda item: item[1].step):
        old, new = expected.get(step, []), list(numbered)
        if step == last_step:  # Either run may have been cut short.
            old, new = old[: len(new)], new[: len(old)]
        elif step > last_step:
            return
        called, wanted = [call.model for _, call in new], [call.model for call in old]
        if called == wanted:
            yield from ((index, old[at], call) for at, (index, call) in enumerate(new))
            continue
        comparison.changed_form = True
        if not allow_new_form:
            text = f"it calls {', '.join(called)} in place of {', '.join(wanted) or 'no model'}"
            comparison.add(Difference("output", step, text))


def _compare_steps(
    whole: Recording,
    split: Recording,
    calls: list[Paired],
    comparison: Comparison,
    tolerance: float,
) -> None:
    steps = list(zip(whole.steps, split.steps, strict=False))
    calls_of = {step: list(group) for step, group in groupby(calls, lambda pair: pair[2].step)}
    faint = []
    for number, (old, new) in enumerate(steps, 1):
        own_calls = calls_of.get(number, [])
        matches = _same_loss(old, new, own_calls, tolerance)
        if not _same_loss(old, new, own_calls, _FAINT):
            faint.append(number)
        comparison.losses.append(Loss(old.loss, new.loss, matches))
        if not matches and "loss" not in comparison.differences:
            suspect, cause = _suspect(own_calls, tolerance)
            if weight := moved_while_unused(steps[:number]):
                cause = (
                    f"DataParallel gives {weight} a gradient of zeros in steps that do not use it, "
                    "so the optimizer moves it"
                )
            text = _loss_text(old, new, 5)
            comparison.add(Difference("loss", number, text, suspect, "", new.location, cause))
        for text in update_differences(old, new, is_last=number == len(steps)):
            comparison.add(Difference("update", number, text))
    if found := gradient_difference(steps, tolerance):
        suspect, cause = _suspect(calls_of.get(found[0], []), tolerance)
        comparison.add(Difference("gradient", *found, suspect, cause=cause))
    if 2 * len(faint) > len(steps) and not whole.half_precision:
        old, new = steps[faint[0] - 1]
        suspect, _ = _suspect(calls_of.get(faint[0], []), tolerance)
        comparison.faint = Difference("loss", faint[0], _loss_text(old, new, 7), suspect)


def _loss_text(old: StepRecord, new: StepRecord, digits: int) -> str:
    return f"the loss is {new.loss:.{digits}g}, not {old.loss:.{digits}g}"


def _same_loss(old: StepRecord, new: StepRecord, calls: list[Paired], tolerance: float) -> bool:
    if math.isnan(old.loss) and math.isnan(new.loss):
        return True
    # The terms of a sum may cancel, and leave their rounding. Those within forward are not seen.
    unseen = 1 if any(per_gpu_outputs(whole, split) for _, whole, split in calls) else 0.1
    rounding = min(_SUM_ROUNDING * max(old.terms, unseen), _MOST_SUM_ROUNDING)
    return math.isclose(old.loss, new.loss, rel_tol=tolerance, abs_tol=rounding)


def _suspect(calls: list[Paired], tolerance: float) -> tuple[int | None, str]:
    """Return the call of a step that most likely changed its loss, and how it did."""
    per_gpu = [
        (merging(old.outputs[name], new.outputs[name], tolerance), index, new.model, name)
        for index, old, new in calls
        for name in per_gpu_outputs(old, new)
    ]
    if not per_gpu:
        return (calls[-1][0] if calls else None), ""
    how, index, model, name = min(per_gpu, key=lambda found: found[0] is not None)
    names = {found[0]: found[3] for found in per_gpu if found[1] == index}
    if names.keys() == {"mean", "sum"}:
        needs = f"the mean of {names['mean']}, but the sum of {names['sum']}"
        return index, f"{model} returns values from each GPU, and the whole batch's are {needs}"
    which = f"their {how}" if how else "neither their mean nor their sum"
    return index, f"{model} returns {name} once from each GPU, and {which} is the whole batch's"
