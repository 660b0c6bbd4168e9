"""How a constructor fills a container step by step, and under which names its layers are kept."""

import ast
import re
from dataclasses import dataclass

from dpfix.analysis.domain.values import Attribute, Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.container_uses import only_reads
from dpfix.analysis.queries.modules.uses import attribute_uses
from dpfix.transforms.edits import members, spelling
from dpfix.transforms.target import Target


@dataclass(frozen=True, slots=True)
class Addition:
    """A member of the first literal, or of an `append`, `extend`, `+=` or `[key] =`."""

    container: ast.expr
    statement: ast.stmt
    member: ast.expr


@dataclass(frozen=True, slots=True)
class Filling:
    target: Target
    cls: Class
    name: str
    method: Function
    creation: ast.Assign
    uses: list[syntax.Mention]
    """All those in the method."""


def filling_of(target: Target, attribute: Attribute) -> Filling | None:
    """None unless one method fills the container, and other code only reads it."""
    program, name, first = target.program, attribute.name, attribute.assignments[0]
    method, creation = first.site.function, first.site.node
    if not (method and method.owner and target.holds(first.site) and not first.late):
        return None
    if not isinstance(creation, ast.Assign) or syntax.assigned_value(creation, name) is None:
        return None
    cls = method.owner
    if program.lineage(cls).declares(name) or members.overriding(program, cls, name):
        return None
    if not (members.ends_plainly(method) and members.can_define(program, cls, name)):
        return None
    inside = []
    for file, use in attribute_uses(program, cls, name):
        if use.function is method.node and use.is_own:
            inside.append(use)
        elif use.is_store or not only_reads(program, file, use):
            return None
    if creation not in getattr(method.node, "body", ()) or isinstance(
        creation.targets[0], ast.Tuple
    ):
        return None
    return Filling(target, cls, name, method, creation, inside)


def _listed(node: ast.expr) -> list[ast.expr] | None:
    """The members of a literal, or none for `dict()` and its kin."""
    if isinstance(node, ast.Call):
        is_a_container = syntax.last_name(node.func) in (
            "list",
            "dict",
            "OrderedDict",
            "ModuleList",
        )
        return [] if is_a_container and not (node.args or node.keywords) else None
    if isinstance(node, ast.Dict):
        return node.values if all(node.keys) else None
    return node.elts if isinstance(node, ast.List) else None


def _added_by(use: syntax.Mention) -> list[ast.expr] | None:
    """None if a statement does not plainly fill the container."""
    match use.statement:
        case ast.Assign([stored], value) | ast.AugAssign(stored, ast.Add(), value) if (
            stored is use.node
        ):
            return _listed(value)
        case ast.Assign([ast.Subscript(stored, key)], value) if stored is use.node:
            return None if isinstance(key, ast.Slice) else [value]
        case ast.Expr(ast.Call(ast.Attribute(owner, method), [value])) if owner is use.node:
            return [value] if method == "append" else _listed(value) if method == "extend" else None
    return None


def additions_in(filling: Filling, uses: list[syntax.Mention]) -> list[Addition] | None:
    """None if the container is changed in another way too."""
    found = []
    for use in uses:
        added, is_assigned = _added_by(use), use.is_store and isinstance(use.parent, ast.Assign)
        if added is None:
            if use.is_store or not only_reads(filling.target.program, filling.target.file, use):
                return None
        elif (is_assigned and use is not uses[0]) or not members.all_stand_alone(
            filling.method, [use.statement]
        ):
            return None
        else:
            found += [Addition(use.node, use.statement, member) for member in added]
    return found


def is_a_dict(filling: Filling) -> bool:
    made = filling.creation.value
    return isinstance(made, ast.Dict) or syntax.last_name(getattr(made, "func", None)).endswith(
        "ict"
    )


def _is_in_a_loop(parents: tuple[ast.AST, ...]) -> bool:
    return any(isinstance(parent, ast.For | ast.While) for parent in parents)


def is_only_filled(filling: Filling) -> bool:
    """Whether the constructor just appends to the list, and never looks into it."""
    changes = (use for use in filling.uses if not isinstance(use.parent, ast.Subscript))
    return sum(_added_by(use) is not None for use in changes) == len(filling.uses)


