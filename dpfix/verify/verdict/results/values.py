"""Compares what two checkpoints, arrays or images hold."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from dpfix.verify.protocol import without_wrappers
from dpfix.verify.records import Contents, Sketch
from dpfix.verify.results import CUT_OFF, LONG_BYTES, RANDOM_STATE
from dpfix.verify.verdict.results.lines import Leeway
from dpfix.verify.verdict.tolerances import gap, in_place_of, off_by

_IMAGE_TOLERANCE = 0.03
_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.\d+\.")
_OPTIMIZER_LAYOUT = re.compile(r"(^|\.)(state\.\d+\.|param_groups\.\d+\.params)")
_OPTIONS = re.compile(r"(^|[._])(args|opts?|options|cfg|conf|config|hparams|hyper_parameters)\.")
_ABOUT_GPUS = re.compile(r"gpu|world_size|rank$|device|distributed")
_PER_GPU = re.compile(r"per_(gpu|device|rank)")
_GPU_WORD = re.compile(
    r"'?((cpu|cuda|gpu)?:?(\d\d?(, ?\d\d?)*)?|nccl|gloo|d?dp|yes|no|true|false|none)'?",
    re.IGNORECASE,
)
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class ValueComparison:
    difference: str = ""
    unreadable: list[str] = field(default_factory=list)
    varying: list[str] = field(default_factory=list)
    excused: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The paths that need not agree, by the reason."""


def compare_values(
    expected: Contents, again: Contents, actual: Contents, leeway: Leeway
) -> ValueComparison:
    """Compare two files' values. `again` is from a second run of the original."""
    if leeway.has_new_keys:
        expected, again, actual = (
            {without_wrappers(path): value for path, value in values.items()}
            for values in (expected, again, actual)
        )
    found = ValueComparison()
    is_cut = any(_starts(value, CUT_OFF) for value in actual.values())
    for path in {**expected, **actual}:
        old, twin, new = (values.get(path) for values in (expected, again, actual))
        name = path or "its value"
        room = _IMAGE_TOLERANCE if path == "pixels" else 2 * leeway.tolerance
        difference = _difference(old, new, room)
        if not difference and old != RANDOM_STATE:
            continue
        label = _INDEX.sub("*", name)
        if _starts(old, CUT_OFF) or _starts(new, CUT_OFF) or (is_cut and new is None):
            found.unreadable.append(label)
        elif _difference(old, twin, 0 if _is_scalar(old) else room):
            found.varying.append(label)
        elif reason := _excuse(path, old, new, leeway):
            found.excused[reason].append(label)
        elif _starts(old, LONG_BYTES) and _starts(new, LONG_BYTES):
            found.unreadable.append(label)
        else:
            renamed = (key for key in actual if without_wrappers(key) == without_wrappers(path))
            if new is None and (key := next(renamed, None)):
                difference = f"is named {key}"
            found.difference = f"{name} {difference}"
            break
    return found


def _excuse(path: str, old: Sketch | str | None, new: Sketch | str | None, leeway: Leeway) -> str:
    """Return why the two values need not agree, or ""."""
    if new == RANDOM_STATE and old in (None, RANDOM_STATE):
        return "random states"
    if old is None or (leeway.has_new_keys and (new is None or _OPTIMIZER_LAYOUT.search(path))):
        return "keys that the patch changes"
    if isinstance(old, Sketch) and isinstance(new, Sketch) and old.shape and old.shape == new.shape:
        # It follows from the gradients, and magnifies their rounding.
        return "the optimizer's state" if _OPTIMIZER_STATE.search(path) else ""
    if not _is_scalar(old) or _is_fraction(old):
        return ""
    if _OPTIONS.search(path):
        return "saved options"
    return "settings of the GPUs" if _describes_gpus(path, old, new, leeway.gpus) else ""


def _describes_gpus(path: str, old: Sketch | str, new: Sketch | str | None, gpus: int) -> bool:
    """Return whether a key is about GPUs and its values are names, counts, shares or switches."""
    values = [value for value in (old, new) if value is not None]
    if not _ABOUT_GPUS.search(path) or not all(map(_is_scalar, values)):
        return False
    words = [value for value in values if isinstance(value, str)]
    numbers = [value.values[0] for value in values if isinstance(value, Sketch)]
    if _PER_GPU.search(path) and len(numbers) == 2 and abs(numbers[0] / gpus - numbers[1]) < 1:
        return True
    return all(map(_GPU_WORD.fullmatch, words)) and all(n in range(-1, gpus + 1) for n in numbers)


def _starts(value: Sketch | str | None, mark: str) -> bool:
    return isinstance(value, str) and value.startswith(mark)


def _is_scalar(value: Sketch | str | None) -> bool:
    return not (isinstance(value, Sketch) and value.shape)


def _difference(old: Sketch | str | None, new: Sketch | str | None, tolerance: float) -> str:
    if old is None or new is None:
        return "" if old is new else "is missing" if new is None else "is new"
    if isinstance(old, str) or isinstance(new, str):
        return "" if old == new else f"is {in_place_of(old, new, 6)}"
    if old.shape != new.shape:
        return f"has shape {list(new.shape)}, not {list(old.shape)}"
    is_count = not old.shape and not _is_fraction(old) and not _is_fraction(new)
    if (share := gap(old, new)) <= (0 if is_count else tolerance):
        return ""
    is_number = not old.shape and not old.non_finite + new.non_finite
    return f"is {in_place_of(old, new, 6)}" if is_number else off_by(old, new, share)


def _is_fraction(value: Sketch | str) -> bool:
    return isinstance(value, Sketch) and not all(float(v).is_integer() for v in value.values)
