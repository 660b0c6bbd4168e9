"""Compares what one call returned and what it left behind in the model, whole and split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.verify.records import CallRecord, Contents, Output, Sketch, StateUse
from dpfix.verify.verdict.tolerances import gap, in_place_of, off_by

_LOST = "is set on a replica, and lost with it"


@dataclass(frozen=True)
class OutputCheck:
    difference: str = ""
    in_form: bool = False
    """The difference is in what is returned or in its shape, which an edit may have meant."""
    unmerged: str = ""
    """A value from each GPU, with nothing to show what the script makes of them."""


def check_outputs(old: CallRecord, new: CallRecord, tolerance: float) -> OutputCheck:
    if old.outputs.keys() != new.outputs.keys():
        if new.custom:
            return OutputCheck(unmerged="its output")
        returned, expected = (", ".join(call.outputs) or "no tensor" for call in (new, old))
        return OutputCheck(f"returns {returned} in place of {expected}", in_form=True)
    per_gpu = per_gpu_outputs(old, new)
    pairs = {name: (old.outputs[name].whole, new.outputs[name].whole) for name in old.outputs}
    for name, (whole, split) in pairs.items():
        # Gathering makes a vector of a scalar, even from one GPU.
        if name not in per_gpu and split.shape not in (whole.shape, whole.shape or (1,)):
            shapes = f"has shape {list(split.shape)}, not {list(whole.shape)}"
            return OutputCheck(f"{name} {shapes}", in_form=True)
    for name, (whole, split) in pairs.items():
        if name not in per_gpu and (share := gap(whole, split)) > tolerance:
            return OutputCheck(f"{name} {off_by(whole, split, share)}")
    if not per_gpu or new.trained:
        return OutputCheck()  # The loss shows what became of them.
    if old.scalars_read and len(old.scalars_read) == len(new.scalars_read):
        return _check_scalars_read(per_gpu[0], old.scalars_read, new.scalars_read, tolerance)
    unmerged = (
        name for name in per_gpu if not merging(old.outputs[name], new.outputs[name], tolerance)
    )
    return OutputCheck(unmerged=next(unmerged, ""))


def per_gpu_outputs(old: CallRecord, new: CallRecord) -> list[str]:
    """Name the outputs of which each GPU returned a whole one, as it does of a loss."""
    return [
        name
        for name, output in old.outputs.items()
        if name in new.outputs and _is_per_gpu(output.whole, new.outputs[name].whole, new)
    ]


def merging(whole: Output, split: Output, tolerance: float) -> str | None:
    """Return "mean" or "sum" if that merges the GPUs' values into the whole batch's."""
    fitting = (how for how, merged in split.merged.items() if gap(whole.whole, merged) <= tolerance)
    return next(fitting, None)


def _is_per_gpu(whole: Sketch, split: Sketch, call: CallRecord) -> bool:
    gpus = len(call.rows)
    if gpus < 2 or not (any(call.rows) or call.custom):
        return False
    if not whole.shape:
        return split.shape == (gpus,)
    if call.dim >= len(whole.shape):
        return False
    if whole.shape[call.dim] == sum(call.rows) and not call.trained:
        return False  # Each GPU answered for the whole batch.
    repeated = list(whole.shape)
    repeated[call.dim] *= gpus
    return list(split.shape) == repeated


def _check_scalars_read(
    name: str, old: list[float], new: list[float], tolerance: float
) -> OutputCheck:
    for expected, actual in zip(old, new, strict=True):
        both_nan = math.isnan(expected) and math.isnan(actual)
        if not both_nan and not math.isclose(expected, actual, rel_tol=tolerance, abs_tol=1e-6):
            return OutputCheck(
                f"{name} comes back once from each GPU, "
                f"and the script then reads {actual:.5g}, not {expected:.5g}"
            )
    return OutputCheck()


def state_differences(
    old: CallRecord, new: CallRecord, uses: dict[str, StateUse], tolerance: float
) -> Iterator[str]:
    for path, change in old.changed.items():
        use = uses.get(path)
        kept, written = new.changed.get(path), new.changed_in_replica.get(path)
        if use == "next call":
            # A cache may be lost, if each replica makes it again. A counter then falls behind.
            if (latest := kept or written) and (
                difference := _state_difference(change.after, latest.after, tolerance, new.rows)
            ):
                yield f"{path}{difference}" if kept else f"{path} {_LOST}"
        elif use and kept:
            is_keyed_by_gpu = kept.after.keys() > change.after.keys()
            rows = new.rows if is_keyed_by_gpu else ()
            if difference := _state_difference(change.after, kept.after, tolerance, rows):
                yield f"{path}{difference}"
        elif use and written:
            yield f"{path} {_LOST}"
        elif use == "saved" and change.before:
            if _state_difference(change.after, change.before, tolerance, ()):
                yield f"{path} is not updated"


def _state_difference(old: Contents, new: Contents, tolerance: float, rows: tuple[int, ...]) -> str:
    """Say how two values differ. With `rows`, the first GPU's share of the whole passes."""
    if old and new and old.keys().isdisjoint(new) and "" in {*old, *new}:
        return " holds another kind of value"
    for rest, expected in old.items():
        actual = new.get(rest, expected)
        if isinstance(expected, str) or isinstance(actual, str):
            if expected != actual:
                return f"{rest} is {in_place_of(expected, actual, 5)}"
        elif rows and _is_first_share(expected, actual, rows):
            continue
        elif expected.shape != actual.shape:
            return f"{rest} has shape {list(actual.shape)}, not {list(expected.shape)}"
        elif (share := gap(expected, actual)) > tolerance:
            if expected.elements == 1 and not expected.non_finite + actual.non_finite:
                return f"{rest} is {in_place_of(expected, actual, 5)}"
            return f"{rest} {off_by(expected, actual, share)}"
    return ""


def _is_first_share(whole: Sketch, part: Sketch, rows: tuple[int, ...]) -> bool:
    if not whole.shape:
        return (tuple(whole.values), tuple(part.values)) == ((sum(rows),), (rows[0],))
    return whole.shape != part.shape and whole.elements * rows[0] == part.elements * sum(rows)
