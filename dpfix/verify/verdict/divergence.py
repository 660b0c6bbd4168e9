"""Finds the first operation of a traced call whose result changes with the split."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Literal

from dpfix.verify.records import CallRecord, Operation

MIXING = "this combines samples, and each GPU has only its own"
_TOLERANCE = 2e-5

Search = Callable[[CallRecord, CallRecord], Operation | None]
_Agreement = Literal["same", "one number for each GPU", "mixes rows", "different"]
_Key = tuple[str, str]


def first_divergence(whole: CallRecord, split: CallRecord) -> Operation | None:
    """Find the first operation that differs. A loss or metric is named only if no other does."""
    fallback = None
    for operation, agreement in _agreements(whole, split):
        if agreement in ("different", "mixes rows"):
            return operation
        if agreement != "same":
            fallback = fallback or operation
    return fallback


def first_mixing(whole: CallRecord, split: CallRecord) -> Operation | None:
    """Return the first operation that differs if it combines rows, as no rounding or noise does."""
    for operation, agreement in _agreements(whole, split):
        if agreement in ("different", "mixes rows"):
            return operation if agreement == "mixes rows" else None
    return None


def _agreements(whole: CallRecord, split: CallRecord) -> Iterator[tuple[Operation, _Agreement]]:
    expected = _by_key(whole.trace.get(0, []))
    replicas = [_by_key(trace) for trace in split.trace.values()]
    seen: Counter[_Key] = Counter()
    for operation in split.trace.get(0, []):
        key = (operation.layer, operation.name)
        number = seen[key]
        seen[key] += 1
        counts = [len(replica[key]) for replica in replicas]
        if all(count == len(expected[key]) for count in counts):
            parts = [replica[key][number] for replica in replicas]
            yield operation, _agreement(expected[key][number], parts)
        elif sum(counts) == len(expected[key]) and not number:  # A loop over the rows.
            parts = [part for replica in replicas for part in replica[key]]
            yield operation, "same" if _add_up(expected[key], parts) else "different"


def _by_key(operations: list[Operation]) -> dict[_Key, list[Operation]]:
    found = defaultdict(list)
    for operation in operations:
        found[operation.layer, operation.name].append(operation)
    return found


def _agreement(whole: Operation, parts: list[Operation]) -> _Agreement:
    if _add_up([whole], parts) or all(_add_up([whole], [part]) for part in parts):
        return "same"
    total = sum(part.total for part in parts)
    merges = any(math.isclose(whole.total, total / n, rel_tol=_TOLERANCE) for n in (1, len(parts)))
    if merges and whole.elements == 1:
        return "one number for each GPU"
    keeps_rows = whole.elements == sum(part.elements for part in parts)
    return "different" if keeps_rows else "mixes rows"


def _add_up(whole: list[Operation], parts: list[Operation]) -> bool:
    squares = sum(operation.squares for operation in whole)
    elements = sum(operation.elements for operation in whole)
    return math.isclose(
        squares, sum(part.squares for part in parts), rel_tol=_TOLERANCE, abs_tol=1e-12 * elements
    ) and math.isclose(
        sum(operation.total for operation in whole),
        sum(part.total for part in parts),
        abs_tol=_TOLERANCE * math.sqrt(squares * elements) + 1e-7 * elements,
    )
