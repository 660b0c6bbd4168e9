"""All the code that a script may run.

A migration must not miss a write or a device, so this counts what no run of the interpreter
reaches: a function is part of the program if code that is part of it refers to its name.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Code:
    def __init__(self, program: Program, script: File, left_out: str = "") -> None:
        """`left_out` is the name of a module that is no part of the user's own code."""
        self.program = program
        self.script = script
        paths = (p for p in program.imports.may_be_run_by(script.path) if p.stem != left_out)
        self.files = [script, *filter(None, map(program.file, paths))]
        self._parents: dict[ast.AST, ast.AST] = {}
        self._callers: dict[Function, list[tuple[Site, ast.Call]]] = {}
        self._defined: dict[str, list[Function | Class]] = defaultdict(list)
        for file in self.files:
            self._index(file)
        self.sites = list(self._reach())
        """Every statement and expression."""

    def parents(self, node: ast.AST) -> Iterator[ast.AST]:
        """Innermost first."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The parents within its own function."""
        for parent in self.parents(node):
            if isinstance(parent, _FUNCTIONS):
                return
            yield parent

    def site(self, file: File, node: syntax.Located) -> Site:
        return Site(file, node, file.enclosing(tuple(self.parents(node))[::-1]))

    def calls(self, *names: str) -> list[tuple[Site, ast.Call]]:
        """With no name, all of them."""
        return [c for name in names or list(self._calls) for c in self._calls.get(name, ())]

    @cached_property
    def wrapper_names(self) -> list[str]:
        """DataParallel's names, and those of the subclasses that take its arguments."""
        classes = (cls for file in self.files for cls in file.classes)
        lineages = map(self.program.lineage, classes)
        heirs = (
            lineage.classes[0].name
            for lineage in lineages
            if lineage.torch_layer == "DataParallel" and not lineage.method("__init__")
        )
        return sorted({"DataParallel", *self.program.aliases("DataParallel"), *heirs})

    def classes_named(self, site: Site, node: ast.expr) -> list[Class]:
        return [found for found in self._named(site, node) if isinstance(found, Class)]

    def functions_named(self, site: Site, node: ast.expr) -> list[Function]:
        return [found for found in self._named(site, node) if isinstance(found, Function)]

    def callees(self, site: Site, call: ast.Call) -> list[Function]:
        """The project's functions that a call names, constructors aside."""
        return [f for f in self.functions_named(site, call.func) if _can_take(f, call)]

    def callers(self, function: Function) -> list[tuple[Site, ast.Call]]:
        if function not in self._callers:
            self._callers[function] = self._find_callers(function)
        return self._callers[function]

    def _find_callers(self, function: Function) -> list[tuple[Site, ast.Call]]:
        if function.name == "__init__" and function.owner:
            heirs = [
                found.name
                for definitions in self._defined.values()
                for found in definitions
                if isinstance(found, Class)
                and self.program.lineage(found).method("__init__") is function
            ]
            chained = [c for c in self.calls("__init__") if self._extends(c[0], function.owner)]
            return [*(self.calls(*heirs) if heirs else ()), *chained]
        return [found for found in self.calls(function.name) if function in self.callees(*found)]

    def is_for_data(self, site: Site) -> bool:
        """Code in a dataset or a sampler, which runs in a loader's workers."""
        owner = _owner(site)
        lineage = self.program.lineage(owner) if owner else None
        if lineage is None or lineage.is_module:
            return False
        is_torchs = any(name.endswith(("Dataset", "Sampler")) for name in lineage.external)
        return is_torchs or lineage.method("__getitem__") is not None

    def is_in_a_layer(self, site: Site) -> bool:
        """In a module that does not train itself."""
        owner = _owner(site)
        return bool(owner and self.program.lineage(owner).is_module and not owner.calls("backward"))

    @cached_property
    def has_uneven_labels(self) -> bool:
        """Whether it packs or pads them, or writes -100, which torch's class losses skip."""
        negated = (s.node.operand for s in self.sites if isinstance(s.node, ast.UnaryOp))
        collates = any(name.startswith(("DataCollator", "pack_padded")) for name in self._calls)
        return collates or any(syntax.literal(operand) == 100 for operand in negated)

    def _extends(self, site: Site, base: Class) -> bool:
        owner = _owner(site)
        return owner is not None and base in self.program.lineage(owner).classes[1:]

    @cached_property
    def _calls(self) -> dict[str, list[tuple[Site, ast.Call]]]:
        calls = defaultdict(list)
        for site in self.sites:
            if isinstance(site.node, ast.Call):
                name = syntax.last_name(site.node.func)
                calls[site.file.aliases.get(name, name)].append((site, site.node))
        return calls

    def _named(self, site: Site, node: ast.expr) -> list[Function | Class]:
        name = syntax.last_name(node) if isinstance(node, ast.Name | ast.Attribute) else ""
        found = self._defined.get(site.file.aliases.get(name, name), [])
        if not found or self._is_a_librarys(site.file, node):
            return []
        methods = [f for f in found if isinstance(f, Function) and f.owner]
        if isinstance(node, ast.Name):
            free = [f for f in found if f not in methods]
            return [f for f in free if f.file is site.file] or free
        owner = _owner(site)
        if owner and isinstance(node, ast.Attribute) and syntax.is_self(node.value):
            lineage = self.program.lineage
            return [
                method
                for method in methods
                if method.owner in lineage(owner).classes
                or (method.owner and owner in lineage(method.owner).classes)
            ]
        is_of_a_module = isinstance(node, ast.Attribute) and site.file.dotted(node.value)
        if is_of_a_module:
            return found
        return [] if name in torch_api.METHODS else [*methods]

    def _is_a_librarys(self, file: File, node: ast.expr) -> bool:
        dotted = file.dotted(node)
        package = dotted.partition(".")[0]
        return bool(package) and not any(
            self.program.imports.resolve(file.path, name)
            for name in (package, dotted.rpartition(".")[0])
        )

    def _index(self, file: File) -> None:
        for node in ast.walk(file.source.tree):
            self._parents.update((child, node) for child in ast.iter_child_nodes(node))
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                parents = tuple(self.parents(node))[::-1]
                if isinstance(node, ast.ClassDef):
                    self._defined[node.name].append(file.class_at(node, file.enclosing(parents)))
                elif function := file.enclosing((*parents, node)):
                    self._defined[node.name].append(function)

    def _reach(self) -> Iterator[Site]:
        queue: list[tuple[File, Function | None, list[ast.stmt]]] = [
            (
                file,
                None,
                [s for s in file.source.tree.body if file is self.script or not is_main(s)],
            )
            for file in self.files
        ]
        names: set[str] = set()

        def refer_to(name: str) -> None:
            if name not in names:
                names.add(name)
                for found in self._defined.get(name, ()):
                    queue.extend(
                        (function.file, function, function.node.body)
                        for function in _run_through(found)
                        if isinstance(function.node.body, list)
                    )
                    for base in found.node.bases if isinstance(found, Class) else ():
                        refer_to(syntax.last_name(base))

        imported = {self.script.path, *self.program.imports.needed_by(self.script.path)}
        for name, definitions in self._defined.items():
            # What is imported by a computed name is looked up by one too.
            if any(isinstance(d, Class) and d.file.path not in imported for d in definitions):
                refer_to(name)
        for file, function, body in queue:
            for node in _nodes_run_by(body):
                if isinstance(node, ast.expr | ast.stmt):
                    yield Site(file, node, function)
                if isinstance(node, ast.Name | ast.Attribute):
                    name = syntax.last_name(node)
                    refer_to(file.aliases.get(name, name))
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    refer_to(node.value)  # As for `getattr`.
                elif getattr(node, "decorator_list", None) and _is_registered(node):
                    refer_to(getattr(node, "name", ""))


