"""Follows a value back through variables, parameters, imports, attributes and calls."""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from dpfix.analysis.domain.values import UNKNOWN, External, Namespace, Site, Value
from dpfix.analysis.graph import variables
from dpfix.analysis.graph.calls import given_for
from dpfix.analysis.graph.variables import Edge, Link
from dpfix.analysis.interpreter.frame import Analysis
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function

_MOST_IMPORTS = 3


@dataclass(slots=True)
class Sources:
    """The edges that lead back from one expression."""

    edges: list[Edge] = field(default_factory=list)
    is_open: bool = False
    """It may also be set where that cannot be read."""
    is_launched: bool = False
    """It is a parameter that a launcher, or a caller out of sight, supplies."""

    @property
    def same(self) -> list[Site]:
        """The expressions that it may be."""
        return [edge.source for edge in self.edges if edge.link is Link.SAME]

    @property
    def all(self) -> list[Site]:
        """Those, and the ones that it is a part or a member of."""
        return [edge.source for edge in self.edges]


class ValueGraph:
    """By itself it knows only the calls by which a site was reached.

    A subclass stands for a whole program, and adds its calls and the stores to its attributes.
    """

    def __init__(self, program: Analysis) -> None:
        self.program = program
        self._sources: dict[tuple[ast.AST, Site | None], Sources] = {}

    def calls_to(self, function: Function, caller: Site | None) -> list[Site]:
        """Return the calls that may have entered a function. `caller` is one, if that is known."""
        return [caller] if caller else []

    def callees(self, site: Site, call: ast.Call) -> list[Function]:
        """Return the project's functions that a call may enter."""
        return []

    def mentions(self, name: str) -> Iterable[tuple[Site, syntax.Mention]]:
        """Yield each place in the program that may store to an attribute of this name."""
        return ()

    def methods_named(self, name: str) -> Iterable[Function]:
        return ()

    def sources(self, site: Site) -> Sources:
        """Return where a name, an attribute or a call gets its value. Other nodes have no edges."""
        node = site.node
        if (node, site.caller) not in self._sources:
            found = self._sources[node, site.caller] = Sources()
            if isinstance(node, ast.Name):
                self._of_name(site, node.id, found)
            elif isinstance(node, ast.Attribute):
                self._of_attribute(site, node, found)
            elif isinstance(node, ast.Call):
                found.edges += (e for f in self.callees(site, node) for e in _results_of(f))
            is_derived = any(edge.link is not Link.SAME for edge in found.edges)
            found.is_open |= is_derived or not (found.edges or found.is_launched)
        return self._sources[node, site.caller]

    def stored_in(self, site: Site) -> list[Site]:
        """Return what the program may assign to a name or an attribute, or pass for it."""
        is_a_holder = isinstance(site.node, ast.Name | ast.Attribute)
        return self.sources(site).all if is_a_holder else []

    def origins(self, site: Site) -> list[Site]:
        """Return the expressions that a variable's or an attribute's value started as."""
        steps = history(site, self.stored_in)
        return [step for step in steps if not self.stored_in(step)] or [site]

    def library_name(self, site: Site, node: ast.expr) -> str:
        """Return a name such as `torch.distributed.get_rank`, also through other files."""
        value = self.declared(site, node)
        return value.name if type(value) is External else ""

    def declared(self, site: Site, node: ast.expr) -> Value:
        """Evaluate a dotted name that starts with an import, a function, a class or a builtin."""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name) or variables.scope_of(site.function, root.id):
            return UNKNOWN
        bindings = site.file.bindings.get(root.id, [])
        if any(isinstance(binding.statement, ast.Assign | ast.AnnAssign) for binding in bindings):
            return UNKNOWN
        return self.program.top_level(site.file).eval(node)

    def add_arguments(self, home: Site, function: Function, name: str, found: Sources) -> None:
        """Add what the callers pass for a parameter."""
        calls = self.calls_to(function, home.caller)
        found.is_launched = found.is_open = not calls
        for call in calls:
            given = given_for(call.node, function, name)
            if isinstance(given, ast.Starred):
                found.edges.append(Edge(call.at(given.value), Link.PART))
            elif given:
                found.edges.append(Edge(call.at(given)))
            elif default := function.defaults.get(name):
                found.edges.append(Edge(Site(function.file, default)))

    def _of_name(self, site: Site, name: str, found: Sources) -> None:
        reached = variables.reaching(site)
        found.edges += reached.edges
        if reached.is_from_outside:
            if (function := reached.scope.function) is None:
                found.edges += self._imported(site.file, name, _MOST_IMPORTS)
            elif name in function.parameter_set:
                self.add_arguments(reached.scope, function, name, found)

    def _imported(self, file: File, name: str, hops: int) -> Iterator[Edge]:
        imports = [(b.statement, b.alias.name) for b in file.bindings.get(name, []) if b.alias]
        for statement, original in [*imports, *((star, name) for star in file.star_imports)]:
            if hops and isinstance(statement, ast.ImportFrom):
                module, level = statement.module or "", statement.level
                path = self.program.imports.resolve(file.path, module, level)
                if path and (origin := self.program.file(path)):
                    yield from self._of_global(origin, original, hops - 1)

    def _of_global(self, file: File, name: str, hops: int) -> Iterator[Edge]:
        for store in variables.stores_of(file, None, name):
            yield from variables.edges_of(Site(file, store.node), [store])
        yield from self._imported(file, name, hops)

    def _of_attribute(self, site: Site, node: ast.Attribute, found: Sources) -> None:
        owner = self.declared(site, node.value)
        if type(owner) is Namespace:
            file = self.program.file(owner.path)
            found.edges += self._of_global(file, node.attr, _MOST_IMPORTS) if file else ()
            return
        cls = site.function.owner if site.function and syntax.is_self(node.value) else None
        found.is_open = cls is None
        for store, use in self.mentions(node.attr) if type(owner) is not External else ():
            other = store.function.owner if store.function and use.is_own else None
            is_a_field = use.receiver or any(isinstance(p, ast.ClassDef) for p in use.parents[-2:])
            if is_a_field and variables.is_an_assignment(use):
                if not (cls and other) or are_related(self.program, cls, other):
                    found.edges += variables.edges_of(store, [use])
        properties = (method for method in self.methods_named(node.attr) if method.is_property)
        found.edges += (edge for method in properties for edge in _results_of(method))


