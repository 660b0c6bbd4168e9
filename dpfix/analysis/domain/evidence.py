"""What the uses of a value of unknown kind prove about it."""

from __future__ import annotations

from dpfix.analysis.domain.base import Branch as Branch
from dpfix.analysis.domain.base import Site


class Coverage:
    """The branches on which something holds."""

    __slots__ = ("_branches",)

    def __init__(self) -> None:
        self._branches: set[Branch] = set()

    def add(self, branch: Branch) -> None:
        self._branches.add(branch)
        if branch:
            test, outcome = branch[-1]
            if (*branch[:-1], (test, not outcome)) in self._branches:
                self.add(branch[:-1])

    def covers(self, branch: Branch) -> bool:
        return any(passes_through(branch, known) for known in self._branches)

    def __bool__(self) -> bool:
        return bool(self._branches)


class Subject:
    """A forward argument, a part of one, or the result of code that cannot be read.

    Evidence may come after the place that needs it, so ask only once the run is over.
    """

    __slots__ = (
        "all_of",
        "any_of",
        "array_like",
        "fields",
        "from_caller",
        "has_methods",
        "has_parts",
        "holds_text",
        "in_arithmetic",
        "is_number",
        "is_unbatched",
        "iterated",
        "name",
        "on_device",
        "padded_at",
        "position",
        "stays_behind",
        "tensor_on",
    )

    def __init__(
        self,
        name: str = "",
        position: int | None = None,
        any_of: tuple[Subject, ...] = (),
        all_of: tuple[Subject, ...] = (),
    ) -> None:
        self.name = name
        self.position = position
        self.from_caller = position is not None
        """It is an argument, or a part of one."""
        self.any_of = any_of
        self.all_of = all_of
        self.tensor_on = Coverage()
        self.array_like = False
        self.in_arithmetic = False
        self.is_number = False
        self.on_device = False
        """It meets a weight, or something that was moved to the model's device."""
        self.stays_behind = False
        """Forward moves it or reads it on the host, so callers may pass a CPU tensor."""
        self.has_methods = False
        """Forward calls a method that tensors lack."""
        self.has_parts = False
        """Forward indexes, unpacks or iterates over it."""
        self.holds_text = False
        self.is_unbatched = False
        """It is used as an attention mask or an adjacency matrix, which have no batch dim."""
        self.padded_at: Site | None = None
        """As a tensor's dim 0: where its rows were padded to the longest in this replica."""
        self.iterated: Site | None = None
        self.fields: dict[str, tuple[Subject, Site]] = {}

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
    """Whether every path to `branch` also takes `outer`."""
    return branch[: len(outer)] == outer