def _run_through(named: Function | Class) -> list[Function]:
    """Python and torch call some methods of any class that is used."""

    def is_implicit(method: Function) -> bool:
        return bool(method.owner) and (method.name.startswith("__") or method.name == "forward")

    if isinstance(named, Class):
        return list(filter(is_implicit, named.methods.values()))
    return [] if is_implicit(named) else [named]


def is_main(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in syntax.identifiers(statement.test)


def _is_registered(definition: ast.AST) -> bool:
    """A decorator may hand it to a registry or a command line. torch's and Python's do not."""
    names = {
        syntax.last_name(getattr(decorator, "func", decorator))
        for decorator in getattr(definition, "decorator_list", ())
    }
    plain = {"staticmethod", "classmethod", "property", "no_grad", "inference_mode", "dataclass"}
    return not names <= plain


def _nodes_run_by(body: list[ast.stmt]) -> Iterator[ast.AST]:
    waiting: list[ast.AST] = list(reversed(body))
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, _FUNCTIONS):
            children = ast.iter_child_nodes(node)
            waiting += reversed([c for c in children if c not in getattr(node, "bases", ())])


def _owner(site: Site) -> Class | None:
    function = site.function
    while function and not function.owner:
        function = function.outer
    return function.owner if function else None


def _can_take(function: Function, call: ast.Call) -> bool:
    if any(isinstance(a, ast.Starred) for a in call.args) or any(not k.arg for k in call.keywords):
        return True
    names = [parameter.arg for parameter in function.positional][function.is_method :]
    missing = set(names[len(call.args) :]) - {k.arg for k in call.keywords} - {*function.defaults}
    return not missing and (len(call.args) <= len(names) or bool(function.node.args.vararg))