def history(start: Site, inputs: Callable[[Site], Iterable[Site]]) -> Iterator[Site]:
    """Yield a site and all that `inputs` leads to from it, each once, the nearest first."""
    queue, seen = [start], {(start.node, start.caller)}
    for site in queue:
        yield site
        for source in inputs(site):
            if (source.node, source.caller) not in seen:
                seen.add((source.node, source.caller))
                queue.append(source)


def operands(site: Site) -> list[Site]:
    """Return an expression's own parts. Those of a call are its receiver and its arguments."""
    node = site.node
    parts = [getattr(p, "value", p) if isinstance(p, ast.keyword) else p for p in _parts(node)]
    if isinstance(node, ast.Call):
        parts[0] = node.func.value if isinstance(node.func, ast.Attribute) else None
    return [site.at(part) for part in parts if isinstance(part, ast.expr)]


def are_related(program: Analysis, first: Class, second: Class) -> bool:
    """Tell whether one of two classes extends the other."""
    return first in program.lineage(second).classes or second in program.lineage(first).classes


def _parts(node: ast.AST) -> Iterator[object]:
    for child in ast.iter_child_nodes(node):
        yield from (child.iter, *child.ifs) if isinstance(child, ast.comprehension) else (child,)


def _results_of(function: Function) -> Iterator[Edge]:
    body = function.node.body
    returns = (node for node in syntax.statements(function.node) if isinstance(node, ast.Return))
    results = [body] if isinstance(body, ast.expr) else [r.value for r in returns if r.value]
    return (Edge(Site(function.file, result, function)) for result in results)
