"""Makes forward look up aliased layers through `self`, so that a replica finds its own."""

import ast
from collections.abc import Callable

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
from dpfix.transforms.containers.extraction import Extraction
from dpfix.transforms.containers.rescoping import REPLACED
from dpfix.transforms.devices import moves
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members, rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, first_safe, line_of
from dpfix.transforms.target import Target

_NAMES = "_layer_names"
_NOTE = "Look the layers up through `self`. Checkpoints do not change."


def look_up(target: Target, holder: Holder, relatives: list[Holder]) -> Fix:
    """Return the best fix for a container. `relatives` are those of related classes."""
    attribute, cls = holder.attribute, holder.attribute.owner
    assert cls
    risk = REPLACED if _outlives_a_layer(target.program, cls, attribute) else ""
    rungs: list[Callable[[], Fix]] = []
    if registrations(target.program, holder) & {"direct", "nested"}:
        rungs.append(lambda: Extraction(target, attribute).as_property(_NOTE, risk))
        if not holder.reads:
            rungs.append(lambda: _by_name(target, cls, holder, relatives, risk))
        rungs.append(lambda: Fix.of(_NOTE, _inlined(target, cls, attribute), risk))
    return first_safe(*rungs, lambda: _moved(target, holder, risk))


def registrations(program: Program, holder: Holder) -> set[str]:
    """Return the ways in which a container's layers are registered, as `registration_of` does."""
    cls = holder.attribute.owner
    assert cls
    layers = held_layers(program, holder.attribute) if program.lineage(cls).is_module else []
    return {registration_of(program, cls, layer) for layer in layers}


def _moved(target: Target, holder: Holder, risk: str) -> Fix:
    """Move the Parameters of a container where forward uses them."""
    plan = None if holder.uses else moves.at_uses(target.program, holder.reads)
    if plan is None or plan.files != {target.file}:
        raise NoFixError("its layers belong to another module")
    return Fix.of(_NOTE, (edit for _, edits in plan.steps for edit in edits), risk or plan.risk)


def _inlined(target: Target, cls: Class, attribute: Attribute) -> list[Edit]:
    """Write `(self.a, self.b)` at each read, if a Parameter has its name in another mode."""
    program, source = target.program, target.source
    listed = [step for step in attribute.assignments if type(step.value) is Items]
    others = [step for step in attribute.assignments if step not in listed]
    if len(listed) != 1 or not others or not target.holds(listed[0].site):
        raise NoFixError("it is not a container in just one mode")
    site = listed[0].site
    value = syntax.assigned_value(site.node, attribute.name)
    if not (
        isinstance(value, ast.Tuple | ast.List)
        and all(isinstance(m, ast.Attribute) and syntax.is_self(m.value) for m in value.elts)
        and isinstance(site.node, ast.stmt)
        and site.function
        and rewrite.stands_alone(source, site.node)
        and len(members.block_of(source, site.node)) > 1
    ):
        raise NoFixError("it is not a plain list of attributes")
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
            raise NoFixError("code outside forward uses it")
        if all(exclude_each_other(branch, other.site.branch) for other in others):
            edits += rewrite.replace(source, use.node, code)
        elif not exclude_each_other(branch, site.branch):
            raise NoFixError("forward reads it in both modes")
    return edits


def _outlives_a_layer(program: Program, cls: Class, attribute: Attribute) -> bool:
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
    """Whether the constructor records the layers' names after it has made the container."""
    names = program.attributes(cls).get(_NAMES)
    return (
        names is not None
        and names.assignments[-1].order > _last_step(program, cls, attribute).order
    )


def _last_step(program: Program, cls: Class, attribute: Attribute) -> Assignment:
    """Find the last assignment of the container, or of a layer in it."""
    layers = held_layers(program, attribute)
    others = program.attributes(cls).values()
    steps = [a for other in others for a in other.assignments if a.value in layers and not a.late]
    return max([*steps, *attribute.assignments], key=lambda assignment: assignment.order)


def _by_name(target: Target, cls: Class, holder: Holder, relatives: list[Holder], risk: str) -> Fix:
    """Record each layer's name in the constructor, and look it up at each use in this file.

    Each half is harmless alone, so the uses in other files are fixed separately. A subclass that
    adds layers may have no finding of its own, so the container's file fixes its constructor too.
    """
    program, attribute = target.program, holder.attribute
    nested = any(_needs_paths(program, other) for other in relatives)
    if nested and not target.options.supports(1, 9):
        raise NoFixError("torch before 1.9 has no `get_submodule`")
    edits: list[Edit] = []
    steps: list[Step] = []
    if not is_recorded(program, cls, attribute):
        constructor = _outermost(_last_step(program, cls, attribute).site)
        if constructor is None or not members.ends_plainly(constructor):
            raise NoFixError("no constructor that runs to its end can record the names")
        if constructor.file is target.file or target.holds(holder.home):
            walk = "named_modules()" if nested else "named_children()"
            names = f"{{layer: name for name, layer in self.{walk}}}"
            steps.append(
                (constructor.file, members.add_at_end(constructor, f"self.{_NAMES} = {names}"))
            )
    for site in (use.site for use in holder.uses if not use.looked_up):
        function = site.function
        while function and not function.owner:
            function = function.outer
        if not (
            function
            and function.owner in program.lineage(cls).classes
            and function.is_method
            and function.positional[0].arg == "self"
        ):
            raise NoFixError(f"{line_of(site)} uses a layer where there is no `self`")
        if target.holds(site):
            assert function.owner and isinstance(site.node, ast.expr)
            edits += rewrite.pass_to(target.source, site.node, f"self.{OWN_LAYER}")
            if not program.lineage(function.owner).declares(OWN_LAYER):
                edits += _lookup_method(target, function.owner, nested)
    if not (edits or steps):
        raise NoFixError("all that is left to change is in other files")
    steps.append((target.file, edits))
    return target.fix("unsafe" if risk else "safe", f"{_NOTE} {risk}".strip(), steps)


def _needs_paths(program: Program, holder: Holder) -> bool:
    """Whether one of its layers is not a direct child, and so has a dotted name."""
    cls = holder.attribute.owner
    assert cls
    used = [*held_layers(program, holder.attribute), *(use.value for use in holder.uses)]
    return any(registration_of(program, cls, value) == "nested" for value in used)


def _outermost(site: Site) -> Function | None:
    """Find the outermost method of the site's own class among the calls that lead to it."""
    owner = site.function.owner if site.function else None
    functions = (step.function for step in (site, *site.callers()))
    return [f for f in functions if f and f.owner is owner][-1] if owner else None


def _lookup_method(target: Target, cls: Class, nested: bool) -> list[Edit]:
    lookup = "self.get_submodule(name)" if nested else "getattr(self, name, layer)"
    names = spelling.string(Site(cls.file, cls.node), _NAMES)
    body = [
        "# In a DataParallel replica, a plain container still holds the original's layers.",
        f"name = getattr(self, {names}, {{}}).get(layer)",
        f"return layer if name is None else {lookup}",
    ]
    return rewrite.add_method(target.source, cls.node, f"{OWN_LAYER}(self, layer)", body)
