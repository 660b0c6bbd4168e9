"""Takes an attribute's assignments out of the constructor, into a property or a method."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.values import Attribute, Module, Routine, forced_leaves, options
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.container_uses import only_reads
from dpfix.analysis.queries.modules.copies import pickles_a_model
from dpfix.analysis.queries.modules.uses import attribute_uses
from dpfix.source.edits import Edit
from dpfix.transforms.containers.rescoping import Rescoper
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members, rewrite
from dpfix.transforms.edits.attempts import NoFixError
from dpfix.transforms.target import Target

_SIMPLE = (ast.Assign, ast.AnnAssign, ast.Raise)
_MUTABLE = (ast.List, ast.Dict, ast.ListComp, ast.DictComp, ast.Call)
_PICKLED = "A model that was pickled whole lacks the new attribute."


@dataclass(frozen=True, slots=True)
class Leaf:
    value: ast.expr
    statement: ast.stmt


@dataclass(frozen=True, slots=True)
class Fork:
    test: ast.expr
    statement: ast.stmt
    sides: tuple["Tree", "Tree"]


Tree = Leaf | Fork | ast.Raise
"""A decision tree for the value that the constructor leaves in an attribute."""


class Extraction:
    """An attribute whose assignments can leave the constructor. Raises `NoFixError` otherwise."""

    def __init__(self, target: Target, attribute: Attribute) -> None:
        program, name = target.program, attribute.name
        constructor = attribute.assignments[0].site.function
        if not (constructor and constructor.owner and constructor.file is target.file):
            raise NoFixError("it is not assigned by a class in this file")
        assert isinstance(constructor.node, ast.FunctionDef)
        if constructor.name != "__init__" or not members.ends_plainly(constructor):
            raise NoFixError("it is not assigned by a constructor that runs to its end")
        self.target, self.name, self.constructor = target, name, constructor
        self._body, cls = constructor.node.body, constructor.owner
        self.uses = attribute_uses(program, cls, name)
        self.reads = [use for _, use in self.uses if not use.is_store]
        building = mutations.functions_that_build(program, cls)
        self._is_read_early = any(use.function in building for use in self.reads)
        self._assignments: list[ast.stmt] = []
        tree = self._tree_of(self._body, None)
        if tree is None or not self._is_only_assigned_plainly():
            raise NoFixError("not all of its assignments are plain statements of the constructor")
        self._tree: Tree = tree
        values = [v for step in attribute.assignments for v in options(step.value)]
        if any(type(v) is Module or getattr(v, "tag", "") == "parameter" for v in values):
            raise NoFixError("it is sometimes a module or a Parameter")
        if not members.can_define(program, cls, name):
            raise NoFixError("a member of the class cannot take its place")
        # Where the constructor assigns nothing, an instance has used what it inherits.
        is_inherited = name == "forward" or program.lineage(cls).declares(name)
        if is_inherited and not _always_assigns(self._body, self._assignments):
            raise NoFixError("a new member would hide the inherited one")
        routines = (leaf for v in values for leaf in forced_leaves(v) if type(leaf) is Routine)
        frames = [routine.closure for routine in routines if routine.closure]
        known = next((frame.names for frame in frames if frame.function is constructor), {})
        self._rescoper = Rescoper(program, cls, constructor, known, self._is_read_early)
        if other := members.overriding(program, cls, name):
            self._rescoper.risk = f"`{other.name}.{name}` was hidden by it, and would now be used."
        moved = (s for branch in self._whole_branches() for s in syntax.statements(branch))
        if any(isinstance(s, ast.Raise) for s in moved) and _expects_errors(program, cls):
            self._rescoper.risk = "A wrong argument now raises in forward, not in the constructor."

    def _is_only_assigned_plainly(self) -> bool:
        # Code that patches a model's forward can still do so.
        stores = (u for _, u in self.uses if u.is_store and (u.is_own or self.name != "forward"))
        return (
            all(rewrite.stands_alone(self.target.source, s) for s in self._assignments)
            and all(use.parent in self._assignments for use in stores)
            and not any(use.is_own and use.statement in self._assignments for use in self.reads)
        )

    def _tree_of(self, body: list[ast.stmt], tree: Tree | None) -> Tree | None:
        """Return the attribute's value after a block, given its value before."""
        for statement in body:
            if self._assigns(statement):
                assert isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
                if tree and self._is_read_early:
                    raise NoFixError("the constructor may read it between two assignments")
                self._assignments.append(statement)
                tree = _split(statement.value, statement)
            elif isinstance(statement, ast.Raise):
                return statement
            elif isinstance(statement, ast.If) and any(
                map(self._assigns, syntax.statements(statement))
            ):
                # A check that stays in the constructor need not be repeated.
                sides = [
                    side
                    for block in (statement.body, statement.orelse)
                    if (side := self._tree_of(block, tree))
                    and (self._only_chooses(statement) or not isinstance(side, ast.Raise))
                ]
                if len(sides) == 2:
                    tree = Fork(statement.test, statement, (sides[0], sides[1]))
                else:
                    tree = sides[0] if sides else None
        return tree

    def _assigns(self, statement: ast.AST) -> bool:
        stored = list(syntax.stores(statement))
        return (
            isinstance(statement, ast.Assign | ast.AnnAssign)
            and len(stored) == 1
            and isinstance(stored[0], ast.Attribute)
            and syntax.is_self(stored[0].value)
            and stored[0].attr == self.name
        )

    def _only_chooses(self, branch: ast.stmt) -> bool:
        """Whether an `if` does nothing but assign the attribute or raise."""
        inner = list(syntax.statements(branch))
        return any(map(self._assigns, inner)) and all(
            isinstance(s, ast.If | ast.Raise) or self._assigns(s) for s in inner
        )

    def leaves(self, tree: Tree | None = None) -> Iterator[Leaf]:
        tree = tree or self._tree
        if isinstance(tree, Leaf):
            yield tree
        elif isinstance(tree, Fork):
            for side in tree.sides:
                yield from self.leaves(side)

    def text(self, node: syntax.Located, at: ast.stmt, depth: int = 0) -> str:
        """Return a node's code, with its further lines indented `depth` blocks into a method."""
        old = rewrite.indentation(self.target.source, at)
        new = rewrite.indentation(self.target.source, self.constructor.node)
        new += members.indent_step(self.constructor) * (depth + 1)
        text = self._rescoper.text(node, at, is_test=isinstance(node, ast.Raise))
        literals = (n for n in ast.walk(node) if isinstance(n, ast.Constant | ast.JoinedStr))
        if any(literal.end_lineno != literal.lineno for literal in literals):
            raise NoFixError("indenting it would change a string that spans lines")
        text = _enclosed(text) if isinstance(node, ast.expr) else text
        return text.replace(f"\n{old}", f"\n{new}")

    def body(self, result: Callable[[Leaf, int], str]) -> list[str]:
        """Return the lines of a method that walks the tree, and returns `result` of its leaf."""
        return [*self._comments(), *self._lines(self._tree, result, 0)]

    def _lines(self, tree: Tree, result: Callable[[Leaf, int], str], depth: int) -> list[str]:
        indent = members.indent_step(self.constructor) * depth
        if isinstance(tree, ast.Raise):
            return [indent + self.text(tree, tree, depth)]
        if isinstance(tree, Leaf):
            source = self.target.source
            end = rewrite.line_span(source, tree.statement)[1]
            comment = source.text[source.span(tree.statement)[1] : end]
            return [f"{indent}return {result(tree, depth)}{comment.rstrip()}"]
        test = self._rescoper.text(tree.test, tree.statement, is_test=True)
        return [
            f"{indent}if {_enclosed(test)}:",
            *self._lines(tree.sides[0], result, depth + 1),
            *self._lines(tree.sides[1], result, depth),
        ]

    def _comments(self) -> list[str]:
        """Return the comments of each `if` that moves, apart from those beside its statements."""
        source, found = self.target.source, []
        for branch in self._whole_branches():
            simple = (s for s in syntax.statements(branch) if isinstance(s, _SIMPLE))
            taken = {n for s in simple for n in range(s.lineno, (s.end_lineno or 0) + 1)}
            for number, line in enumerate(syntax.lines_text(source, branch).split("\n")):
                code, mark, comment = line.partition("#")
                if mark and branch.lineno + number not in taken and code.strip()[-1:] in ":":
                    found.append(mark + comment)
        return found

    def _whole_branches(self) -> list[ast.stmt]:
        """Return the constructor's `if` statements that move into the new member entirely."""
        return [s for s in self._body if isinstance(s, ast.If) and self._only_chooses(s)]

    def as_property(self, note: str, risk: str = "") -> Fix:
        """Turn `self.blocks = [self.a, self.b]` into a property that builds it on each read."""
        program = self.target.program
        if not all(u.is_store or u.call or only_reads(program, file, u) for file, u in self.uses):
            raise NoFixError("other code may change it")
        if any(_is_an_iterator(leaf.value) for leaf in self.leaves()):
            raise NoFixError("it is an iterator, which a property would fill again")
        # Each read builds the inner lists and dicts anew, too.
        inner = (n for leaf in self.leaves() for n in list(ast.walk(leaf.value))[1:])
        if any(isinstance(node, _MUTABLE) for node in inner):
            if any(map(mutations.changes_a_member, self.reads)):
                raise NoFixError("other code may change what is in it")
        body = self.body(lambda leaf, depth: self.text(leaf.value, leaf.statement, depth))
        return self.finish(members.add_property(self.constructor, self.name, body), note, risk)

    def finish(self, member: list[Edit], note: str, risk: str) -> Fix:
        """Complete the fix with the constructor's edits. Call it after `body`."""
        source, stores = self.target.source, self._rescoper.stores
        changes: dict[ast.stmt, list[str]] = {s: [] for s in self._assignments}
        for branch in self._whole_branches():
            inner = set(syntax.statements(branch))
            if inner.isdisjoint(stores):
                changes = {s: [] for s in (*changes, branch) if s not in inner}
        edits = []
        for statement, lines in stores.items():
            if statement in changes:
                changes[statement] = list(lines)
            elif source.text.startswith("elif", source.span(statement)[0]):
                raise NoFixError("a variable would have to be stored ahead of an `elif`")
            else:
                # One edit for each line, as another fix may add the same one.
                for line in lines:
                    edits += rewrite.insert_before(source, statement, line)
        edits += members.replace_statements(self.constructor, changes)
        is_pickled = bool(stores) and pickles_a_model(self.target.program, self.target.file)
        risk = self._rescoper.risk or (_PICKLED if is_pickled else risk)
        return Fix.of(note, [*edits, *member], risk)


