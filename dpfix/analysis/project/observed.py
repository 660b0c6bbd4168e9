"""A run's observations, matched with the nodes of each version of a file."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from dpfix.observations import (
    Definition,
    Observations,
    Seen,
    Spot,
    StrayOperand,
    expressions_in,
    spots_in,
)
from dpfix.source.files import SourceFile

SeenValues = dict[tuple[ast.AST, bool], list[Seen]]
"""By node, and whether it ran in a replica."""


class Observed:
    """What `verify --repair` saw when it ran the code. Without that, it is empty."""

    def __init__(self, observations: Observations | None = None) -> None:
        observations = observations or Observations()
        self.forwards = dict(sorted(observations.forwards))
        self.wrapped = sorted(observations.wrapped)
        self.time_major = sorted(observations.time_major)
        self.ranks = observations.ranks
        self._strays = sorted(observations.strays)
        self._values: dict[tuple[Spot, bool], list[Seen]] = defaultdict(list)
        self.imports: dict[Path, set[Path]] = defaultdict(set)
        """The files whose code each file got hold of, as through a registry."""
        self.files_with_wrappers: set[Path] = set()
        for spot, in_replica, seen in sorted(observations.values):
            self._values[spot, in_replica].append(seen)
            if seen.kind == "wrapper":
                self.files_with_wrappers.add(Path(spot.path))
            self.imports[Path(spot.path)].update(Path(d.path) for d in _code_in(seen) if d.path)

    def values_in(self, source: SourceFile) -> SeenValues:
        if source.path not in self.imports:
            return {}
        return {
            (node, in_replica): self._values[spot, in_replica]
            for node, spot in spots_in(str(source.path), source.tree).items()
            for in_replica in (False, True)
            if (spot, in_replica) in self._values
        }

    def strays_in(self, source: SourceFile) -> Iterator[tuple[ast.expr, StrayOperand]]:
        """Yield the operands that a run saw on the wrong device, in unedited statements."""
        strays = [stray for stray in self._strays if stray.holder.path == str(source.path)]
        for node, spot in spots_in(str(source.path), source.tree).items() if strays else ():
            yield from ((expressions_in(node)[s.position], s) for s in strays if s.holder == spot)


def _code_in(seen: Seen) -> Iterator[Definition]:
    if seen.kind != "object":
        yield seen.definition
        for _, member in seen.members:
            yield from _code_in(member)
