"""Compares the records of two runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.verify.protocol import CallRecord, Sample, without_wrappers

_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 3e-2
_NEGLIGIBLE = 1e-7
_SMALL_GRADIENT = 0.01
"""A gradient that should be zero is all rounding. It is measured against this share of the rest."""


@dataclass(frozen=True)
class Comparison:
    calls: int
    output_difference: str
    """The first one, or "" if they match."""
    gradient_difference: str | None
    """None if no backward pass could be compared."""
    note: str = ""

    @property
    def matches(self) -> bool:
        return not self.output_difference and not self.gradient_difference


@dataclass(frozen=True)
class KeyChanges:
    added: list[str]
    removed: list[str]
    renamed: dict[str, str]


def compare(expected: list[CallRecord], actual: list[CallRecord]) -> Comparison:
    """Compares the calls that both runs completed."""
    outputs, gradients, had_backward = [], [], False
    for number, (old, new) in enumerate(zip(expected, actual, strict=False), 1):
        tolerance = _HALF_PRECISION_TOLERANCE if old.half_precision else _TOLERANCE
        call = f"call {number} ({old.model})"
        outputs += [f"{call}: {text}" for text in _output_differences(old, new, tolerance)]
        if old.gradients is not None and new.gradients is not None:
            had_backward = True
            differences = _gradient_differences(old.gradients, new.gradients, tolerance)
            gradients += [f"after {call}: {text}" for text in differences]
    return Comparison(
        min(len(expected), len(actual)),
        next(iter(outputs), ""),
        next(iter(gradients), "") if had_backward else None,
    )


def same_shapes(whole: list[CallRecord], split: list[CallRecord]) -> bool:
    """A scalar rightly comes back as one value for each GPU."""
    return all(
        name in new.outputs and sample.shape in ([], new.outputs[name].shape)
        for old, new in zip(whole, split, strict=False)
        for name, sample in old.outputs.items()
    )


def changed_keys(before: dict[str, list[str]], after: dict[str, list[str]]) -> KeyChanges:
    """For the models that both runs called. Each key gets its model's name in front."""
    changes = KeyChanges([], [], {})
    for model in (model for model in before if model in after):
        old = {without_wrappers(key): f"{model}:{key}" for key in before[model]}
        new = {without_wrappers(key): f"{model}:{key}" for key in after[model]}
        changes.added.extend(key for bare, key in new.items() if bare not in old)
        changes.removed.extend(key for bare, key in old.items() if bare not in new)
        changes.renamed.update({k: new[bare] for bare, k in old.items() if new.get(bare, k) != k})
    return changes


def _output_differences(old: CallRecord, new: CallRecord, tolerance: float) -> Iterator[str]:
    if old.outputs.keys() != new.outputs.keys():
        yield f"returns {', '.join(new.outputs)} in place of {', '.join(old.outputs)}"
        return
    for name, sample in old.outputs.items():
        if difference := _difference(sample, new.outputs[name], tolerance * _scale(sample)):
            yield f"{name} {difference}"


def _gradient_differences(
    old: dict[str, Sample | None], new: dict[str, Sample | None], tolerance: float
) -> Iterator[str]:
    floor = _SMALL_GRADIENT * max((_scale(s) for s in old.values() if s), default=0)
    for name, expected in old.items():
        if expected is None or name not in new:
            continue
        actual = new[name]
        if actual is None:
            yield f"{name} has no gradient"
        elif difference := _difference(expected, actual, tolerance * max(_scale(expected), floor)):
            yield f"{name} {difference}"


def _scale(sample: Sample) -> float:
    sizes = (abs(value) for value in sample.values if math.isfinite(value))
    return max([sample.mean_size, *sizes])


def _difference(expected: Sample, actual: Sample, allowed: float) -> str:
    if expected.shape != actual.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    pairs = zip(expected.values, actual.values, strict=False)
    gap = max(_gap(a, b) for a, b in [*pairs, (expected.mean_size, actual.mean_size)])
    return f"is off by {gap:.3g}" if gap > allowed + _NEGLIGIBLE else ""


def _gap(a: float, b: float) -> float:
    if a == b or (math.isnan(a) and math.isnan(b)):
        return 0
    return abs(a - b) if math.isfinite(a) and math.isfinite(b) else math.inf
