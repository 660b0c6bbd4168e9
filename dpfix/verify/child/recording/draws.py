"""Makes the random draws of forward independent of the split.

A draw's seed follows from the call and from how many draws of its kind came before it. Its value
varies within a sample, and is the same for every row. No global stream is advanced.

Equal rows can hide that forward mixes them, so a second look gives each row its own value. That is
independent of the split only while forward keeps its rows in order.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from dpfix.verify.child.locations import current_location
from dpfix.verify.protocol import Controls
from dpfix.verify.records import DrawSummary

MOST_DRAWS = 10_000
"""The limit for one kind in one call. More is a loop that waits for a different value."""
_MOST_VARIED_ROWS = 4096


@dataclass
class Scope:
    """The part of a call that one thread runs, or the backward pass after it."""

    call: str
    batch_dim: int
    rows: int
    first_row: int = 0
    replica: int = 0
    in_backward: bool = False
    summaries: dict[str, DrawSummary] = field(default_factory=dict)


@dataclass(frozen=True)
class Draw:
    seed: int
    shape: tuple[int, ...]
    """What to draw: the whole shape, with 1 for each dim along which the value repeats."""
    varied_dim: int = 0
    row_seeds: tuple[int, ...] = ()
    """If rows are to differ, a seed for each one along `varied_dim`."""
    kept: dict[int, list[int]] | None = None
    """If `shape` is that of the whole batch's draw, a rank's indexes along each dim that is cut."""


class Draws:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._thread = threading.local()
        self.generator: object = None
        """The one that the torch function which is now running would draw from."""

    @property
    def scope(self) -> Scope | None:
        return getattr(self._thread, "scope", None)

    @property
    def are_controlled(self) -> bool:
        return self.scope is not None

    @contextmanager
    def within(self, scope: Scope | None) -> Iterator[None]:
        outer, self._thread.scope = self.scope, scope
        try:
            yield
        finally:
            self._thread.scope = outer

    def next(self, function: str, shape: Sequence[int] = (), *, rigid: bool = False) -> Draw:
        """Plan a draw. A `rigid` one, such as a permutation, has no rows to make alike."""
        scope = self.scope
        assert scope is not None
        kind = f"{function}/{len(shape)}"
        summary = scope.summaries.setdefault(kind, DrawSummary())
        summary.count += 1
        for dim, size in enumerate(shape):
            summary.sizes.setdefault(dim, set()).add(size)
        if rigid and summary.rigid_at is None:
            summary.rigid_at = current_location()
        endless = summary.count > MOST_DRAWS
        # In the backward pass the replicas' draws come mixed, so their number means nothing.
        repeats = scope.in_backward or kind in self._controls.drawn_per_sample
        number = 1 if repeats and not endless else summary.count
        seed = zlib.crc32(f"{scope.call} {kind} {number}".encode())
        if rigid or endless:
            return Draw(seed, tuple(shape))
        guess = scope.batch_dim if scope.batch_dim < len(shape) else 0
        rows = self._controls.batch_dims.get(kind, {guess})
        drawn = tuple(min(n, 1) if dim in rows else n for dim, n in enumerate(shape))
        if kind in self._controls.varied_draws and len(rows) == 1 and not scope.in_backward:
            (dim,) = rows
            return Draw(seed, drawn, dim, _row_seeds(seed, shape[dim], scope))
        return Draw(seed, drawn)


def _row_seeds(seed: int, size: int, scope: Scope) -> tuple[int, ...]:
    """Return a seed for each row. A sample may have several, as when its tokens are flattened."""
    if not scope.rows or size % scope.rows or size > _MOST_VARIED_ROWS:
        return ()
    first = scope.first_row * (size // scope.rows)
    return tuple(zlib.crc32(f"{seed} {row}".encode()) for row in range(first, first + size))
