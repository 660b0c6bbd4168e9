"""A property in place of a container of layers that the constructor fills step by step."""

import ast

from dpfix.analysis.domain.values import Attribute
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.copies import pickles_a_model
from dpfix.analysis.queries.modules.uses import attribute_uses
from dpfix.source.edits import Edit
from dpfix.transforms.containers.filling import (
    Addition,
    Filling,
    additions_in,
    code_of,
    filling_of,
    is_a_dict,
    is_assigned_once,
    is_only_filled,
    is_set_by_hand,
    module_list_with,
    name_of,
    only_the_method_changes,
    registered_name,
)
from dpfix.transforms.containers.respelling import registers_all_of
from dpfix.transforms.edits import members, rewrite
from dpfix.transforms.target import Target


def as_property(target: Target, attribute: Attribute) -> list[Edit] | None:
    filling = filling_of(target, attribute)
    if filling is None:
        return None
    if edits := _registered_at_once(filling):
        return edits
    additions = additions_in(filling, filling.uses)
    if not additions:
        return None
    return (
        _as_literal(filling, additions)
        or _beside_a_module_list(filling, additions)
        or _by_names(filling, additions)
    )


def _returning(filling: Filling, code: str) -> list[Edit]:
    return members.add_property(filling.method, filling.name, [f"return {code}"])


def _registered_at_once(filling: Filling) -> list[Edit] | None:
    """Once the whole list has been registered, the constructor needs it only as a variable."""
    method, local = filling.method, filling.name.lstrip("_")
    statement = filling.uses[-1].statement
    is_taken = local in method.local_names or any(not m.receiver for m in method.mentions(local))
    if is_taken or statement not in getattr(method.node, "body", ()):
        return None
    program = filling.target.program
    building = mutations.functions_that_build(program, filling.cls)
    others = (use for _, use in attribute_uses(program, filling.cls, filling.name))
    if any(use.function in building and use.function is not method.node for use in others):
        return None
    lookup = _from_a_container(filling, statement) or _from_numbers(filling, statement, local)
    source = filling.target.source
    edits = [edit for use in filling.uses for edit in rewrite.replace(source, use.node, local)]
    return edits + lookup if lookup else None


def _from_a_container(filling: Filling, statement: ast.stmt) -> list[Edit] | None:
    """`self.body = nn.Sequential(*self.layers)`."""
    if isinstance(statement, ast.Assign):
        container = statement.targets[0]
        if registers_all_of(filling.method, statement.value, filling.uses[-1].node):
            if only_the_method_changes(filling, container, after=statement):
                return _returning(filling, f"list({ast.unparse(container)})")
    return None


def _from_numbers(filling: Filling, statement: ast.stmt, local: str) -> list[Edit] | None:
    """`for i, layer in enumerate(self.layers): self.add_module(str(i), layer)`."""
    match statement:
        case ast.For(
            ast.Tuple([ast.Name(index), layer]),
            ast.Call(ast.Name("enumerate"), [listed], []),
            [ast.Expr(call)],
            [],
        ) if listed is filling.uses[-1].node:
            name, count = registered_name(call, layer), _new_attribute(filling, "count")
            if name is None or count is None or is_set_by_hand(filling, name):
                return None
            if syntax.identifiers(name) - {"str", "format"} == {index}:
                source = filling.target.source
                code = f"[getattr(self, {code_of(filling, name)}) for {index} in range({count})]"
                counted = rewrite.insert_before(source, statement, f"{count} = len({local})")
                return counted + _returning(filling, code)
    return None


def _as_literal(filling: Filling, additions: list[Addition]) -> list[Edit] | None:
    """A few appends of attributes, which always run."""
    if (
        is_a_dict(filling)
        or not is_only_filled(filling)
        or not all(
            a.statement in getattr(filling.method.node, "body", ())
            and is_assigned_once(filling, a.member)
            for a in additions
        )
    ):
        return None
    listed = ", ".join(ast.unparse(addition.member) for addition in additions)
    return _without(filling, additions, _returning(filling, f"[{listed}]"))


def _without(filling: Filling, additions: list[Addition], edits: list[Edit]) -> list[Edit]:
    """Takes out the container's statements. Their comments stay."""
    source, changes = filling.target.source, {}
    for statement in (filling.creation, *(addition.statement for addition in additions)):
        lines = syntax.lines_text(source, statement).split("\n")
        changes[statement] = [line[line.index("#") :] for line in lines if "#" in line]
    return members.replace_statements(filling.method, changes) + edits


def _beside_a_module_list(filling: Filling, additions: list[Addition]) -> list[Edit] | None:
    """Each layer is also appended to a ModuleList, alone or with its settings in a tuple."""
    addition, source = additions[0], filling.target.source
    if len(additions) > 1 or is_a_dict(filling) or not is_only_filled(filling):
        return None
    member = addition.member
    parts = member.elts if isinstance(member, ast.Tuple) else [member]
    lists = [module_list_with(filling, addition, part) for part in parts]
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


def _new_attribute(filling: Filling, suffix: str) -> str | None:
    program, stem = filling.target.program, filling.name.strip("_")
    if pickles_a_model(program, filling.target.file):
        return None
    wanted = f"_{stem.removesuffix('s')}_{suffix}"
    # `_layer_names` belongs to the fix that looks each layer up.
    wanted = wanted.lstrip("_") if wanted == "_layer_names" else wanted
    name = members.free_name(program, filling.cls, wanted, f"_{stem}_{suffix}")
    return name and f"self.{name}"


def _renamed(filling: Filling, additions: list[Addition], code: str) -> list[Edit]:
    nodes = dict.fromkeys([filling.creation.targets[0], *(a.container for a in additions)])
    return [edit for node in nodes for edit in rewrite.replace(filling.target.source, node, code)]


def _by_names(filling: Filling, additions: list[Addition]) -> list[Edit] | None:
    """The constructor collects the layers' names, and the property looks them up."""
    names = [name_of(filling, addition) for addition in additions]
    kept = _new_attribute(filling, "names") if all(names) else None
    if kept is None:
        return None
    edits = _renamed(filling, additions, kept)
    for addition, name in zip(additions, names, strict=True):
        edits += rewrite.replace(filling.target.source, addition.member, name)
    if is_a_dict(filling):
        code = f"{{key: getattr(self, name) for key, name in {kept}.items()}}"
    else:
        code = f"[getattr(self, name) for name in {kept}]"
    return edits + _returning(filling, code)
