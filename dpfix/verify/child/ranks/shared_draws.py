"""Makes every random draw of training independent of how a batch is shared among ranks.

A draw's seed follows from its line and from how often that line has drawn. A rank draws what the
original drew there, for the whole batch, and keeps its own rows. What comes before the first
optimizer or model call is left alone, so ranks that build different data or weights still show.
"""

from __future__ import annotations

import math
import random
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from dpfix.verify.child.locations import current_location, own_location
from dpfix.verify.child.ranks.draw_sites import DrawSites, in_a_loader
from dpfix.verify.child.ranks.helper import helper
from dpfix.verify.child.recording.draws import MOST_DRAWS, Draw, Draws
from dpfix.verify.child.recording.python_draws import stream_digest
from dpfix.verify.protocol import Recipe
from dpfix.verify.records import DrawSite, Recording
from dpfix.verify.virtual.patching import after_init
from dpfix.verify.virtual.placement import unobserved


class SharedDraws(Draws):
    def __init__(self, recipe: Recipe, recording: Recording, rank: int, ranks: int) -> None:
        super().__init__(recipe.controls)
        self._recording, self._log = recording, recording.draws
        self._whole = recipe.reference.draws.shapes if recipe.reference else {}
        self._rank, self._ranks = rank, ranks
        self._has_begun = False
        self._exempt = threading.local()
        self._sites = DrawSites(self._whole)
        self._in_step: Counter[tuple[int, DrawSite]] = Counter()
        self._noted: dict[str, int] = {}
        after_init(torch.optim.Optimizer, lambda optimizer: self.begin())

    def begin(self) -> None:
        self._has_begun = True

    @property
    def are_controlled(self) -> bool:
        is_exempt = helper.is_rehearsing or getattr(self._exempt, "is_on", False)
        return self._has_begun and not is_exempt

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        outer, self._exempt.is_on = getattr(self._exempt, "is_on", False), True
        try:
            yield
        finally:
            self._exempt.is_on = outer

    def next(self, function: str, shape: Sequence[int] = (), *, rigid: bool = False) -> Draw:
        shape = tuple(shape)
        site = self._sites.current(f"{function}/{len(shape)}")
        orders_samples = in_a_loader(site)
        if orders_samples and function == "randperm":
            return Draw(0, shape, kept={})  # One order for RandomSampler and DistributedSampler.
        earlier = self._log.shapes.setdefault(site, [])
        number = len(earlier)
        earlier.append(shape)
        seed = zlib.crc32(f"{site[1:]} {self._number_for_seed(site, number)}".encode())
        self._log.in_training |= not orders_samples and bool(self._recording.steps or self.scope)
        wholes = self._whole.get(site, [])
        is_a_share = site in self._controls.sites_per_sample or (
            number < len(wholes) and math.prod(shape) < math.prod(wholes[number])
        )
        if is_a_share and not orders_samples and site.with_gradients:
            self.note_own_noise(f"{function} at {own_location()}", [self._stream_of(function)])
        if function == "dropout":
            # Layers reorder their rows in too many ways, and equal masks hide nothing.
            last = len(shape) - 1
            return Draw(seed, tuple(n if 0 < dim == last else 1 for dim, n in enumerate(shape)))
        if site in self._controls.sites_per_sample or number >= len(wholes):
            return Draw(seed, shape, kept={})
        kept = self._kept(wholes[number], shape)
        if kept is None or (kept and rigid):
            place = f"{function} at {current_location()}"
            self._log.uncontrolled = (
                self._log.uncontrolled or f"each rank draws on its own: {place}"
            )
            return Draw(seed, shape, kept={})
        self._log.were_cut |= bool(kept)
        return Draw(seed, wholes[number], kept=kept)

    def note_own_noise(self, draw: str, streams: Iterable[object]) -> None:
        """Note the streams' states. No draw advances them, so equal states mean equal seeds."""
        if self._noted.get(draw) != len(self._recording.steps):
            self._noted[draw] = len(self._recording.steps)
            with unobserved():
                self._log.own_noise[draw] = tuple(map(stream_digest, streams))

    def _stream_of(self, function: str) -> object:
        library = function.rpartition(".")[0]
        return {"random": random, "numpy": sys.modules.get("numpy.random")}.get(
            library, self.generator
        )

    def _number_for_seed(self, site: DrawSite, number: int) -> int:
        if site not in self._controls.sites_per_sample:
            return number
        key = (len(self._recording.steps), site)
        self._in_step[key] += 1
        return number if self._in_step[key] > MOST_DRAWS else 0

    def _kept(self, whole: tuple[int, ...], own: tuple[int, ...]) -> dict[int, list[int]] | None:
        """Return this rank's indexes into the whole draw, for each dim that is shorter.

        The first dim that fits is the batch's. Any other is shorter by its padding.
        """
        kept: dict[int, list[int]] = {}
        has_rows = False
        for dim, (total, size) in enumerate(zip(whole, own)):
            if size > total or (total and not size):
                return None
            if size < total:
                rows = None if has_rows else self._rows(total, size)
                has_rows |= rows is not None
                kept[dim] = rows or list(range(size))
        return kept if has_rows or not kept else None

    def _rows(self, total: int, size: int) -> list[int] | None:
        """Return this rank's rows. A sample may have several, as when its tokens are flattened."""
        for width in (width for width in range(1, size + 1) if not total % width):
            count, rank, ranks = total // width, self._rank, self._ranks
            if self._controls.interleaved:
                samples = range(rank, count, ranks)
            else:
                samples = range(-(-count * rank // ranks), -(-count * (rank + 1) // ranks))
            if len(samples) * width == size:
                return [sample * width + row for sample in samples for row in range(width)]
        return None
