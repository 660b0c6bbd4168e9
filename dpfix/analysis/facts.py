"""What a run of the interpreter records. Rules are questions about these."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Literal

from dpfix.analysis.evidence import Subject
from dpfix.analysis.scopes import Function
from dpfix.analysis.values import (
    Attribute,
    Device,
    Module,
    Place,
    Routine,
    Site,
    Tensor,
    Value,
    Wrapper,
    tensors_in,
)

Operand = tuple[ast.expr, Value]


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
    kind: Literal["required", "optional", "written", "returned"]
    """`required` operands cannot be None; `written` ones are changed in place."""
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


@dataclass(slots=True, eq=False)
class Packing:
    site: Site
    padded: Operand | None
    lengths: Operand | None
    batch_first: object


@dataclass(slots=True, eq=False)
class Recurrence:
    site: Site
    batch_first: object
    sequence: Value
    state: Value | None


@dataclass(slots=True, eq=False)
class WrappedCall:
    site: Site
    wrapper: Wrapper
    arguments: list[tuple[str | int, ast.expr, Value]]


@dataclass(slots=True, eq=False)
class Facts:
    calls: dict[Function, list[dict[str, Value]]] = field(default_factory=dict)
    """The arguments of each call to the project's own code, by parameter name."""
    entered: dict[Function, int] = field(default_factory=dict)
    """The functions that ran, with the number of attribute assignments made before."""
    names: dict[str, Value] = field(default_factory=dict)

    # On the forward path.
    arguments: dict[str, Subject] = field(default_factory=dict)
    returns: list[tuple[Site, Value]] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    stale_uses: list[StaleUse] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    first_parameters: list[tuple[Site, Module]] = field(default_factory=list)
    layers_made: list[Module] = field(default_factory=list)
    conversions: list[tuple[Site, Tensor]] = field(default_factory=list)
    packings: list[Packing] = field(default_factory=list)
    unpackings: list[Site] = field(default_factory=list)
    recurrences: list[Recurrence] = field(default_factory=list)
    sizes: list[tuple[Site, Value]] = field(default_factory=list)
    """Shapes built from the whole batch's size, or from a shard's longest length."""
    buffer_stores: list[Site] = field(default_factory=list)
    shared_appends: list[Site] = field(default_factory=list)
    parameter_loops: list[Site] = field(default_factory=list)
    unbatched: list[Value] = field(default_factory=list)
    """Attention masks and adjacency matrices, which have no batch dim."""
    children: list[Module] = field(default_factory=list)
    calls_a_wrapper: bool = False
    """The module spreads its own work over the GPUs, and so is not replicated itself."""

    # Outside it.
    registered: list[tuple[Value, bool]] = field(default_factory=list)
    """What the module registers, and whether as a direct child."""
    moved_parameters: list[tuple[Site, Tensor, Device]] = field(default_factory=list)
    placements: list[tuple[Site, Module]] = field(default_factory=list)
    frozen: list[Site] = field(default_factory=list)
    """Where layers were made that are then put in `eval()` or have their gradients turned off."""
    preset: list[Site] = field(default_factory=list)
    """Where layers were made whose weights are then set by hand."""
    hooks: list[tuple[Site, Routine]] = field(default_factory=list)
    patches: list[tuple[Site, Module | None]] = field(default_factory=list)
    """Where an instance's `forward` is replaced from outside, and the instance if it is known."""
    wraps: list[Wrapper] = field(default_factory=list)
    wrapped_calls: list[WrappedCall] = field(default_factory=list)
    bare_calls: list[tuple[Site, Module]] = field(default_factory=list)
    wrapper_reads: list[tuple[Site, Value]] = field(default_factory=list)
    wrapper_writes: list[tuple[Site, Value, str]] = field(default_factory=list)
    double_unwraps: list[Site] = field(default_factory=list)
    unwraps: list[tuple[Site, Wrapper]] = field(default_factory=list)
    saves: list[tuple[Site, Value]] = field(default_factory=list)
    loads: list[tuple[Site, Value, Value]] = field(default_factory=list)
    """Each `load_state_dict`, with its receiver and its argument."""
    backwards: list[tuple[Site, Tensor]] = field(default_factory=list)

    @property
    def has_suspects(self) -> bool:
        """Whether a forward path does anything that a rule might report."""
        found = (
            self.moves,
            self.stale_uses,
            self.first_parameters,
            self.conversions,
            self.packings,
            self.unpackings,
        )
        return any(found) or any(origin.meetings for origin in self.origins)
