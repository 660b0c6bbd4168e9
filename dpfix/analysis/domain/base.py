"""What the rest of the domain builds on: a place in the code, and the base class of values."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpfix.analysis.project.scopes import File, Function
from dpfix.analysis.project.syntax import Located

Branch = tuple[tuple[ast.AST, bool], ...]
"""The tests passed on the way to a statement, each with its outcome."""


@dataclass(slots=True, eq=False)
class Site:
    """A node, as one path through the program reaches it."""

    file: File
    node: Located
    function: Function | None = None
    branch: Branch = ()
    caller: Site | None = None
    names: dict[str, Value] = field(default_factory=dict)
    """The local names that are certainly bound here. Filled only where a fix may need them."""

    def at(self, node: Located) -> Site:
        return Site(self.file, node, self.function, self.branch, self.caller, self.names)

    @property
    def order(self) -> list[tuple[int | None, int | None]]:
        """Sorts the sites of one run as they are passed, loops aside."""
        chain = reversed([self, *self.callers()])
        return [(step.node.end_lineno, step.node.end_col_offset) for step in chain]

    def callers(self) -> Iterator[Site]:
        site = self.caller
        while site:
            yield site
            site = site.caller


class Value:
    __slots__ = ()


UNKNOWN = Value()
