"""The declarations of a file: its top-level names, classes and functions."""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from dpfix.analysis.project import syntax
from dpfix.analysis.project.observed import SeenValues
from dpfix.analysis.project.packages import CONVENTIONAL_NAMES, canonical
from dpfix.source.files import SourceFile

_BEFORE_A_CALL = re.compile(r"\.\s*(\w+)(?=[\s)]*[(#\\])")


@dataclass(slots=True, eq=False)
class Binding:
    """A top-level statement that gives a name its value."""

    statement: ast.stmt
    conditional: bool
    alias: ast.alias | None = None


class File:
    def __init__(self, source: SourceFile, seen: SeenValues | None = None) -> None:
        self.source = source
        self.seen = seen or {}
        self.path = source.path
        self.bindings: dict[str, list[Binding]] = {}
        self.star_imports: list[ast.ImportFrom] = []
        self.declared_stars: list[ast.ImportFrom] = []
        """Those under `if TYPE_CHECKING`, which stand for what a package exports lazily."""
        self.values: dict[str, Any] = {}
        """The interpreter keeps the value of each top-level name here."""
        self._functions: dict[ast.AST, Function] = {}
        self._classes: dict[ast.ClassDef, Class] = {}
        self._mentions: dict[tuple[str, ast.AST | None], list[syntax.Mention]] = {}
        self._definitions_with: dict[str, set[int]] = {}
        self._collect(source.tree.body, conditional=False)
        self.is_helper = "HELPER_FORMAT" in self.bindings
        """It is the `multi_gpu.py` of a migration, which no rule needs to read."""

    def mentions(self, name: str, within: syntax.Located | None = None) -> list[syntax.Mention]:
        if (name, within) not in self._mentions:
            self._mentions[name, within] = syntax.mentions(self.source, name, within)
        return self._mentions[name, within]

    def references(self, name: str, within: syntax.Located | None = None) -> list[syntax.Mention]:
        """Return the mentions of something, also under the names that `import ... as` gives it."""
        found = list(self.mentions(name, within))
        for alias in self._aliases_of.get(name, ()):
            found += self.mentions(alias, within)
        return found

    def dotted(self, node: ast.expr) -> str:
        """Resolve an imported name: `nn.Linear` gives `torch.nn.Linear`, and anything else ""."""
        if isinstance(node, ast.Attribute):
            package = self.dotted(node.value)
            return package and canonical(f"{package}.{node.attr}")
        if not isinstance(node, ast.Name):
            return ""
        if node.id not in self.bindings:
            return CONVENTIONAL_NAMES.get(node.id, "")
        statement, alias = self.bindings[node.id][-1].statement, self.bindings[node.id][-1].alias
        if alias and isinstance(statement, ast.ImportFrom):
            return canonical(f"{'.' * statement.level}{statement.module or ''}.{alias.name}")
        return (alias.name if alias.asname else node.id) if alias else ""

    @cached_property
    def aliases(self) -> dict[str, str]:
        """What each `import ... as name` calls the thing originally."""
        found = (binding.alias for bindings in self.bindings.values() for binding in bindings)
        return {alias.asname: alias.name for alias in found if alias and alias.asname}

    @cached_property
    def _aliases_of(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for alias, original in self.aliases.items():
            found.setdefault(original, []).append(alias)
        return found

    @cached_property
    def quote(self) -> str:
        """The commoner way to quote a string."""
        text = self.source.text
        singles, doubles = (text.count(mark) - 3 * text.count(mark * 3) for mark in "'\"")
        return "'" if singles > doubles else '"'

    @cached_property
    def definitions(self) -> list[ast.FunctionDef | ast.ClassDef]:
        return [
            node
            for node in self.source.tree.body
            if isinstance(node, ast.FunctionDef | ast.ClassDef)
        ]

    @cached_property
    def global_words(self) -> frozenset[str]:
        """The words that may be declared `global`."""
        lines = re.findall(r"global\b((?:.*\\\n)*.*)", self.source.text)
        return frozenset(re.findall(r"\w+", " ".join(lines)))

    def definitions_with(self, word: str) -> set[int]:
        """Return the positions in `definitions` whose text, comments included, has a word."""
        if word not in self._definitions_with:
            nodes = self.definitions
            self._definitions_with[word] = {
                position
                for line in syntax.lines_with(self.source, word)
                for position in [bisect_right(nodes, line, key=attrgetter("lineno")) - 1]
                if position >= 0 and line <= (nodes[position].end_lineno or 0)
            }
        return self._definitions_with[word]

    @cached_property
    def heirs(self) -> dict[str, list[int]]:
        """For the last name of each base, the positions in `definitions` of its subclasses."""
        found: dict[str, list[int]] = {}
        for position, node in enumerate(self.definitions):
            for base in getattr(node, "bases", ()):
                found.setdefault(syntax.last_name(base), []).append(position)
        return found

    @cached_property
    def classes(self) -> list[Class]:
        """Every class, nested ones too."""
        nodes = [node for node in self.source.tree.body if isinstance(node, ast.ClassDef)]
        found = [self.class_at(node, None) for node in nodes]
        starts = self.source.line_starts
        indented = re.finditer(r"class (?<=[ \t]class )", self.source.text)
        if lines := [bisect_right(starts, match.start()) for match in indented]:
            for node, parents in syntax.nodes_on(self.source.tree, lines):
                if isinstance(node, ast.ClassDef) and len(parents) > 1:
                    found.append(self.class_at(node, self.enclosing(parents)))
        return found

    def defined_as(self, qualified_name: str) -> Class | Function | None:
        """Find the only class or function with this name, which leaves out `<locals>`."""
        *outer, name = qualified_name.split(".")
        scopes = (ast.ClassDef, ast.FunctionDef)
        defined = (node for node in syntax.walk(self.source.tree) if isinstance(node, scopes))
        lines = [node.lineno for node in defined if node.name == name]
        found = [
            (node, parents)
            for node, parents in syntax.nodes_on(self.source.tree, sorted(lines))
            if isinstance(node, scopes) and node.name == name
            if [parent.name for parent in parents if isinstance(parent, scopes)] == outer
        ]
        if len(found) != 1:
            return None
        node, parents = found[0]
        if isinstance(node, ast.ClassDef):
            return self.class_at(node, self.enclosing(parents))
        return self.enclosing((*parents, node))

    def class_at(self, node: ast.ClassDef, outer: Function | None) -> Class:
        if node not in self._classes:
            self._classes[node] = Class(self, node, outer)
        return self._classes[node]

    def function_at(
        self, node: syntax.FunctionNode, owner: Class | None, outer: Function | None
    ) -> Function:
        if node not in self._functions:
            self._functions[node] = Function(self, node, owner, outer)
        return self._functions[node]

    def enclosing(self, parents: tuple[ast.AST, ...]) -> Function | None:
        """Return the innermost named function among a node's parents."""
        function, owner = None, None
        for node in parents:
            if isinstance(node, ast.ClassDef):
                owner = self.class_at(node, function)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                function, owner = self.function_at(node, owner, function), None
        return function

    def _collect(self, body: list[ast.stmt], conditional: bool) -> None:
        for statement in body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    if alias.name != "*":
                        name = alias.asname or alias.name.partition(".")[0]
                        self._bind(name, Binding(statement, conditional, alias))
                    elif isinstance(statement, ast.ImportFrom):
                        self.star_imports.append(statement)
            elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._bind(statement.name, Binding(statement, conditional))
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                for name in assigned_names(statement):
                    self._bind(name, Binding(statement, conditional))
            elif isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
                if syntax.last_name(getattr(statement, "test", None)) == "TYPE_CHECKING":
                    imports = (s for s in statement.body if isinstance(s, ast.ImportFrom))
                    self.declared_stars += (s for s in imports if s.names[0].name == "*")
                for part in ("body", "orelse", "finalbody"):
                    self._collect(getattr(statement, part, []), conditional=True)

    def _bind(self, name: str, binding: Binding) -> None:
        self.bindings.setdefault(name, []).append(binding)


def assigned_names(statement: ast.Assign | ast.AnnAssign) -> Iterator[str]:
    if statement.value is None:
        return
    targets = list(statement.targets) if isinstance(statement, ast.Assign) else [statement.target]
    for target in targets:
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Tuple | ast.List):
            targets += target.elts


