"""A property in place of a container of layers that the constructor fills step by step."""

import ast
import re
from dataclasses import dataclass

from dpfix.analysis import (
    Attribute,
    Class,
    Function,
    Site,
    attribute_uses,
    is_reflected,
    only_reads,
    pickles_a_model,
    subclasses,
    syntax,
)
from dpfix.source.edits import Edit
from dpfix.transforms.fixes import members, rewrite, spelling
from dpfix.transforms.fixes.respelling import registers_all_of
from dpfix.transforms.target import Target


@dataclass(frozen=True, slots=True)
class _Addition:
    """A member of the first literal, or of an `append`, `extend`, `+=` or `[key] =`."""

    container: ast.expr
    statement: ast.stmt
    member: ast.expr


@dataclass(frozen=True, slots=True)
class _Filling:
    target: Target
    cls: Class
    name: str
    method: Function
    creation: ast.Assign
    uses: list[syntax.Mention]
    """All those in the method."""


def as_property(target: Target, attribute: Attribute) -> list[Edit] | None:
    program, name, first = target.program, attribute.name, attribute.assignments[0]
    method, creation = first.site.function, first.site.node
    if not (method and method.owner and target.holds(first.site) and not first.late):
        return None
    if not isinstance(creation, ast.Assign) or syntax.assigned_value(creation, name) is None:
        return None
    cls = method.owner
    relatives = [*program.lineage(cls).classes, *subclasses(program, cls)]
    if any(name in c.methods or name in c.constants for c in relatives):
        return None
    if not members.ends_plainly(method) or is_reflected(program, cls, name, "set"):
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
    filling = _Filling(target, cls, name, method, creation, inside)
    if edits := _registered_at_once(filling):
        return edits
    additions = _additions(filling, inside)
    if not additions:
        return None
    return (
        _as_literal(filling, additions)
        or _beside_a_module_list(filling, additions)
        or _by_names(filling, additions)
    )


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


def _additions(filling: _Filling, uses: list[syntax.Mention]) -> list[_Addition] | None:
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
            found += [_Addition(use.node, use.statement, member) for member in added]
    return found


def _is_a_dict(filling: _Filling) -> bool:
    made = filling.creation.value
    return isinstance(made, ast.Dict) or syntax.last_name(getattr(made, "func", None)).endswith(
        "ict"
    )


def _is_in_a_loop(parents: tuple[ast.AST, ...]) -> bool:
    return any(isinstance(parent, ast.For | ast.While) for parent in parents)


def _is_only_filled(filling: _Filling) -> bool:
    """Whether the constructor just appends to the list, and never looks into it."""
    changes = (use for use in filling.uses if not isinstance(use.parent, ast.Subscript))
    return sum(_added_by(use) is not None for use in changes) == len(filling.uses)


