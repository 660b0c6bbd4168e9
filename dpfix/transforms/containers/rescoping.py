"""Rewrites a constructor's expression in terms of `self`, so that a method can evaluate it."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dpfix.analysis.domain.values import (
    UNKNOWN,
    Module,
    Object,
    Partial,
    Routine,
    Tensor,
    Type,
    Value,
    forced_leaves,
)
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.queries.devices.weights import is_replaced
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.holders import registration_of
from dpfix.analysis.queries.modules.uses import attribute_uses, is_changed_after
from dpfix.analysis.runs.parameters import supplied_arguments
from dpfix.source.edits import Edit, apply_edits
from dpfix.source.files import SourceFile
from dpfix.transforms.edits import members
from dpfix.transforms.edits.attempts import NoFixError

REPLACED = "Other code replaces one of the layers, and forward would now use the new one."
_REPEATABLE = {
    *("len", "isinstance", "range", "getattr", "str", "format", "lower", "upper", "startswith"),
    *("list", "tuple", "dict", "OrderedDict", "zip", "enumerate", "reversed", "partial"),
    *("children", "named_children", "keys", "values", "items", "endswith"),
}
"""Calling these again gives the same, and changes nothing."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass
class Rescoper:
    """Collects the risks and the new attributes, or raises `NoFixError`, as it rewrites code."""

    program: Program
    cls: Class
    constructor: Function
    known: dict[str, Value]
    """The constructor's variables, as far as a closure shows them."""
    is_read_early: bool
    """Whether the constructor uses the result, which later assignments would then miss."""
    stores: dict[ast.stmt, dict[str, None]] = field(default_factory=dict)
    """The assignments to `self` that have to be added, by the statement that they precede."""
    risk: str = ""

    def text(self, node: syntax.Located, at: ast.stmt, *, is_test: bool = False) -> str:
        """Return the code for a part of the statement `at`. A test's variables are no modules."""
        source, error = self.constructor.file.source, getattr(node, "exc", None)
        start, edits = source.span(node)[0], []
        for inner, runs_now, bound in _scoped(self.constructor, node):
            if isinstance(inner, ast.Name) and inner.id not in bound:
                if runs_now and not syntax.is_self(inner):
                    self._check_variable(inner, at)
                if inner.id in self._locals:
                    if not syntax.is_in_place(source, inner):
                        raise NoFixError(f"`{inner.id}` is in an f-string that spans lines")
                    first, last = source.span(inner)
                    spelled = self._local(inner, at, is_test or _is_a_key(source, inner))
                    edits.append(Edit(first - start, last - start, spelled))
            elif isinstance(inner, ast.NamedExpr | ast.Nonlocal):
                raise NoFixError("it assigns a variable")
            elif runs_now and isinstance(inner, ast.Call):
                if inner is not error and not self._is_repeatable(inner):
                    raise NoFixError(f"`{ast.unparse(inner.func)}` would be called on every use")
            elif runs_now and isinstance(inner, ast.Attribute):
                self._check_attribute(inner, at)
        return apply_edits(source.segment(node), edits)

    @cached_property
    def _locals(self) -> set[str]:
        node = self.constructor.node
        extras = {extra.arg for extra in (node.args.vararg, node.args.kwarg) if extra}
        defined = (s for s in syntax.statements(node) if isinstance(s, _DEFINITIONS))
        imports = (s for s in syntax.statements(node) if isinstance(s, ast.Import | ast.ImportFrom))
        imported = {(a.asname or a.name).partition(".")[0] for s in imports for a in s.names}
        named = {statement.name for statement in defined}
        return (self.constructor.local_names | extras | named | imported) - {"self"}

    def _is_repeatable(self, call: ast.Call) -> bool:
        if syntax.last_name(call.func) in _REPEATABLE:
            return True
        file = self.constructor.file
        called = self.program.top_level(file).eval(call.func) if syntax.is_pure(call.func) else None
        return type(called) is Type and self._is_a_proxy(called.cls)

    def _is_a_proxy(self, cls: Class) -> bool:
        """Whether a class only remembers its arguments, such as a module and a prefix."""
        lineage = self.program.lineage(cls)
        if len(lineage.classes) > 1 or set(lineage.external) - {"builtins.object"}:
            return False
        return all(
            isinstance(stored, ast.Name)
            or (name == "__init__" and isinstance(getattr(statement, "value", None), ast.Name))
            for name, method in cls.methods.items()
            for statement in syntax.statements(method.node)
            for stored in syntax.stores(statement)
        )

    def _check_variable(self, read: ast.Name, at: ast.stmt) -> None:
        """Note a risk if a variable changes later, as it will now be read on every use."""
        if read.id in self.constructor.parameter_names:
            self._check(read, self._argument_changes(read.id, at))
        elif read.id not in self._locals:
            self._check(read, mutations.global_changes(self.constructor, read.id))

    def _check_attribute(self, read: ast.Attribute, at: ast.stmt) -> None:
        name = read.attr
        if not syntax.is_self(read.value):
            if name not in _REPEATABLE | {"weight", "bias", "forward"}:
                uses = self.program.references(self.constructor.file, name)
                if any(use.is_store and use.receiver and not use.is_own for _, use in uses):
                    self.risk = _changes(name)
        elif name in ("training", "children", "named_children", "_modules"):
            raise NoFixError(f"`self.{name}` may change after the constructor has read it")
        elif not self._is_settled(name, at):
            self.risk = REPLACED if self._is_a_layer(name) else _changes(name)
        else:
            self._check(read, self._uses_after(name, at))
            if name in self.constructor.parameter_names and not self._is_a_layer(name):
                self._check(read, self._argument_changes(name, at))

    def _check(self, read: ast.expr, others: Iterable[syntax.Mention]) -> None:
        mention = syntax.mention_of(self.constructor.file.source, read)
        if any(mutations.changes_what_is_read(other, mention) for other in others):
            self.risk = _changes(syntax.last_name(read))

    def _argument_changes(self, name: str, after: ast.stmt) -> Iterator[syntax.Mention]:
        changes = mutations.argument_changes(self.program, self.constructor, name)
        return mutations.later_uses(self.program, self.constructor, changes, after)

    def _uses_after(self, name: str, after: ast.stmt) -> Iterator[syntax.Mention]:
        uses = (use for _, use in attribute_uses(self.program, self.cls, name))
        return mutations.later_uses(self.program, self.constructor, uses, after)

    def _is_a_layer(self, name: str) -> bool:
        attribute = self.program.attributes(self.cls).get(name)
        value = attribute.value if attribute else UNKNOWN
        return type(value) is Module or (type(value) is Tensor and value.tag == "parameter")

    def _is_settled(self, name: str, after: ast.stmt) -> bool:
        """Whether nothing assigns `self.name` once a statement has run."""
        if self._is_a_layer(name) and is_replaced(self.program, self.cls, name, within=False):
            return False
        return not any(use.is_store for use in self._uses_after(name, after))

    def _local(self, variable: ast.Name, at: ast.stmt, is_test: bool) -> str:
        """Return the code through which a method reaches a variable of the constructor."""
        name, constructor = variable.id, self.constructor
        uses = [use for use in constructor.mentions(name) if _is_the_local(constructor, use)]
        assignments = [use.statement for use in uses if use.is_store]
        last = assignments[-1] if assignments else None
        if (last and last.lineno >= at.lineno) or is_changed_after(constructor, variable):
            raise NoFixError(f"`{name}` is changed later")
        if isinstance(last, ast.Assign) and self._always_runs_with(last, at):
            if _starts_at_self(last.value) and isinstance(last.targets[0], ast.Name):
                return self.text(last.value, last)
        for use in uses:
            statement = use.statement
            if (
                isinstance(statement, ast.Assign)
                and (last is None or statement.lineno >= last.lineno)
                and (statement.lineno < at.lineno or not self.is_read_early)
                and statement is not at
                and self._always_runs_with(statement, at)
                and (kept := self._kept_by(statement, use))
            ):
                return kept
        return self._store(name, at, is_test, is_parameter=last is None)

    def _always_runs_with(self, statement: ast.stmt, at: ast.stmt) -> bool:
        around = (at, *syntax.parents_of(self.constructor.file.source, at))
        return any(
            sibling in around
            for sibling in members.block_of(self.constructor.file.source, statement)
        )

    def _kept_by(self, statement: ast.Assign, use: syntax.Mention) -> str:
        """Return `self.a` if the statement is `self.a = local`, and `self.a` keeps that value."""
        kept = next((t for t in statement.targets if isinstance(t, ast.Attribute)), None)
        if (
            kept
            and syntax.is_self(kept.value)
            and use.node in (statement.value, *statement.targets)
        ):
            if self._is_a_layer(kept.attr) or self._is_settled(kept.attr, statement):
                self._check_attribute(kept, statement)
                return f"self.{kept.attr}"
        return ""

    def _store(self, name: str, at: ast.stmt, is_test: bool, *, is_parameter: bool) -> str:
        """Have the constructor keep a variable in a new attribute, and return the code for that."""
        program, constructor = self.program, self.constructor
        supplied = supplied_arguments(program, constructor) if is_parameter else {}
        attribute = members.free_name(program, self.cls, name, f"_{name.lstrip('_')}")
        if attribute is None or (is_parameter and name not in supplied):
            raise NoFixError(f"`{name}` cannot be kept on `self`")
        value = self.known.get(name) or supplied.get(name, UNKNOWN)
        for leaf in forced_leaves(value):
            if type(leaf) is Module or (type(leaf) is Tensor and leaf.tag == "parameter"):
                if registration_of(program, self.cls, leaf):
                    raise NoFixError(f"`{name}` would be registered twice")
                self.risk = f"`{name}` is now registered, so checkpoints gain any weights in it."
            elif (isinstance(leaf, Object | Partial) and not is_parameter) or (
                type(leaf) is Routine and (leaf.closure or leaf.receiver)
            ):
                raise NoFixError(f"`{name}` may hold the original module too")
            elif leaf is UNKNOWN and not is_test:
                self.risk = f"If `{name}` is a module or a Parameter, checkpoints gain its keys."
        assert isinstance(constructor.node, ast.FunctionDef)
        around = (at, *syntax.parents_of(constructor.file.source, at))
        place = next(s for s in constructor.node.body if s in around) if is_parameter else at
        self.stores.setdefault(place, {})[f"self.{attribute} = {name}"] = None
        return f"self.{attribute}"


