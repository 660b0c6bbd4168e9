"""What the uses of a value of unknown kind prove about it."""

from __future__ import annotations

from dataclasses import dataclass, field

from dpfix.analysis.domain.base import Branch, Site


class Coverage:
    """The branches on which something holds."""

    __slots__ = ("_branches",)

    def __init__(self) -> None:
        self._branches: tuple[Branch, ...] = ()  # Most stay empty, and a set is large.

    def add(self, branch: Branch) -> None:
        if branch in self._branches:
            return
        self._branches += (branch,)
        if branch:
            test, outcome = branch[-1]
            if (*branch[:-1], (test, not outcome)) in self._branches:
                self.add(branch[:-1])

    def covers(self, branch: Branch) -> bool:
        return any(passes_through(branch, known) for known in self._branches)

    def __bool__(self) -> bool:
        return bool(self._branches)


@dataclass(slots=True, eq=False, repr=False)
class Subject:
    """A forward argument, a part of one, or the result of code that cannot be read.

    Evidence may come after the place that needs it, so ask only once the run is over.
    """

    name: str = ""
    position: int | None = None
    any_of: tuple[Subject, ...] = ()
    """It is a tensor if one of these is."""
    all_of: tuple[Subject, ...] = ()
    """It is a tensor if all of these are."""
    from_caller: bool = False
    """It is an argument, or a part of one."""
    tensor_on: Coverage = field(default_factory=Coverage)
    array_like: bool = False
    in_arithmetic: bool = False
    is_number: bool = False
    on_device: bool = False
    """It meets a weight, or something that was moved to the model's device."""
    stays_behind: bool = False
    """Forward moves it or reads it on the host, so callers may pass a CPU tensor."""
    has_methods: bool = False
    """Forward calls a method that tensors lack."""
    has_parts: bool = False
    """Forward indexes, unpacks or iterates over it."""
    holds_text: bool = False
    is_unbatched: bool = False
    """It is used as an attention mask or an adjacency matrix, which have no batch dim."""
    padded_at: Site | None = None
    """As a tensor's dim 0: where its rows were padded to the longest in this replica."""
    iterated: Site | None = None
    fields: dict[str, tuple[Subject, Site]] = field(default_factory=dict)

    def is_tensor(self, branch: Branch, seen: dict[Subject, bool] | None = None) -> bool:
        if self.tensor_on.covers(branch):
            return True
        seen = {} if seen is None else seen
        if self not in seen:
            seen[self] = False
            seen[self] = any(part.is_tensor(branch, seen) for part in self.any_of) or (
                bool(self.all_of) and all(part.is_tensor(branch, seen) for part in self.all_of)
            )
        return seen[self]

    def is_tensor_somewhere(self) -> bool:
        return bool(self.tensor_on) or self.is_tensor(())


def passes_through(branch: Branch, outer: Branch) -> bool:
    """Tell whether every path to `branch` also takes `outer`."""
    return branch[: len(outer)] == outer
