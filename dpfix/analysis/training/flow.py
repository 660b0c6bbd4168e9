"""Where a program's values come from, across its functions, attributes and files."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.training.code import Code

_MAX_DEPTH = 12
_SAME_OBJECT = {*torch_api.RETURNS_MODULE, "to", "cuda", "cpu"}
_LOOPS = (ast.For, ast.While)
_OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.comprehension)


class Flow:
    """A site's `caller` is the call through which its function was entered, if that is known."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._stores: dict[ast.AST, dict[str, list[ast.Name]]] = {}
        self._reached: dict[ast.Name, tuple[list[ast.Name], bool]] = {}
        self._inputs: dict[tuple[ast.AST, ...], list[Site]] = {}
        self._identities: dict[tuple[ast.AST, ast.AST | None], list[Site]] = {}

    def definitions(self, site: Site) -> list[Site]:
        """What a name, an attribute or a call of the project's stands for, one step back.

        For a loop's variable, and for `+=`, that is the name where it is assigned.
        """
        node = site.node
        if isinstance(node, ast.Call):
            return list(self._results(site, node))
        if not isinstance(getattr(node, "ctx", None), ast.Load):
            return []
        if isinstance(node, ast.Name):
            return self._of_name(site, node) or self._instances(site, node)
        if isinstance(node, ast.Attribute) and not site.file.dotted(node):
            stores = self._attribute_stores.get(node.attr, [])
            if syntax.is_self(node.value):
                stores = [s for s in stores if self._is_of_this_class(site, s)] or stores
            elif hints.looks_like_settings(syntax.last_name(node.value)):
                stores = [s for s in stores if not syntax.is_self(getattr(s.node, "value", node))]
            return [value for store in stores for value in self._stored(store)]
        return []

    def identities(self, site: Site) -> list[Site]:
        """The expressions that made the very object, through moves, wraps and choices."""
        key = (site.node, site.caller.node if site.caller else None)
        if key not in self._identities:
            self._identities[key] = []
            found = (s for s in _closure(site, self._same_object) if not self._same_object(s))
            self._identities[key] = list(found)
        return self._identities[key]

    def feeding(self, site: Site, stop: Callable[[Site], bool] = lambda site: False) -> list[Site]:
        """The expression, and all that goes into it up to where `stop` holds."""
        return list(_closure(site, lambda step: [] if stop(step) else self.inputs(step)))

    def is_fed_by(self, site: Site, nodes: set[ast.AST]) -> bool:
        return any(step.node in nodes for step in _closure(site, self.inputs))

    def inputs(self, site: Site) -> list[Site]:
        key = (site.node, *(step.node for step in site.callers()))
        if key not in self._inputs:
            self._inputs[key] = self._find_inputs(site)
        return self._inputs[key]

    def _find_inputs(self, site: Site) -> list[Site]:
        node, parent = site.node, self.code.parent(site.node)
        if isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(parent, ast.AugAssign):
                return [site.at(parent.value), *self.earlier(site)]
            loop = self.loop_of(site)
            return [site.at(loop.iter)] if loop else []
        if isinstance(node, ast.Call):
            if self.code.classes_named(site, node.func):
                return []  # What a model is built from is not in its results.
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            parts: list[ast.AST] = [*receiver, *node.args, *(k.value for k in node.keywords)]
        else:
            parts = [getattr(p, "iter", p) for p in ast.iter_child_nodes(node)]
        own = [site.at(part) for part in parts if isinstance(part, ast.expr)]
        return own + self.definitions(site) + self.added_to(site)

    def loop_of(self, variable: Site) -> ast.For | ast.comprehension | None:
        """The loop that assigns a name."""
        for parent in self.code.parents(variable.node):
            if not isinstance(parent, ast.Tuple | ast.List | ast.Starred):
                return parent if isinstance(parent, ast.For | ast.comprehension) else None
        return None

    def dict_looped_over(self, variable: Site) -> Site | None:
        """`losses`, for `value` in `for name, value in losses.items()`."""
        is_stored = isinstance(getattr(variable.node, "ctx", None), ast.Store)
        loop = self.loop_of(variable) if is_stored else None
        method = getattr(loop.iter, "func", None) if loop else None
        is_of_a_dict = isinstance(method, ast.Attribute) and method.attr in ("items", "values")
        return (
            variable.at(method.value)
            if isinstance(method, ast.Attribute) and is_of_a_dict
            else None
        )

    def dict_values(self, variable: Site) -> list[Site]:
        holder = self.dict_looped_over(variable)
        made = self.identities(holder) if holder else []
        written = [s.at(value) for s in made for value in _members(s.node)]
        return written + self.added_to(holder) if holder else []

    def earlier(self, target: Site) -> list[Site]:
        """What `+=` adds to."""
        node = target.node
        if isinstance(node, ast.Name):
            return [found for found in self._of_name(target, node) if found.node is not node]
        return []

    def modules(self, site: Site) -> list[Class]:
        """The project's classes of which an expression may be an instance."""
        made = ((s, s.node.func) for s in self.identities(site) if isinstance(s.node, ast.Call))
        return [cls for at, callee in made for cls in self.code.classes_named(at, callee)]

    def entered_by(self, site: Site, call: ast.Call) -> list[Function]:
        if functions := self.code.callees(site, call):
            return functions
        is_a_method = isinstance(call.func, ast.Attribute) and call.func.attr in torch_api.METHODS
        if is_a_method or site.file.dotted(call.func):
            return []
        entries = map(self.code.program.entry, self.modules(site.at(call.func)))
        held = (s for s in self.identities(site.at(call.func)) if s.node is not call.func)
        named = (self.code.functions_named(s, s.node) for s in held if isinstance(s.node, ast.expr))
        return list(dict.fromkeys([*filter(None, entries), *chain.from_iterable(named)]))

    def _same_object(self, site: Site) -> list[Site]:
        node = site.node
        if isinstance(node, ast.IfExp):
            return [site.at(node.body), site.at(node.orelse)]
        if isinstance(node, ast.Subscript):
            holders = ((s, s.node) for s in self.identities(site.at(node.value)))
            return [at.at(member) for at, holder in holders for member in _members(holder)]
        if isinstance(node, ast.Call):
            name = syntax.last_name(node.func)
            if isinstance(node.func, ast.Attribute) and name in _SAME_OBJECT:
                return [site.at(node.func.value)]
            if name in (*self.code.wrapper_names, "compile") and node.args:
                return [site.at(node.args[0])]
            if not self.code.callees(site, node):
                return []
        return self.definitions(site)

    def _results(self, site: Site, call: ast.Call) -> Iterator[Site]:
        running = [step.function for step in (site, *site.callers())]
        for function in self.entered_by(site, call) if len(running) < _MAX_DEPTH else ():
            if function not in running:
                for statement in syntax.statements(function.node):
                    if isinstance(statement, ast.Return) and statement.value:
                        if self.code.site(function.file, statement).function is function:
                            yield Site(function.file, statement.value, function, caller=site)

    def _of_name(self, site: Site, name: ast.Name) -> list[Site]:
        if name not in self._reached:
            self._reached[name] = self._reaching(name)
        stores, is_certain = self._reached[name]
        found = [value for store in stores for value in self._stored(site.at(store))]
        if is_certain or site.function is None:
            return found or self._imported(site, name.id)
        function: Function | None = site.function
        while function:
            if name.id in function.parameter_names:
                return found + self._passed(
                    site if function is site.function else None, function, name.id
                )
            if name.id in function.local_names and function is site.function and found:
                return found
            function = function.outer
            scope = function.node if function else site.file.source.tree
            if outer := self._stores_in(scope).get(name.id):
                at = (Site(site.file, store, function) for store in outer)
                return found + [value for store in at for value in self._stored(store)]
        return found or self._imported(site, name.id)

    def _instances(self, site: Site, name: ast.Name) -> list[Site]:
        """For `return self`: the object whose method was called."""
        method = getattr(site.caller.node, "func", None) if site.caller else None
        is_returned = syntax.is_self(name) and isinstance(self.code.parent(name), ast.Return)
        if site.caller and is_returned and isinstance(method, ast.Attribute):
            return [site.caller.at(method.value)]
        return []

    def _imported(self, site: Site, name: str) -> list[Site]:
        if not any(binding.alias for binding in site.file.bindings.get(name, ())):
            return []
        return [
            value
            for file in self.code.files
            for store in self._stores_in(file.source.tree).get(name, ())
            if file is not site.file
            for value in self._stored(Site(file, store))
        ]

    def _reaching(self, name: ast.Name) -> tuple[list[ast.Name], bool]:
        """The assignments in its function that may come last, and whether one certainly has."""
        found: list[ast.Name] = []
        child: ast.AST = name
        for parent in self.code.parents(name):
            for generator in getattr(parent, "generators", ()):
                own = self._stores_in(generator.target).get(name.id)
                if own and generator.iter not in (name, *self.code.parents(name)):
                    return [*found, *own], True
            blocks = (getattr(parent, part, None) for part in ("body", "orelse", "finalbody"))
            block = next((b for b in blocks if isinstance(b, list) and child in b), [])
            for statement in reversed(block[: block.index(child)] if block else []):
                is_apart = isinstance(statement, _OWN_SCOPES)
                own = [] if is_apart else self._stores_in(statement).get(name.id, [])
                found += own
                if own and isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                    return found, True
            heads = [getattr(parent, "target", None), *getattr(parent, "items", ())]
            for head in filter(None, heads) if block else ():
                if own := self._stores_in(head).get(name.id):
                    return [*found, *own], True
            if isinstance(parent, _LOOPS) and block:
                found += self._stores_in(parent).get(name.id, [])
            if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef):
                break
            child = parent
        return list(dict.fromkeys(found)), False

    def _stores_in(self, scope: ast.AST) -> dict[str, list[ast.Name]]:
        if scope not in self._stores:
            found = self._stores[scope] = defaultdict(list)
            waiting = [scope]
            while waiting:
                node = waiting.pop()
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    found[node.id].append(node)
                inner = ast.iter_child_nodes(node)
                waiting += (n for n in inner if not isinstance(n, _OWN_SCOPES))
        return self._stores[scope]

    def _stored(self, target: Site) -> list[Site]:
        """What is assigned to a target, or the target itself where no expression stands for it."""
        parent = self.code.parent(target.node)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return [target.at(parent.value)] if parent.value else []
        if isinstance(parent, ast.withitem):
            return [target.at(parent.context_expr)]
        statement = self.code.parent(parent) if isinstance(parent, ast.Tuple | ast.List) else None
        if not (isinstance(statement, ast.Assign) and isinstance(parent, ast.Tuple | ast.List)):
            return [target]
        whole = target.at(statement.value)
        position = next(at for at, member in enumerate(parent.elts) if member is target.node)
        tuples = [whole] if isinstance(whole.node, ast.Tuple) else self.definitions(whole)
        members = [(at, getattr(at.node, "elts", ())) for at in tuples]
        if members and all(len(found) == len(parent.elts) for _, found in members):
            return [at.at(found[position]) for at, found in members]
        return [whole]

    def _passed(self, site: Site | None, function: Function, name: str) -> list[Site]:
        call = site.caller if site else None
        known = [(call, call.node)] if call and isinstance(call.node, ast.Call) else None
        names = [parameter.arg for parameter in function.positional][function.is_method :]
        found = []
        for at, node in known or self.code.callers(function):
            position = names.index(name) if name in names else len(node.args)
            spread = [a for a in node.args[: position + 1] if isinstance(a, ast.Starred)]
            given = spread[0].value if spread else syntax.argument(node, position, name)
            if function.is_method and name == function.positional[0].arg:
                given = None
            if given:
                found.append(at.at(given))
            elif default := function.defaults.get(name):
                found.append(Site(function.file, default))
        return found

    def added_to(self, site: Site) -> list[Site]:
        """What `losses.append(x)` and `losses[key] = x` put into a local container."""
        node, scope = site.node, site.function.node if site.function else None
        if not isinstance(node, ast.Name) or not isinstance(node.ctx, ast.Load):
            return []
        if not any(isinstance(d.node, ast.List | ast.Dict) for d in self.definitions(site)):
            return []
        found = []
        for use in site.file.mentions(node.id, scope):
            outer = use.parents[-2] if len(use.parents) > 1 else None
            if isinstance(outer, ast.Call) and syntax.last_name(use.parent) in ("append", "extend"):
                found += outer.args
            elif isinstance(outer, ast.Assign) and use.parent in outer.targets:
                found.append(outer.value)
        return list(map(site.at, found))

    @cached_property
    def _attribute_stores(self) -> dict[str, list[Site]]:
        found = defaultdict(list)
        for site in self.code.sites:
            if isinstance(site.node, ast.Attribute) and isinstance(site.node.ctx, ast.Store):
                found[site.node.attr].append(site)
        return found

    def _is_of_this_class(self, use: Site, store: Site) -> bool:
        first, second = (site.function.owner if site.function else None for site in (use, store))
        if first is None or second is None:
            return False
        lineage = self.code.program.lineage
        return first in lineage(second).classes or second in lineage(first).classes


def _members(holder: ast.AST) -> list[ast.expr]:
    if isinstance(holder, ast.DictComp | ast.ListComp):
        return [holder.value if isinstance(holder, ast.DictComp) else holder.elt]
    return list(getattr(holder, "elts", None) or getattr(holder, "values", ()))


def _closure(start: Site, steps: Callable[[Site], list[Site]]) -> Iterator[Site]:
    queue, seen = [start], {start.node}
    for site in queue:
        yield site
        for step in steps(site):
            if step.node not in seen:
                seen.add(step.node)
                queue.append(step)
