"""What forward, its helpers and its children do with an argument that may be no tensor."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Module, Site
from dpfix.analysis.graph.aliases import alias_uses
from dpfix.analysis.graph.calls import parameter_for
from dpfix.analysis.libraries.registry import signature_of
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.queries.batches.argument_sources import unconverted

_MAX_HOPS = 4


@dataclass(frozen=True, slots=True)
class Use:
    """An expression that stands for the argument."""

    path: Summary
    file: File
    mention: syntax.Mention

    @property
    def site(self) -> Site:
        return Site(self.file, self.mention.node, self.file.enclosing(self.mention.parents))

    @property
    def call(self) -> ast.Call | None:
        """The call that it is passed to."""
        *_, outer, parent = self.mention.parents
        call = outer if isinstance(parent, ast.keyword) else parent
        return call if isinstance(call, ast.Call) and not self.mention.call else None

    @property
    def passed_to(self) -> str:
        return syntax.last_name(self.call.func) if self.call else ""

    @property
    def field(self) -> str:
        """`text` for `batch.text`, but not for `batch.text()` or `batch.text = ...`."""
        if not isinstance(parent := self.mention.parent, ast.Attribute):
            return ""
        read = self.mention.outward()
        return "" if read.call or read.is_store else parent.attr

    @property
    def index(self) -> ast.expr | None:
        """`i` for `lengths[i]`."""
        parent = self.mention.parent
        is_indexed = isinstance(parent, ast.Subscript) and parent.value is self.mention.node
        return parent.slice if isinstance(parent, ast.Subscript) and is_indexed else None

    def outward(self) -> "Use":
        return Use(self.path, self.file, self.mention.outward())

    def events_at(self, node: ast.AST | None, *names: str) -> list[Event]:
        return [event for event in self.path.facts.of(*names) if event.site.node is node]


def parameter_uses(path: Summary, name: str) -> list[Use]:
    """Find a parameter's uses in forward's own code."""
    mentions = path.entry.file.mentions(name, path.entry.node)
    return [Use(path, path.entry.file, m) for m in mentions if isinstance(m.node, ast.Name)]


def argument_uses(program: Program, path: Summary, name: str) -> list[Use]:
    """Where a parameter ends up, through local names, helpers and children."""
    return list(_follow_all(program, parameter_uses(path, name), _MAX_HOPS))


def part_uses(program: Program, uses: list[Use], key: object) -> list[Use]:
    """Where `batch[key]` or `batch.key` ends up."""
    parts = (u.outward() for u in uses if key in (u.field, syntax.literal(u.index, ...)))
    return [end for part in parts for end in _follow(program, part, _MAX_HOPS)]


def _follow_all(program: Program, uses: list[Use], hops: int) -> Iterator[Use]:
    """Follow a name's uses up to the store that gives it another meaning."""
    store = next((use for use in uses if _is_replaced(use.mention)), None)
    for use in uses:
        if store is None or use.mention.node.lineno <= (store.mention.statement.end_lineno or 0):
            yield from _follow(program, use, hops)


def _is_replaced(name: syntax.Mention) -> bool:
    """Whether a use gives a name another meaning, unlike `x = x.to(device)`."""
    value = getattr(name.parent, "value", None)
    return name.is_store and not (value and syntax.same_code(unconverted(value), name.node))


def _follow(program: Program, use: Use, hops: int) -> Iterator[Use]:
    further = _handed_on(program, use) if hops and not use.mention.is_store else None
    yield from [use] if further is None else _follow_all(program, further, hops - 1)


def _handed_on(program: Program, use: Use) -> list[Use] | None:
    children = use.events_at(use.call, Happening.MODULE_CALL) if use.call else []
    classes = dict.fromkeys(e.receiver.cls for e in children if type(e.receiver) is Module)
    if not classes:
        found = alias_uses(program, use.file, use.mention)
        return None if found is None else [Use(use.path, file, mention) for file, mention in found]
    uses = []
    for cls in classes:
        path = program.forward(cls) if cls else None
        name = path and use.call and parameter_for(use.call, path.entry, use.mention.node)
        if not (path and name):
            return None
        uses += parameter_uses(path, name)
    return uses


def library_takes_none(file: File, call: ast.Call, argument: ast.expr) -> bool:
    """Whether torch accepts None for an argument, as for `bias` in `F.linear`."""
    signature = signature_of(file.dotted(call.func))
    given = dict(zip(signature.positional, call.args, strict=False))
    given.update((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg)
    return any(signature.marks.get(name) == "?" for name in given if given[name] is argument)