def _is_own(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and syntax.is_self(node.value)


def is_assigned_once(filling: Filling, node: ast.expr) -> bool:
    if not _is_own(node):
        return False
    uses = attribute_uses(filling.target.program, filling.cls, syntax.last_name(node))
    stores = [use for _, use in uses if use.is_store]
    return len(stores) == 1 and not _is_in_a_loop(stores[0].parents)


def only_the_method_changes(filling: Filling, container: ast.expr, after: ast.stmt) -> bool:
    program = filling.target.program
    return is_assigned_once(filling, container) and not any(
        mutations.changed_part(use)
        for _, use in attribute_uses(program, filling.cls, syntax.last_name(container))
        if use.function is not filling.method.node or use.node.lineno > after.lineno
    )


def code_of(filling: Filling, node: ast.expr) -> str:
    """A node's code, without the comments that it may have if it spans lines."""
    code = filling.target.source.segment(node)
    return ast.unparse(node) if "\n" in code else code


def module_list_with(filling: Filling, addition: Addition, layer: ast.expr) -> str:
    """The ModuleList that gets this layer in the same block, and no other layer."""
    method = filling.method
    for statement in _neighbours(method, addition.statement, layer):
        for call in syntax.calls_in(statement, "append"):
            listed = getattr(call.func, "value", call)
            if not (_is_own(listed) and syntax.same_code(call.args[0], layer)):
                continue
            name = syntax.last_name(listed)
            attribute = filling.target.program.attributes(filling.cls).get(name)
            if attribute is None or getattr(attribute.value, "layer", "") != "ModuleList":
                continue
            added = additions_in(filling, [use for use in method.mentions(name) if use.is_own])
            is_same = added is not None and [a.statement for a in added] == [statement]
            if is_same and only_the_method_changes(filling, listed, after=statement):
                return f"self.{name}"
    return ""


def _neighbours(method: Function, statement: ast.stmt, variable: ast.expr) -> list[ast.stmt]:
    """The simple statements around one, in which a variable has the same value."""
    if not isinstance(variable, ast.Name):
        return []
    block = members.block_of(method.file.source, statement)
    here = block.index(statement)
    stored = [use.parents for use in method.mentions(variable.id) if use.is_store]
    breaks = [
        index
        for index, other in enumerate(block)
        if any(other in parents for parents in stored)
        or any(isinstance(s, ast.Continue | ast.Break) for s in syntax.statements(other))
    ]
    start = max((index for index in breaks if index <= here), default=0)
    end = min((index for index in breaks if index > here), default=len(block))
    return [other for other in block[start:end] if isinstance(other, ast.Expr | ast.Assign)]


def name_of(filling: Filling, addition: Addition) -> str:
    """Code for the name under which a layer is registered. Empty if that does not show."""
    method, layer = filling.method, addition.member
    site = Site(method.file, layer, method)
    if is_assigned_once(filling, layer):
        return spelling.string(site, syntax.last_name(layer))
    if isinstance(layer, ast.Call) and syntax.last_name(layer.func) == "getattr":
        return code_of(filling, layer.args[1]) if syntax.is_self(layer.args[0]) else ""
    for statement in _neighbours(method, addition.statement, layer):
        value = getattr(statement, "value", layer)
        stored = list(syntax.stores(statement))
        own = [node for node in stored if is_assigned_once(filling, node)]
        if own and any(syntax.same_code(node, layer) for node in (value, *stored)):
            return spelling.string(site, syntax.last_name(own[0]))
        if (name := registered_name(value, layer)) and all(
            statement in _neighbours(method, addition.statement, variable)
            for variable in ast.walk(name)
            if isinstance(variable, ast.Name)
        ):
            is_kept = _differs_on_each_turn(method, name) and not is_set_by_hand(filling, name)
            return code_of(filling, name) if is_kept else ""
    return ""


def _differs_on_each_turn(method: Function, name: ast.expr) -> bool:
    """Under a name that a loop repeats, each layer takes the place of the one before."""
    stores = [use for use in method.mentions(*syntax.identifiers(name)) if use.is_store]
    if any(isinstance(use.parent, ast.AugAssign) for use in stores):
        return True
    values = (use.parent.value for use in stores if isinstance(use.parent, ast.Assign))
    variables = set().union(*map(syntax.identifiers, (name, *values)))
    loops = (p for p in syntax.parents_of(method.file.source, name) if _is_in_a_loop((p,)))
    return all(variables & syntax.identifiers(getattr(loop, "target", loop)) for loop in loops)


def is_set_by_hand(filling: Filling, name: ast.expr) -> bool:
    """`del net.block1` or `net.block1 = ...`, where the names are made from `"block"`."""
    program, file = filling.target.program, filling.target.file
    uses = filling.method.mentions(name.id) if isinstance(name, ast.Name) else []
    code = [name, *(use.statement for use in uses if use.is_store)]
    parts = (node.value for c in code for node in ast.walk(c) if isinstance(node, ast.Constant))
    text = next((part for part in parts if isinstance(part, str)), "")
    stem = re.split(r"\W", text)[0]
    users = (file.path, *program.imports.dependents(file.path)) if stem else ()
    words = {w for path in users for w in program.imports.words(path) if w.startswith(stem)}
    return any(program.calls(file, "delattr")) or any(
        use.is_store and use.receiver
        for word in words
        if word.removeprefix(stem).isdigit()
        for _, use in attribute_uses(program, filling.cls, word)
    )


def registered_name(node: ast.expr, layer: ast.expr) -> ast.expr | None:
    """`name` in `setattr(self, name, layer)` and `self.add_module(name, layer)`."""
    if not (isinstance(node, ast.Call) and node.args and syntax.same_code(node.args[-1], layer)):
        return None
    function = syntax.last_name(node.func)
    if function == "setattr" and syntax.is_self(node.args[0]):
        name = node.args[1]
    elif function in ("add_module", "register_parameter", "__setattr__") and _is_own(node.func):
        name = node.args[0]
    else:
        return None
    # `len(self.layers)` and the like may give something else a line later.
    is_fixed = "self" not in syntax.identifiers(name) and all(
        syntax.last_name(call.func) in ("str", "format") for call in syntax.calls_in(name)
    )
    return name if is_fixed else None
