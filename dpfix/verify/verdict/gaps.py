"""How far two numbers may lie apart and still be the same but for rounding."""

import math

from dpfix.verify.records import Sketch

TOLERANCE = 1e-4
RESULT_TOLERANCE = 5e-4
"""For what is printed or written, which may have been computed from a gradient."""
HALF_PRECISION_TOLERANCE = 3e-2
_NEGLIGIBLE = 1e-7


def gap(expected: Sketch, actual: Sketch, floor: float = 0) -> float:
    """The distance between them, as a share of the expected size or of a larger `floor`."""
    distance = expected.distance(actual)
    if distance <= _NEGLIGIBLE * math.sqrt(expected.elements):
        return 0
    size = max(expected.size, floor)
    return distance / size if size else math.inf


def percent(share: float) -> str:
    return f"{share * 100:.2g}%" if share < 0.995 else f"{share:.0%}"


def off_by(expected: Sketch, actual: Sketch, share: float) -> str:
    if expected.non_finite != actual.non_finite:
        return f"has {actual.non_finite} values that are not finite, not {expected.non_finite}"
    return f"is off by {percent(share)}" if math.isfinite(share) else "is not zero"