def _is_own(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and syntax.is_self(node.value)


def _is_assigned_once(filling: _Filling, node: ast.expr) -> bool:
    if not _is_own(node):
        return False
    uses = attribute_uses(filling.target.program, filling.cls, syntax.last_name(node))
    stores = [use for _, use in uses if use.is_store]
    return len(stores) == 1 and not _is_in_a_loop(stores[0].parents)


def _returning(filling: _Filling, code: str) -> list[Edit]:
    return members.add_property(filling.method, filling.name, [f"return {code}"])


def _registered_at_once(filling: _Filling) -> list[Edit] | None:
    """Once the whole list has been registered, the constructor needs it only as a variable."""
    method, local = filling.method, filling.name.lstrip("_")
    statement = filling.uses[-1].statement
    is_taken = local in method.local_names or any(not m.receiver for m in method.mentions(local))
    if is_taken or statement not in getattr(method.node, "body", ()):
        return None
    program = filling.target.program
    building = {function.node for function in program.blueprint(filling.cls).facts.entered}
    others = (use for _, use in attribute_uses(program, filling.cls, filling.name))
    if any(use.function in building and use.function is not method.node for use in others):
        return None
    lookup = _from_a_container(filling, statement) or _from_numbers(filling, statement, local)
    source = filling.target.source
    edits = [edit for use in filling.uses for edit in rewrite.replace(source, use.node, local)]
    return edits + lookup if lookup else None


def _from_a_container(filling: _Filling, statement: ast.stmt) -> list[Edit] | None:
    """`self.body = nn.Sequential(*self.layers)`."""
    if isinstance(statement, ast.Assign):
        container = statement.targets[0]
        if registers_all_of(filling.method, statement.value, filling.uses[-1].node):
            if _only_the_method_changes(filling, container, after=statement):
                return _returning(filling, f"list({ast.unparse(container)})")
    return None


def _from_numbers(filling: _Filling, statement: ast.stmt, local: str) -> list[Edit] | None:
    """`for i, layer in enumerate(self.layers): self.add_module(str(i), layer)`."""
    match statement:
        case ast.For(
            ast.Tuple([ast.Name(index), layer]),
            ast.Call(ast.Name("enumerate"), [listed], []),
            [ast.Expr(call)],
            [],
        ) if listed is filling.uses[-1].node:
            name, count = _registered_name(call, layer), _new_attribute(filling, "count")
            if name is None or count is None or _is_set_by_hand(filling, name):
                return None
            if syntax.identifiers(name) - {"str", "format"} == {index}:
                source = filling.target.source
                code = f"[getattr(self, {_copied(filling, name)}) for {index} in range({count})]"
                counted = rewrite.insert_before(source, statement, f"{count} = len({local})")
                return counted + _returning(filling, code)
    return None


def _only_the_method_changes(filling: _Filling, container: ast.expr, after: ast.stmt) -> bool:
    program = filling.target.program
    return _is_assigned_once(filling, container) and not any(
        syntax.last_name(use.parent) in ("append", "extend", "insert", "add_module", "pop")
        or (isinstance(use.parent, ast.Subscript) and use.outward().is_store)
        for _, use in attribute_uses(program, filling.cls, syntax.last_name(container))
        if use.function is not filling.method.node or use.node.lineno > after.lineno
    )


def _as_literal(filling: _Filling, additions: list[_Addition]) -> list[Edit] | None:
    """A few appends of attributes, which always run."""
    if (
        _is_a_dict(filling)
        or not _is_only_filled(filling)
        or not all(
            a.statement in getattr(filling.method.node, "body", ())
            and _is_assigned_once(filling, a.member)
            for a in additions
        )
    ):
        return None
    listed = ", ".join(ast.unparse(addition.member) for addition in additions)
    return _without(filling, additions, _returning(filling, f"[{listed}]"))


def _without(filling: _Filling, additions: list[_Addition], edits: list[Edit]) -> list[Edit]:
    """Takes out the container's statements. Their comments stay."""
    source, changes = filling.target.source, {}
    for statement in (filling.creation, *(addition.statement for addition in additions)):
        lines = syntax.lines_text(source, statement).split("\n")
        changes[statement] = [line[line.index("#") :] for line in lines if "#" in line]
    return members.replace_statements(filling.method, changes) + edits


def _copied(filling: _Filling, node: ast.expr) -> str:
    """A node's code, without the comments that it may have if it spans lines."""
    code = filling.target.source.segment(node)
    return ast.unparse(node) if "\n" in code else code


def _beside_a_module_list(filling: _Filling, additions: list[_Addition]) -> list[Edit] | None:
    """Each layer is also appended to a ModuleList, alone or with its settings in a tuple."""
    addition, source = additions[0], filling.target.source
    if len(additions) > 1 or _is_a_dict(filling) or not _is_only_filled(filling):
        return None
    member = addition.member
    parts = member.elts if isinstance(member, ast.Tuple) else [member]
    lists = [_module_list_with(filling, addition, part) for part in parts]
    if parts == [member]:
        code = f"list({lists[0]})"
        return _without(filling, additions, _returning(filling, code)) if lists[0] else None
    settings = [part for part, listed in zip(parts, lists, strict=True) if not listed]
    if not settings:
        return _without(filling, additions, _returning(filling, f"list(zip({', '.join(lists)}))"))
    kept = _new_attribute(filling, "settings")
    if kept is None or not any(lists) or not all(map(syntax.is_pure, settings)):
        return None
    if len(settings) == 1:
        code = f"list(zip({', '.join(listed or kept for listed in lists)}))"
        stored = source.segment(settings[0])
    elif all(isinstance(part, ast.Name) for part in parts):
        stored = f"({', '.join(map(source.segment, settings))})"
        layers = [source.segment(part) for part in parts if part not in settings]
        zipped = ", ".join([*filter(None, lists), kept])
        whole = ", ".join(map(source.segment, parts))
        code = f"[({whole}) for {', '.join([*layers, stored])} in zip({zipped})]"
    else:
        return None
    edits = _renamed(filling, additions, kept) + rewrite.replace(source, member, stored)
    return edits + _returning(filling, code)


def _module_list_with(filling: _Filling, addition: _Addition, layer: ast.expr) -> str:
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
            added = _additions(filling, [use for use in method.mentions(name) if use.is_own])
            is_same = added is not None and [a.statement for a in added] == [statement]
            if is_same and _only_the_method_changes(filling, listed, after=statement):
                return f"self.{name}"
    return ""


def _neighbours(method: Function, statement: ast.stmt, variable: ast.expr) -> list[ast.stmt]:
    """The simple statements around one, in which a variable has the same value."""
    if not isinstance(variable, ast.Name):
        return []
    block = members.block_of(method, statement)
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


def _new_attribute(filling: _Filling, suffix: str) -> str | None:
    program, stem = filling.target.program, filling.name.strip("_")
    if pickles_a_model(program, filling.target.file):
        return None
    wanted = (f"_{stem.removesuffix('s')}_{suffix}", f"_{stem}_{suffix}")
    # `_layer_names` belongs to the fix that looks each layer up.
    name = members.free_name(program, filling.cls, *(w for w in wanted if w != "_layer_names"))
    return name and f"self.{name}"


def _renamed(filling: _Filling, additions: list[_Addition], code: str) -> list[Edit]:
    nodes = dict.fromkeys([filling.creation.targets[0], *(a.container for a in additions)])
    return [edit for node in nodes for edit in rewrite.replace(filling.target.source, node, code)]


def _by_names(filling: _Filling, additions: list[_Addition]) -> list[Edit] | None:
    """The constructor collects the layers' names, and the property looks them up."""
    names = [_name_of(filling, addition) for addition in additions]
    kept = _new_attribute(filling, "names") if all(names) else None
    if kept is None:
        return None
    edits = _renamed(filling, additions, kept)
    for addition, name in zip(additions, names, strict=True):
        edits += rewrite.replace(filling.target.source, addition.member, name)
    if _is_a_dict(filling):
        code = f"{{key: getattr(self, name) for key, name in {kept}.items()}}"
    else:
        code = f"[getattr(self, name) for name in {kept}]"
    return edits + _returning(filling, code)


def _name_of(filling: _Filling, addition: _Addition) -> str:
    """Code for the name under which a layer is registered. Empty if that does not show."""
    method, layer, source = filling.method, addition.member, filling.target.source
    site = Site(method.file, layer, method)
    if _is_assigned_once(filling, layer):
        return spelling.string(site, syntax.last_name(layer))
    if isinstance(layer, ast.Call) and syntax.last_name(layer.func) == "getattr":
        return _copied(filling, layer.args[1]) if syntax.is_self(layer.args[0]) else ""
    for statement in _neighbours(method, addition.statement, layer):
        value = getattr(statement, "value", layer)
        stored = list(syntax.stores(statement))
        own = [node for node in stored if _is_assigned_once(filling, node)]
        if own and any(syntax.same_code(node, layer) for node in (value, *stored)):
            return spelling.string(site, syntax.last_name(own[0]))
        if (name := _registered_name(value, layer)) and all(
            statement in _neighbours(method, addition.statement, variable)
            for variable in ast.walk(name)
            if isinstance(variable, ast.Name)
        ):
            if _is_in_a_loop(syntax.parents_of(source, name)) and not syntax.identifiers(name):
                return ""  # Each layer takes the place of the one before.
            return "" if _is_set_by_hand(filling, name) else _copied(filling, name)
    return ""


def _is_set_by_hand(filling: _Filling, name: ast.expr) -> bool:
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


def _registered_name(node: ast.expr, layer: ast.expr) -> ast.expr | None:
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
