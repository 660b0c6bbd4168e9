"""Makes forward look up aliased layers through `self`, so that a replica finds its own."""

import ast

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.values import Assignment, Attribute, Items, Module, Site
from dpfix.analysis.libraries.modules.stale import OWN_LAYER
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.queries.devices.weights import is_replaced
from dpfix.analysis.queries.modules import mutations
from dpfix.analysis.queries.modules.holders import Holder, held_layers, registration_of
from dpfix.analysis.queries.modules.uses import attribute_uses
from dpfix.analysis.queries.wrappers.wrapping import contents
from dpfix.source.edits import Edit
from dpfix.transforms.containers import layer_lists
from dpfix.transforms.containers.deferring import Change, Deferral
from dpfix.transforms.containers.respelling import NotMovableError
from dpfix.transforms.edits import members, rewrite, spelling
from dpfix.transforms.target import Target

NAMES = "_layer_names"


def as_property(target: Target, attribute: Attribute) -> Change | None:
    """`self.blocks = [self.a, self.b]` becomes a property that builds the list on each read."""
    try:
        return Deferral(target, attribute).as_property()
    except NotMovableError:
        edits = layer_lists.as_property(target, attribute)
        return Change(edits) if edits else None


def at_reads(target: Target, cls: Class, holder: Holder) -> list[Edit] | None:
    """Writes `(self.a, self.b)` where it is read, if a Parameter has its name in another mode."""
    program, attribute, source = target.program, holder.attribute, target.source
    listed = [step for step in attribute.assignments if type(step.value) is Items]
    others = [step for step in attribute.assignments if step not in listed]
    if len(listed) != 1 or not others or not target.holds(listed[0].site):
        return None
    site = listed[0].site
    value = syntax.assigned_value(site.node, attribute.name)
    if not (isinstance(value, ast.Tuple | ast.List) and site.function):
        return None
    assert isinstance(site.node, ast.stmt)
    if not rewrite.stands_alone(source, site.node) or not all(
        isinstance(member, ast.Attribute) and syntax.is_self(member.value) for member in value.elts
    ):
        return None
    code = ("({})" if isinstance(value, ast.Tuple) else "[{}]").format(
        ", ".join(map(source.segment, value.elts)) + "," * (len(value.elts) == 1)
    )
    branches = {
        origin.site.node: origin.site.branch
        for path in target.forward_paths
        for origin in path.facts.origins
    }
    assigned = {step.site.node for step in attribute.assignments}
    edits = rewrite.remove_statement(source, site.node)
    for file, use in attribute_uses(program, cls, attribute.name):
        if use.parent in assigned:
            continue
        branch = branches.get(use.node)
        if branch is None or file is not target.file:
            return None
        if all(exclude_each_other(branch, other.site.branch) for other in others):
            edits += rewrite.replace(source, use.node, code)
        elif not exclude_each_other(branch, site.branch):
            return None
    return edits if len(members.block_of(source, site.node)) > 1 else None


def outlives_a_layer(program: Program, cls: Class, attribute: Attribute) -> bool:
    """Whether other code replaces a registered layer, of which the container keeps the old one."""
    layers = held_layers(program, attribute)
    constructor = _outermost(attribute.assignments[0].site)
    building = mutations.functions_that_build(program, (constructor and constructor.owner) or cls)
    for other in program.attributes(cls).values():
        if other.value in layers and is_replaced(program, cls, other.name, within=False):
            return True
        holding = [
            step.site.node
            for step in other.assignments
            if type(step.value) is Module
            and any(m in layers for m in contents(program, step.value))
        ]
        for _, use in attribute_uses(program, cls, other.name) if holding else ():
            is_later = use.function not in building and use.statement not in holding
            if is_later and mutations.swaps_a_layer(use):
                return True
    return False


def is_recorded(program: Program, cls: Class, attribute: Attribute) -> bool:
    """Whether the constructor notes the layers' names after it has made the container."""
    names = program.attributes(cls).get(NAMES)
    return (
        names is not None
        and names.assignments[-1].order > _last_step(program, cls, attribute).order
    )


def _last_step(program: Program, cls: Class, attribute: Attribute) -> Assignment:
    """The last assignment of the container, or of a layer in it."""
    layers = held_layers(program, attribute)
    others = program.attributes(cls).values()
    steps = [a for other in others for a in other.assignments if a.value in layers and not a.late]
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
        if constructor is None or not members.ends_plainly(constructor):
            return None
        if constructor.file is target.file:
            walk = "named_modules()" if nested else "named_children()"
            edits += members.add_at_end(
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


def _lookup_method(target: Target, cls: Class, nested: bool) -> list[Edit]:
    lookup = "self.get_submodule(name)" if nested else "getattr(self, name, layer)"
    names = spelling.string(Site(cls.file, cls.node), NAMES)
    body = [
        "# In a DataParallel replica, a plain container still holds the original's layers.",
        f"name = getattr(self, {names}, {{}}).get(layer)",
        f"return layer if name is None else {lookup}",
    ]
    return rewrite.add_method(target.source, cls.node, f"{OWN_LAYER}(self, layer)", body)