def _split(value: ast.expr, statement: ast.stmt) -> Tree:
    if not isinstance(value, ast.IfExp):
        return Leaf(value, statement)
    sides = _split(value.body, statement), _split(value.orelse, statement)
    return Fork(value.test, statement, sides)


def _is_an_iterator(node: ast.expr) -> bool:
    made_by = syntax.last_name(getattr(node, "func", None))
    return isinstance(node, ast.GeneratorExp) or made_by in ("zip", "enumerate", "reversed")


def _always_assigns(body: list[ast.stmt], assignments: list[ast.stmt]) -> bool:
    return any(
        _always_assigns(s.body, assignments) and _always_assigns(s.orelse, assignments)
        if isinstance(s, ast.If)
        else s in assignments or isinstance(s, ast.Raise)
        for s in body
    )


def _expects_errors(program: Program, cls: Class) -> bool:
    """Whether the class is constructed under `try`, or under a test's `raises`."""
    around = (
        p for _, use in program.references(cls.file, cls.name) if use.call for p in use.parents
    )
    return any(
        getattr(parent, "handlers", None)
        or any(syntax.calls_in(i, "raises", "assertRaises") for i in getattr(parent, "items", ()))
        for parent in around
    )


def _enclosed(expression: str) -> str:
    """Put parentheses around code that spans lines and relied on them."""
    try:
        ast.parse(expression, mode="eval")
    except SyntaxError:
        return f"({expression})"
    return expression
