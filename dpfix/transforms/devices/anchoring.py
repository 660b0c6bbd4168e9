"""Finds an anchor: the code by which a fix names the replica's device."""

import ast
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dpfix.analysis.domain.values import Site
from dpfix.analysis.program import Program
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.queries.devices.anchors import (
    Context,
    anchor_for,
    device_in_scope,
    may_be_presumed,
    presumed_argument,
)
from dpfix.analysis.queries.modules.uses import attribute_uses
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, spelling

_ENOUGH_FOR_A_PROPERTY = 4
_PROPERTY_NAMES = ("device", "_device")


@dataclass(frozen=True, slots=True)
class Anchor:
    device: str
    """Such as `x.device`."""
    definition: tuple[Edit, ...] = ()
    """The import or the property that `device` needs, in the file where it is used."""
    risk: str = ""
    is_a_weight: bool = False


def proved(
    program: Program,
    contexts: Sequence[Context],
    *,
    any_argument: bool = False,
    weights_first: bool = False,
) -> Anchor | None:
    """Find the shortest anchor that holds in every context. See `anchor_for` for the options."""
    if not weights_first and (name := device_in_scope(contexts)):
        return Anchor(name)
    tensor = anchor_for(program, contexts, any_argument=any_argument, weights_first=weights_first)
    if tensor is None:
        return None
    if tensor.isidentifier():
        return Anchor(f"{tensor}.device")
    shared = _as_property(program, contexts[0].site, tensor)
    return shared or Anchor(f"{tensor}.device", is_a_weight=True)


def presumed(program: Program, contexts: Sequence[Context]) -> Anchor | None:
    """Anchor on an argument that nothing proves to be a tensor."""
    name = presumed_argument(contexts)
    if name is None:
        return None
    if not all(may_be_presumed(program, context, name) for context in contexts):
        return unproved(name)
    subjects = (getattr(context.site.names[name], "subject", None) for context in contexts)
    if all(subject and (subject.array_like or subject.in_arithmetic) for subject in subjects):
        return Anchor(f"{name}.device")
    # Forward does nothing with it that tells a tensor from, say, a list of strings.
    is_tensor, imports = spelling.spell(contexts[0].site, "torch.is_tensor")
    return Anchor(f"{name}.device if {is_tensor}({name}) else None", tuple(imports))


def unproved(code: str) -> Anchor:
    return Anchor(f"{code}.device", risk=f"It raises if `{code}` is not a tensor.")


def _as_property(program: Program, site: Site, weight: str) -> Anchor | None:
    """Name a weight's device with a property, if its class would ask for it again and again."""
    cls, device = site.function.owner if site.function else None, f"{weight}.device"
    if cls is None or not weight.startswith("self."):
        return None
    for method in cls.methods.values():
        body = method.node.body if method.decorators == {"property"} else None
        if isinstance(body, list) and ast.unparse(body[-1]) == f"return {device}":
            return Anchor(f"self.{method.name}", is_a_weight=True)
    if weight != _much_needed_weight(program, cls):
        return None
    name = next((name for name in _PROPERTY_NAMES if _is_free(program, cls, name)), None)
    if name is None:
        return None
    edits = rewrite.add_method(
        cls.file.source, cls.node, f"{name}(self)", [f"return {device}"], decorator="property"
    )
    return Anchor(f"self.{name}", tuple(edits), is_a_weight=True)


def _much_needed_weight(program: Program, cls: Class) -> str | None:
    """Find the weight that anchors most of a class's misplaced tensors, if they are enough."""

    def by_class() -> dict[Class | None, dict[ast.AST, Site]]:
        sites: dict[Class | None, dict[ast.AST, Site]] = {}
        for facts in (path.facts for path in program.forward_paths(cls.file)):
            made = (o.site for o in facts.origins if o.meetings and o.kind != "held")
            for site in (*made, *(move.site for move in facts.moves)):
                if site.function:
                    sites.setdefault(site.function.owner, {}).setdefault(site.node, site)
        return sites

    def commonest() -> str | None:
        sites = program.remember(("misplaced", cls.file), by_class).get(cls, {})
        anchors = (anchor_for(program, [Context(site)]) for site in sites.values())
        weights = Counter(a for a in anchors if a and not a.isidentifier())
        return next((w for w, n in weights.most_common(1) if n >= _ENOUGH_FOR_A_PROPERTY), None)

    return program.remember(("much needed weight", cls), commonest)


def _is_free(program: Program, cls: Class, name: str) -> bool:
    """Whether a property can have this name: nothing inherits, assigns or probes it."""
    lineage = program.lineage(cls)
    return (
        set(lineage.external) <= {"torch.nn.Module", "builtins.object"}
        and not lineage.declares(name)
        and not any(use.is_store for _, use in attribute_uses(program, cls, name))
        and not program.strings_equal_to(cls.file, name)
        and (name.startswith("_") or not any(program.calls(cls.file, "setattr", nearby=True)))
        and "*" not in program.attributes(cls)
    )
