"""Compares what two checkpoints, arrays or images hold."""

import re

from dpfix.verify.protocol import without_wrappers
from dpfix.verify.records import Contents, Sketch
from dpfix.verify.verdict.gaps import gap, off_by

_IMAGE_TOLERANCE = 0.03
_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.\d+\.")
_OPTIMIZER_LAYOUT = re.compile(r"(^|\.)(state\.\d+\.|param_groups\.\d+\.params)")
_SETTINGS = re.compile(
    r"(^|[._])(args|opts?|options|cfg|conf|config|hparams|hyper_parameters)\."
    r"|gpu|world_size|rank$|device|distributed"
)
"""A script's options name its GPUs. This is asked only of a word or a number that differs."""


def value_difference(
    expected: Contents, again: Contents, actual: Contents, tolerance: float, *, new_keys: bool
) -> str:
    """`again` is from a second run of the original. With `new_keys`, a patch has changed some."""
    if new_keys:
        expected, again, actual = (
            {without_wrappers(k): v for k, v in values.items() if not _OPTIMIZER_LAYOUT.search(k)}
            for values in (expected, again, actual)
        )
    for path, value in expected.items():
        name = path or "its value"
        room = _IMAGE_TOLERANCE if path == "pixels" else tolerance
        is_scalar = isinstance(value, str) or not value.shape
        if path not in again or _difference(path, value, again[path], 0 if is_scalar else room):
            continue
        if is_scalar and _SETTINGS.search(path) and not _is_fraction(value):
            continue
        if path not in actual:
            if not new_keys:
                twins = (key for key in actual if without_wrappers(key) == without_wrappers(path))
                twin = next(twins, None)
                return f"{name} is named {twin}" if twin else f"{name} is missing"
        elif difference := _difference(path, value, actual[path], room):
            return f"{name} {difference}"
    return ""


def _difference(path: str, old: Sketch | str, new: Sketch | str, tolerance: float) -> str:
    if isinstance(old, str) or isinstance(new, str):
        return "" if old == new else f"is {_shown(new)}, not {_shown(old)}"
    if old.shape != new.shape:
        return f"has shape {list(new.shape)}, not {list(old.shape)}"
    if old.shape and _OPTIMIZER_STATE.search(path):
        return ""  # It follows from the gradients, and magnifies their rounding.
    is_count = not old.shape and not _is_fraction(old) and not _is_fraction(new)
    if (share := gap(old, new)) <= (0 if is_count else tolerance):
        return ""
    is_number = not old.shape and not old.non_finite + new.non_finite
    return f"is {_shown(new)}, not {_shown(old)}" if is_number else off_by(old, new, share)


def _is_fraction(value: Sketch | str) -> bool:
    return isinstance(value, Sketch) and not all(float(v).is_integer() for v in value.values)


def _shown(value: Sketch | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value.values[0]:.6g}" if len(value.values) == 1 else "a tensor"
