"""What a run of the interpreter records. Rules are questions about these."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from dpfix.analysis.domain.conditions import TestValues
from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.values import (
    Attribute,
    Module,
    Move,
    Origin,
    Place,
    Site,
    Value,
    tensors_in,
)
from dpfix.analysis.project.scopes import Class, Function

Kind = TypeVar("Kind", bound=Value)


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
class Facts:
    events: dict[str, list[Event]] = field(default_factory=dict)
    """By name. Read them with `of`."""
    calls: dict[Function, list[dict[str, Value]]] = field(default_factory=dict)
    """The arguments of each call to the project's own code, by parameter name."""
    entered: dict[Function, int] = field(default_factory=dict)
    """The functions that ran, with the number of attribute assignments made before."""
    names: dict[str, Value] = field(default_factory=dict)
    tests: TestValues = field(default_factory=dict)
    """The value of each test, and of each of its parts."""

    # On the forward path only.
    arguments: dict[str, Subject] = field(default_factory=dict)
    returns: list[tuple[Site, Value]] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    stale_uses: list[StaleUse] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    weight_uses: int = 0

    def add(self, event: Event) -> None:
        if event.name in self.events:
            self.events[event.name].append(event)
        else:
            self.events[event.name] = [event]

    def of(self, *names: str) -> list[Event]:
        """Return the events with these names, such as `"torch.cat"` or `Happening.WRAPPED_CALL`."""
        found: list[Event] = []
        for name in names:
            found += self.events.get(name, ())
        return found

    def receivers(self, kind: type[Kind], name: str) -> list[tuple[Site, Kind]]:
        """Return the site and receiver of each event of this name whose receiver is a `kind`."""
        return [(e.site, e.receiver) for e in self.of(name) if isinstance(e.receiver, kind)]

    def has(self, *names: str) -> bool:
        return not self.events.keys().isdisjoint(names)


@dataclass(slots=True, eq=False)
class Blueprint:
    """What a module's constructor builds."""

    module: Module
    facts: Facts


@dataclass(eq=False)
class Summary:
    """What a module's forward path does in a replica."""

    cls: Class
    entry: Function
    facts: Facts
    result: Value
    uses_weights: bool

    @cached_property
    def children(self) -> list[Class]:
        """The project's modules that it calls."""
        return [m.cls for _, m in self.facts.receivers(Module, Happening.MODULE_CALL) if m.cls]
