"""Makes the random draws of forward independent of the split.

A draw's seed follows from the call and from how many draws of its kind came before it. Its value
varies within a sample, and is the same for every row. No global stream is advanced.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dpfix.verify.child.failures import current_location
from dpfix.verify.protocol import Steadying
from dpfix.verify.records import DrawSummary

_MOST_DRAWS = 10_000
"""Of one kind in one call. More is a loop that waits for a value which steady draws never give."""


@dataclass
class Scope:
    """The part of a call that one thread runs, or the backward pass after it."""

    call: str
    batch_dim: int
    replica: int = 0
    in_backward: bool = False
    summaries: dict[str, DrawSummary] = field(default_factory=dict)


@dataclass(frozen=True)
class Draw:
    seed: int
    shape: tuple[int, ...]
    """What to draw: the whole shape, with 1 for each dim along which the value repeats."""


class Draws:
    def __init__(self, steadying: Steadying) -> None:
        self._steadying = steadying
        self._thread = threading.local()

    @property
    def scope(self) -> Scope | None:
        return getattr(self._thread, "scope", None)

    @contextmanager
    def within(self, scope: Scope | None) -> Iterator[None]:
        outer, self._thread.scope = self.scope, scope
        try:
            yield
        finally:
            self._thread.scope = outer

    def next(self, function: str, shape: Sequence[int] = (), *, rigid: bool = False) -> Draw:
        """A `rigid` draw, such as a permutation, has no rows that could be made alike."""
        scope = self.scope
        assert scope is not None
        kind = f"{function}/{len(shape)}"
        summary = scope.summaries.setdefault(kind, DrawSummary())
        summary.count += 1
        for dim, size in enumerate(shape):
            summary.sizes.setdefault(dim, set()).add(size)
        if rigid and summary.rigid_at is None:
            summary.rigid_at = current_location()
        endless = summary.count > _MOST_DRAWS
        # In the backward pass the replicas' draws come mixed, so their number means nothing.
        repeats = scope.in_backward or kind in self._steadying.drawn_per_sample
        number = 1 if repeats and not endless else summary.count
        seed = zlib.crc32(f"{scope.call} {kind} {number}".encode())
        if rigid or endless:
            return Draw(seed, tuple(shape))
        guess = scope.batch_dim if scope.batch_dim < len(shape) else 0
        rows = self._steadying.batch_dims.get(kind, {guess})
        return Draw(seed, tuple(min(n, 1) if dim in rows else n for dim, n in enumerate(shape)))