def _is_a_key(source: SourceFile, variable: ast.Name) -> bool:
    """Whether it is used as an index, a count or a part of a name, and so is no module."""
    parent = syntax.parents_of(source, variable)[-1]
    if isinstance(parent, ast.Call):
        return syntax.last_name(parent.func) in ("range", "format", "str")
    return isinstance(parent, ast.FormattedValue) or getattr(parent, "slice", None) is variable


def _changes(name: str) -> str:
    return f"Other code changes `{name}`, and forward would now follow that."


def _starts_at_self(node: ast.expr) -> bool:
    is_pure = syntax.is_pure(node)
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return is_pure and syntax.is_self(node)


def _is_the_local(function: Function, use: syntax.Mention) -> bool:
    inner = use.parents[use.parents.index(function.node) + 1 :]
    return isinstance(use.node, ast.Name) and all(use.node.id not in _binds(p) for p in inner)


def _binds(node: ast.AST) -> set[str]:
    """Return the variables of a lambda, a nested function or a comprehension."""
    if isinstance(node, _COMPREHENSIONS):
        return set().union(*(syntax.identifiers(loop.target) for loop in node.generators))
    if not isinstance(node, ast.Lambda | ast.FunctionDef):
        return set()
    stored = (n for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    return {n.id for n in stored} | {a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)}


def _scoped(function: Function, root: syntax.Located) -> Iterator[tuple[ast.AST, bool, set[str]]]:
    """Yield each node, whether the constructor itself evaluates it, and the inner variables."""
    parents = syntax.parents_of(function.file.source, root)
    around = parents[parents.index(function.node) + 1 :]
    runs_now = not any(isinstance(parent, ast.Lambda | ast.FunctionDef) for parent in around)
    queue: list[tuple[ast.AST, bool, set[str]]] = [
        (root, runs_now, set().union(*map(_binds, around)))
    ]
    for node, now, bound in queue:
        yield node, now, bound
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.arguments):  # Defaults are evaluated outside the function.
                queue.append((child, now, bound))
            else:
                waits = isinstance(node, ast.Lambda | ast.FunctionDef)
                queue.append((child, now and not waits, bound | _binds(node)))
