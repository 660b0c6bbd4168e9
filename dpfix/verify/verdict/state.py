"""Compares what one call left behind in the model, whole and split."""

from collections.abc import Iterator

from dpfix.verify.records import CallRecord, Contents, Sketch, StateUse
from dpfix.verify.verdict.tolerances import gap, in_place_of, off_by

_LOST = "is set on a replica, and lost with it"


def state_differences(
    old: CallRecord, new: CallRecord, uses: dict[str, StateUse], tolerance: float
) -> Iterator[str]:
    for path, change in old.changed.items():
        use = uses.get(path)
        kept, written = new.changed.get(path), new.changed_in_replica.get(path)
        if use == "next call":
            # A cache may be lost, if each replica makes it again. A counter then falls behind.
            if (latest := kept or written) and (
                difference := _difference(change.after, latest.after, tolerance, new.rows)
            ):
                yield f"{path}{difference}" if kept else f"{path} {_LOST}"
        elif use and kept:
            is_keyed_by_gpu = kept.after.keys() > change.after.keys()
            rows = new.rows if is_keyed_by_gpu else ()
            if difference := _difference(change.after, kept.after, tolerance, rows):
                yield f"{path}{difference}"
        elif use and written:
            yield f"{path} {_LOST}"
        elif use == "saved" and change.before:
            if _difference(change.after, change.before, tolerance, ()):
                yield f"{path} is not updated"


def _difference(old: Contents, new: Contents, tolerance: float, rows: tuple[int, ...]) -> str:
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
