"""What a forward path does with things that do not follow the replica."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal

from dpfix.analysis.domain.values import (
    Attribute,
    Device,
    Module,
    Place,
    Site,
    Tensor,
    Value,
    tensors_in,
)
from dpfix.analysis.project.scopes import Function

Need = Literal["tensor", "required", "optional", "written", "returned"]
"""What an operation asks of an operand: a `tensor`, anything but None (`required`), or anything.
A `written` one is changed in place."""


@dataclass(slots=True, eq=False)
class Origin:
    """Where a tensor that does not follow the replica enters the forward path."""

    kind: Literal["factory", "created", "sent", "held", "layer"]
    """A factory accepts `device=`; `sent` is an explicit `.cpu()`; `held` outlives the call."""
    site: Site
    place: Place
    attribute: Attribute | None = None
    end: ast.expr | None = None
    """The expression that a move can follow: the end of a chain such as `.normal_()`."""
    meetings: list[Meeting] = field(default_factory=list)
    peers: list[Origin] = field(default_factory=list)
    """Other strays that it is combined with. They have to move together."""
    host_uses: list[Site] = field(default_factory=list)
    writes: list[Site] = field(default_factory=list)
    exits: list[tuple[Site, Value]] = field(default_factory=list)
    prefers_cpu: bool = False
    """It feeds a random draw, or code that cannot be read."""
    moved: bool = False
    certain: bool = True


@dataclass(slots=True, eq=False)
class Meeting:
    """An operation that needs a stray operand on the replica's device."""

    operation: Site
    operand: Site
    value: Value
    partners: list[tuple[ast.expr, Tensor]]
    kind: Need
    with_weights: bool = False
    entry: Meeting | None = None
    """The same value where it is handed to the helper in which this operation stands."""


@dataclass(slots=True, eq=False)
class Move:
    """A tensor put on a device that does not come from the replica."""

    site: Site
    form: Literal["argument", "cuda", "allocation"]
    device: Device
    device_node: ast.expr | None
    moved: Value | None = None
    end: ast.expr | None = None
    exits: list[tuple[Site, Value]] = field(default_factory=list)
    used_in: list[Function | None] = field(default_factory=list)
    superseded: bool = False
    inspected: bool = False
    """A helper compares the device, so it has to keep its type."""


@dataclass(slots=True, eq=False)
class StaleUse:
    site: Site
    attribute: Attribute
    value: Value
    looked_up: bool = False


@dataclass(slots=True, eq=False)
class Write:
    """An attribute assigned on the forward path."""

    site: Site
    owner: Module
    name: str
    value: Value

    @property
    def is_state(self) -> bool:
        """Whether the value is computed from this call's data, and so is more than a cache."""
        tensors = tensors_in(self.value)
        return any(not (t.origins or t.made) and t.place is not Place.UNKNOWN for t in tensors)
