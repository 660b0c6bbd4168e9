"""Puts the ranks' recordings in a form that can be compared with the original's.

DistributedDataParallel averages, so a step's loss is the mean of the ranks', and so are the
gradients after it, whether or not they have been exchanged yet. What an optimizer is given, and
the state that forward leaves, must be right on each rank.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from dpfix.verify.records import CallRecord, Recording, Sketch, StepRecord
from dpfix.verify.verdict.compare import Comparison, compare
from dpfix.verify.verdict.tolerances import TOLERANCE, gap

_Calls = dict[str, CallRecord]


def compare_ranks(whole: Recording, ranks: Sequence[Recording]) -> Comparison:
    """Compare the ranks with the original. A loss may be scaled if the updates still agree."""
    means = [_mean_step(steps) for steps in zip(*(rank.steps for rank in ranks), strict=False)]
    plain = _compare(whole, ranks, means)
    if "loss" not in plain.differences:
        return plain
    expected, steps, scales = list(whole.steps), list(means), {1.0}
    has_updates = any(step.updates for step in expected)
    for index, (old, new) in enumerate(zip(whole.steps, means, strict=False)):
        scale = min(1, len(ranks), 1 / len(ranks), key=lambda s: abs(new.loss / s - old.loss))
        steps[index] = replace(new, loss=new.loss / scale)
        if scale != 1 and has_updates:  # Until the optimizer gets them, they may be scaled too.
            expected[index] = replace(old, gradients={})
        scales.add(scale)
    scaled = _compare(replace(whole, steps=expected), ranks, steps)
    return plain if scaled.differences else replace(scaled, loss_scale=max(scales - {1}))


def _compare(whole: Recording, ranks: Sequence[Recording], means: list[StepRecord]) -> Comparison:
    calls = [{call.key: call for call in rank.calls} for rank in ranks]
    comparisons = []
    for number, rank in enumerate(ranks):
        steps = [replace(m, updates=s.updates) for m, s in zip(means, rank.steps, strict=False)]
        old = [replace(call, outputs={}) for call in whole.calls if call.key in calls[number]]
        new = [_share_of(call, whole, calls[number], calls) for call in old]
        comparisons.append(compare(replace(whole, calls=old), Recording(new, steps)))
    merged = comparisons[0]
    for number, comparison in enumerate(comparisons[1:], 1):
        for kind, found in comparison.differences.items():
            if kind not in merged.differences or found.step < merged.differences[kind].step:
                merged.differences[kind] = replace(found, text=f"{found.text} on rank {number}")
    return merged


def _mean_step(steps: Sequence[StepRecord]) -> StepRecord:
    names = dict.fromkeys(name for step in steps for name in step.gradients)
    gradients = {name: _mean([step.gradients.get(name) for step in steps]) for name in names}
    return replace(steps[0], loss=fmean(step.loss for step in steps), gradients=gradients)


def _mean(sketches: Sequence[Sketch | None]) -> Sketch | None:
    return _weighted_sum(sketches, [1 / len(sketches)] * len(sketches))


def _weighted_sum(sketches: Sequence[Sketch | None], weights: Sequence[float]) -> Sketch | None:
    """Sum sketches, which are linear in their tensors. None counts as zeros."""
    terms = [(sketch, weight) for sketch, weight in zip(sketches, weights, strict=True) if sketch]
    if not terms:
        return None
    scaled = ([value * weight for value in sketch.values] for sketch, weight in terms)
    values = [sum(column) for column in zip(*scaled, strict=False)]
    return Sketch(terms[0][0].shape, values, max(sketch.non_finite for sketch, _ in terms))


def _share_of(old: CallRecord, whole: Recording, own: _Calls, ranks: list[_Calls]) -> CallRecord:
    call = own[old.key]
    parts = [call, *(rank[old.key] for rank in ranks if rank is not own and old.key in rank)]
    changed = dict(call.changed)
    for path, change in old.changed.items():
        if whole.state_uses.get(path) == "caller" and _is_left_for_the_caller(old, parts, path):
            changed[path] = change
    return replace(call, outputs={}, changed=changed, rows=tuple(part.rows[0] for part in parts))


def _is_left_for_the_caller(old: CallRecord, parts: list[CallRecord], path: str) -> bool:
    """Return whether each rank's state is its rows or its term of the whole, as `self.kl` is."""
    if any(path not in part.changed for part in parts):
        return False
    rows = [part.rows[0] or 1 for part in parts]
    mergings = ([1.0] * len(rows), [count / sum(rows) for count in rows])
    for rest, expected in old.changed[path].after.items():
        found = [part.changed[path].after.get(rest) for part in parts]
        sketches = [value for value in found if isinstance(value, Sketch)]
        if not isinstance(expected, Sketch) or len(sketches) < len(parts):
            if any(value != expected for value in found):
                return False
        elif all(sketch.shape == expected.shape for sketch in sketches):
            merged = (_weighted_sum(sketches, weights) for weights in mergings)
            if not any(sketch and gap(expected, sketch) <= TOLERANCE for sketch in merged):
                return False
    return True
