"""How far two numbers may lie apart and still be the same but for rounding."""

import math

from dpfix.verify.records import Sketch
from dpfix.verify.wording import percent

TOLERANCE = 1e-4
RESULT_TOLERANCE = 5e-4
"""The tolerance for printed and written numbers, which may come from a gradient."""
HALF_PRECISION_TOLERANCE = 3e-2
_NEGLIGIBLE = 1e-7


def gap(expected: Sketch, actual: Sketch, floor: float = 0) -> float:
    """Return the distance as a share of the expected size, or of `floor` if that is larger."""
    distance = expected.distance(actual)
    if distance <= _NEGLIGIBLE * math.sqrt(expected.elements):
        return 0
    size = max(expected.size, floor)
    return distance / size if size else math.inf


def off_by(expected: Sketch, actual: Sketch, share: float) -> str:
    if expected.non_finite != actual.non_finite:
        return f"has {actual.non_finite} values that are not finite, not {expected.non_finite}"
    return f"is off by {percent(share)}" if math.isfinite(share) else "is not zero"


def in_place_of(expected: Sketch | str, actual: Sketch | str, digits: int) -> str:
    """Quote two values, as in "0.25, not 0.5"."""

    def shown(value: Sketch | str) -> str:
        if isinstance(value, str):
            return value
        return f"{value.values[0]:.{digits}g}" if len(value.values) == 1 else "a tensor"

    return f"{shown(actual)}, not {shown(expected)}"
