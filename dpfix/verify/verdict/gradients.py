"""Compares gradients, and the optimizer steps that use them."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from dpfix.verify.records import Sketch, StepRecord
from dpfix.verify.verdict.tolerances import gap, off_by

# Rounding can tip a ReLU or a maximum the other way. That barely moves the loss, but it does move
# a gradient, now and then by much. A fault that shows only in gradients shows in most steps.
_USUAL_TOLERANCE = 1e-2
_RARE_TOLERANCE = 0.2
_SMALL_GRADIENT = 0.01
"""A gradient that should be zero is all rounding. It is measured against this share of the rest."""

_SHARE = attrgetter("share")

Pairs = list[tuple[StepRecord, StepRecord]]


class _Gap(NamedTuple):
    step: int
    share: float
    text: str


def gradient_difference(steps: Pairs, tolerance: float) -> tuple[int, str] | None:
    """Return the first step whose gradients differ, and how they do."""
    usual = max(_USUAL_TOLERANCE, tolerance)
    gaps = [
        found
        for number, (old, new) in enumerate(steps, 1)
        if (found := max(_gaps(number, old, new), key=_SHARE, default=None)) and found.share > usual
    ]
    if 2 * len(gaps) <= len(steps):
        gaps = [found for found in gaps if found.share > _RARE_TOLERANCE]
    return (gaps[0].step, gaps[0].text) if gaps else None


def update_differences(old: StepRecord, new: StepRecord, *, is_last: bool) -> Iterator[str]:
    if len(old.updates) != len(new.updates) and not is_last:
        yield f"{len(new.updates)} optimizer steps follow, not {len(old.updates)}"
    for expected, actual in zip(old.updates, new.updates, strict=False):
        for name, settings in expected.settings.items():
            if name not in actual.settings:
                yield f"the optimizer does not hold {name}"
            elif actual.settings[name] != settings:
                was, now = settings.split("; "), actual.settings[name].split("; ")
                gone, come = (
                    ", ".join(s for s in a if s not in b) for a, b in [(was, now), (now, was)]
                )
                yield f"{name} is updated with {come}, not {gone}"
        for name in actual.settings:
            if name not in expected.settings and actual.gradients.get(name):
                yield f"the optimizer holds {name} too"


def moved_while_unused(steps: Pairs) -> str | None:
    """Find a weight that got zeros in place of no gradient, and that the last step uses."""
    *earlier, (last, _) = steps
    for old, new in earlier:
        for expected, actual in zip(old.updates, new.updates, strict=False):
            for name, gradient in expected.gradients.items():
                if gradient is None and actual.gradients.get(name) and last.gradients.get(name):
                    return name
    return None


def _gaps(step: int, old: StepRecord, new: StepRecord) -> Iterator[_Gap]:
    yield from _gaps_between(step, old.gradients, new.gradients)
    for expected, actual in zip(old.updates, new.updates, strict=False):
        held = {name: g for name, g in expected.gradients.items() if name in actual.settings}
        yield from _gaps_between(step, held, actual.gradients)


def _gaps_between(
    step: int, old: dict[str, Sketch | None], new: dict[str, Sketch | None]
) -> Iterator[_Gap]:
    floor = _SMALL_GRADIENT * max((sketch.size for sketch in old.values() if sketch), default=0)
    for name in old:
        expected, actual = old[name], new.get(name)
        if expected and actual:
            share = gap(expected, actual, floor)
            yield _Gap(step, share, f"the gradient of {name} {off_by(expected, actual, share)}")
        elif only := expected or actual:  # DataParallel gives zeros where one GPU gives none.
            share = gap(only, Sketch(only.shape, [0] * len(only.values)), floor)
            yield _Gap(step, share, f"{name} has {'no' if expected else 'an unexpected'} gradient")
