"""The numbers that a run leaves behind, to be compared with another run's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Union


@dataclass(frozen=True)
class Sketch:
    """A tensor in a few numbers. Two sketches lie about as far apart as their tensors do."""

    shape: tuple[int, ...]
    values: Sequence[float]
    """The elements of a small tensor, or weighted sums that cover all those of a larger one."""
    non_finite: int = 0

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> float:
        return math.hypot(*self.values)

    def distance(self, other: Sketch) -> float:
        if len(self.values) != len(other.values) or self.non_finite != other.non_finite:
            return math.inf
        return math.dist(self.values, other.values)


@dataclass(frozen=True)
class Output:
    whole: Sketch
    merged: dict[str, Sketch]
    """The "mean" and the "sum" of the replicas' parts, if they all have one shape."""


Contents = dict[str, Union[Sketch, str]]  # noqa: UP007 (the user's Python may be 3.9)
"""What an attribute holds, by the path within it, which is "" for a tensor or a number."""
StateUse = Literal["saved", "next call", "caller"]
"""Who sees what forward left in an attribute: a checkpoint, forward itself, or other code."""


@dataclass(frozen=True)
class Change:
    before: Contents
    after: Contents


@dataclass
class DrawSummary:
    """The random draws of one kind that one replica made in one call."""

    count: int = 0
    sizes: dict[int, set[int]] = field(default_factory=dict)
    """The sizes that each dim had."""
    rigid_at: str | None = None
    """The line of a draw, such as a permutation, that cannot be the same for every row."""


AUGMENTATION = "the augmentation of "


class DrawSite(NamedTuple):
    """A line that draws random numbers, identified by its text because a patch moves it."""

    file: str
    function: str
    kind: str
    with_gradients: bool
    text: str


@dataclass
class DrawLog:
    """The random draws of a whole run, for a comparison of ranks."""

    shapes: dict[DrawSite, list[tuple[int, ...]]] = field(default_factory=dict)
    in_training: bool = False
    """There are draws, apart from those that order a loader's samples."""
    were_cut: bool = False
    """This rank took its rows from a draw for the whole batch."""
    uncontrolled: str = ""
    """The first draw that could not be made independent of the split."""
    own_noise: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each draw that covers only this rank's samples, the states of the streams behind it."""


@dataclass(frozen=True)
class Operation:
    """One torch call in forward. Its sums add up over the GPUs, whichever dim is the batch."""

    layer: str
    name: str
    location: str
    elements: int
    total: float
    squares: float


@dataclass
class CallRecord:
    model: str
    step: int
    """The step that the call belongs to: one more than the backward passes before it."""
    dim: int
    key: str = ""
    """The same for the same call in another run."""
    rows: tuple[int, ...] = ()
    """What each GPU got, or 0 where there was no tensor to count."""
    custom: bool = False
    """The wrapper is a subclass, which may split and gather in its own way."""
    trained: bool = False
    """A backward pass went through it."""
    outputs: dict[str, Output] = field(default_factory=dict)
    changed: dict[str, Change] = field(default_factory=dict)
    """The model's attributes that are not as they were before the call."""
    changed_in_replica: dict[str, Change] = field(default_factory=dict)
    draws: dict[int, dict[str, DrawSummary]] = field(default_factory=dict)
    """By replica, and then by kind."""
    batch_norms: set[str] = field(default_factory=set)
    instance_norms: set[str] = field(default_factory=set)
    """The instance norms that keep running statistics."""
    scalars_read: list[float] = field(default_factory=list)
    """The first numbers that the script then read from tensors, as with `item()`."""
    trace: dict[int, list[Operation]] = field(default_factory=dict)
    """The operations of the one call that a job asks to trace, by replica."""


@dataclass
class UpdateRecord:
    """The settings and gradients of an optimizer step. Its result would magnify rounding."""

    settings: dict[str, str]
    gradients: dict[str, Sketch | None]


@dataclass
class StepRecord:
    """A backward pass, and the optimizer steps that followed it."""

    loss: float
    location: str
    gradients: dict[str, Sketch | None]
    terms: float
    """The size of what the models' outputs add to the loss, before any of it cancels."""
    updates: list[UpdateRecord] = field(default_factory=list)


@dataclass
class Recording:
    calls: list[CallRecord] = field(default_factory=list)
    steps: list[StepRecord] = field(default_factory=list)
    state_uses: dict[str, StateUse] = field(default_factory=dict)
    parameters: dict[str, Sketch] = field(default_factory=dict)
    """The first values of the parameters that are registered, or that an optimizer holds."""
    held_back: list[str] = field(default_factory=list)
    """Parameters that the reference does not train, and so neither did this run."""
    by_step: bool = False
    """Its steps count whether or not they call a model."""
    half_precision: bool = False
    asked_for_autocast: bool = False
    trains_past_wrapper: bool = False
    draws: DrawLog = field(default_factory=DrawLog)
    trace: list[Operation] = field(default_factory=list)
    """The operations of the one step that a job asks to trace."""

    @property
    def is_empty(self) -> bool:
        return not (self.calls or self.trains_past_wrapper or (self.by_step and self.steps))
