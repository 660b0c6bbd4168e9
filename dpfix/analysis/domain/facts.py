"""What a run of the interpreter records. Rules are questions about these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from dpfix.analysis.domain.conditions import TestValues
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.strays import Move, Origin, StaleUse, Write
from dpfix.analysis.domain.values import Site, Value
from dpfix.analysis.project.scopes import Function

Kind = TypeVar("Kind", bound=Value)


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
        """The events with these names, such as `"torch.cat"` or `Happening.WRAPPED_CALL`."""
        return [event for name in names for event in self.events.get(name, ())]

    def receivers(self, kind: type[Kind], name: str) -> list[tuple[Site, Kind]]:
        """Where an event happened to a value of one kind, and that value."""
        return [(e.site, e.receiver) for e in self.of(name) if isinstance(e.receiver, kind)]

    def has(self, *names: str) -> bool:
        return not self.events.keys().isdisjoint(names)