class Scope:
    """A function or a class, and what its code refers to."""

    file: File
    node: syntax.FunctionNode | ast.ClassDef

    def mentions(self, *names: str) -> list[syntax.Mention]:
        return [mention for name in names for mention in self.file.references(name, self.node)]

    def calls(self, *names: str) -> list[ast.Call]:
        return [mention.call for mention in self.mentions(*names) if mention.call]

    def calls_own(self, name: str) -> bool:
        """Tell whether it has `self.name(...)`."""
        return name in self._maybe_called and any(m.is_own and m.call for m in self.mentions(name))

    def may_mention(self, *names: str) -> bool:
        """Look for any of these names in its text, which spares a look at the syntax tree."""
        text = syntax.lines_text(self.file.source, self.node)
        return any(name in text for name in names)

    @cached_property
    def _maybe_called(self) -> set[str]:
        return set(_BEFORE_A_CALL.findall(syntax.lines_text(self.file.source, self.node)))


class Function(Scope):
    node: syntax.FunctionNode

    def __init__(
        self, file: File, node: syntax.FunctionNode, owner: Class | None, outer: Function | None
    ) -> None:
        self.file = file
        self.node = node
        self.owner = owner
        self.outer = outer
        self.name: str = getattr(node, "name", "<lambda>")
        self.decorators = {
            syntax.last_name(d.func if isinstance(d, ast.Call) else d)
            for d in getattr(node, "decorator_list", ())
        }
        self.positional = node.args.posonlyargs + node.args.args
        self.parameters = self.positional + node.args.kwonlyargs
        self.parameter_names = [parameter.arg for parameter in self.parameters]

    @cached_property
    def parameter_set(self) -> set[str]:
        return set(self.parameter_names)

    @cached_property
    def defaults(self) -> dict[str, ast.expr]:
        arguments = self.node.args
        if not (arguments.defaults or arguments.kw_defaults):
            return {}
        pairs = [
            *zip(reversed(self.positional), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        return {parameter.arg: default for parameter, default in pairs if default}

    @cached_property
    def local_names(self) -> set[str]:
        stored = (n for n in syntax.walk(self.node) if isinstance(n, ast.Name))
        names = {node.id for node in stored if isinstance(node.ctx, ast.Store)}
        return names.union(self.parameter_names)

    @property
    def is_method(self) -> bool:
        return self.owner is not None and "staticmethod" not in self.decorators

    @property
    def is_property(self) -> bool:
        return "property" in self.decorators or "cached_property" in self.decorators

    @property
    def qualified_name(self) -> str:
        scope = self.owner.name if self.owner else self.outer and self.outer.qualified_name
        return f"{scope}.{self.name}" if scope else self.name


class Class(Scope):
    """A class statement. `Program.lineage` resolves its bases."""

    node: ast.ClassDef

    def __init__(self, file: File, node: ast.ClassDef, outer: Function | None) -> None:
        self.file = file
        self.node = node
        self.outer = outer
        self.name = node.name
        self.methods: dict[str, Function] = {}
        self.constants: dict[str, ast.Assign | ast.AnnAssign] = {}
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef):
                function = file.function_at(statement, self, outer)
                if not function.decorators & {"setter", "deleter"}:
                    self.methods[statement.name] = function
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                self.constants.update(dict.fromkeys(assigned_names(statement), statement))


@dataclass(frozen=True)
class Lineage:
    """A class and its ancestors: those in the project in lookup order, the rest by name."""

    classes: tuple[Class, ...]
    external: tuple[str, ...]
    is_module: bool

    def method(self, name: str, after: Class | None = None) -> Function | None:
        """Look a method up, or with `after`, as `super()` does in that class."""
        if after is None:
            return self._methods.get(name)
        later = self.classes[self.classes.index(after) + 1 :] if after in self.classes else ()
        return next((cls.methods[name] for cls in later if name in cls.methods), None)

    def declares(self, name: str) -> bool:
        return name in self._methods or any(name in cls.constants for cls in self.classes)

    @cached_property
    def _methods(self) -> dict[str, Function]:
        return {name: f for cls in reversed(self.classes) for name, f in cls.methods.items()}

    @property
    def torch_layer(self) -> str | None:
        """The built-in layer that this class extends, such as `Linear`."""
        names = (name[9:] for name in self.external if name.startswith("torch.nn."))
        return next((name for name in names if name != "Module"), None)
