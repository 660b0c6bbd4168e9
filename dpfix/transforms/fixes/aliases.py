"""Makes forward look up aliased layers through `self`, so that a replica finds its own."""

import ast

from dpfix.analysis import (
    OWN_LAYER,
    Assignment,
    Attribute,
    Class,
    Function,
    Holder,
    Program,
    Site,
    attribute_uses,
    held_layers,
    is_replaced,
    only_reads,
    registration_of,
    syntax,
)
from dpfix.source.edits import Edit
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.target import Target

NAMES = "_layer_names"


def as_property(target: Target, cls: Class, attribute: Attribute) -> list[Edit] | None:
    """`self.blocks = [self.a, self.b]` becomes a property that builds the list on each read."""
    site = attribute.assignments[0].site
    node, function, source = site.node, site.function, target.source
    if not (target.holds(site) and function and function.name == "__init__" and function.owner):
        return None
    assert isinstance(function.node, ast.FunctionDef)
    if not isinstance(node, ast.Assign) or node not in function.node.body or len(node.targets) > 1:
        return None
    if not isinstance(node.value, ast.List | ast.Tuple) or not rewrite.stands_alone(source, node):
        return None
    attributes = target.program.blueprint(cls).module.attributes or {}
    for member in node.value.elts:
        named = (
            attributes.get(member.attr)
            if isinstance(member, ast.Attribute) and syntax.is_self(member.value)
            else None
        )
        if named is None or len(named.assignments) > 1:
            return None
    for file, mention in attribute_uses(target.program, cls, attribute.name):
        if mention.parent is not node and (
            mention.is_store or not only_reads(target.program, file, mention)
        ):
            return None
    outer = rewrite.indentation(source, function.node)
    start, end = rewrite.line_span(source, node)
    value = source.text[source.span(node.value)[0] : end]
    lines = [
        "",
        f"{outer}@property",
        f"{outer}def {attribute.name}(self):",
        f"{rewrite.indentation(source, node)}return {value}",
    ]
    if node is function.node.body[-1]:
        blank_before = source.text[start - 2 : start] == "\n\n"
        return [Edit(start, end, "\n".join(lines[blank_before:]))]
    return [Edit(start, end + 1, ""), *rewrite.insert_after(source, function.node, lines)]


def outlives_a_layer(program: Program, cls: Class, attribute: Attribute) -> bool:
    """Whether other code replaces a registered layer, of which the container keeps the old one."""
    members = held_layers(program, attribute)
    attributes = program.attributes(cls).values()
    return any(
        other.value in members and is_replaced(program, cls, other.name) for other in attributes
    )


def is_recorded(program: Program, cls: Class, attribute: Attribute) -> bool:
    """Whether the constructor notes the layers' names after it has made the container."""
    names = program.attributes(cls).get(NAMES)
    return (
        names is not None
        and names.assignments[-1].order > _last_step(program, cls, attribute).order
    )


def _last_step(program: Program, cls: Class, attribute: Attribute) -> Assignment:
    """The last assignment of the container, or of a layer in it."""
    members = held_layers(program, attribute)
    others = program.attributes(cls).values()
    steps = [a for other in others for a in other.assignments if a.value in members and not a.late]
    return max([*steps, *attribute.assignments], key=lambda assignment: assignment.order)


def by_name(target: Target, holder: Holder, siblings: list[Holder]) -> list[Edit] | None:
    """Notes each layer's name in the constructor, and looks it up at each use in this file.

    Each half is harmless alone, so a base class and its subclass may be fixed separately.
    """
    program, attribute, source = target.program, holder.attribute, target.source
    cls = attribute.owner
    assert cls
    nested = any(_needs_paths(program, other) for other in siblings)
    if nested and not target.options.supports(1, 9):
        return None
    edits: list[Edit] = []
    constructor = _outermost(_last_step(program, cls, attribute).site)
    if not is_recorded(program, cls, attribute):
        if constructor is None or not _ends_plainly(constructor):
            return None
        if constructor.file is target.file:
            walk = "named_modules()" if nested else "named_children()"
            edits += _at_end(
                target,
                constructor,
                f"self.{NAMES} = {{layer: name for name, layer in self.{walk}}}",
            )
    for use in holder.uses:
        if use.looked_up:
            continue
        function = use.site.function
        while function and not function.owner:
            function = function.outer
        if (
            function is None
            or function.owner not in program.lineage(cls).classes
            or not function.is_method
        ):
            return None
        if function.positional[0].arg != "self":
            return None
        if target.holds(use.site):
            assert function.owner and isinstance(use.site.node, ast.expr)
            edits += rewrite.pass_to(source, use.site.node, f"self.{OWN_LAYER}")
            if not program.lineage(function.owner).declares(OWN_LAYER):
                edits += _lookup_method(target, function.owner, nested)
    return list(dict.fromkeys(edits))


def _needs_paths(program: Program, holder: Holder) -> bool:
    cls = holder.attribute.owner
    assert cls
    used = [*held_layers(program, holder.attribute), *(use.value for use in holder.uses)]
    return any(registration_of(program, cls, value) == "nested" for value in used)


def _outermost(site: Site) -> Function | None:
    """The constructor, or other method, that finishes what the site's own class builds."""
    owner = site.function.owner if site.function else None
    chain = [site, *site.callers()]
    return (
        [s.function for s in chain if s.function and s.function.owner is owner][-1]
        if owner
        else None
    )


def _ends_plainly(function: Function) -> bool:
    returns = any(isinstance(node, ast.Return) for node in ast.walk(function.node))
    return not returns and [parameter.arg for parameter in function.positional[:1]] == ["self"]


def _at_end(target: Target, function: Function, line: str) -> list[Edit]:
    assert isinstance(function.node, ast.FunctionDef)
    indent = rewrite.indentation(target.source, function.node.body[0])
    return rewrite.insert_after(target.source, function.node, [indent + line])


def _lookup_method(target: Target, cls: Class, nested: bool) -> list[Edit]:
    lookup = "self.get_submodule(name)" if nested else "getattr(self, name, layer)"
    names = spelling.string(Site(cls.file, cls.node), NAMES)
    body = [
        "# In a DataParallel replica, a plain container still holds the original's layers.",
        f"name = getattr(self, {names}, {{}}).get(layer)",
        f"return layer if name is None else {lookup}",
    ]
    return rewrite.add_method(target.source, cls.node, f"{OWN_LAYER}(self, layer)", body)
