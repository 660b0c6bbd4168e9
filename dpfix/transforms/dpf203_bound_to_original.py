"""DPF203: a method, lambda, hook or proxy that holds the original module."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    Attribute,
    Class,
    Function,
    Happening,
    Holder,
    Module,
    Object,
    Partial,
    Routine,
    Site,
    Value,
    attribute_uses,
    contents,
    find_holders,
    forced_leaves,
    stores_outside_itself,
    syntax,
    wraps_in,
)
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Related, Target, once_per_node

CODE = "DPF203"
_CHOSEN = "_chosen_forward"
# The widely copied synchronized BatchNorm has this, and knows which replica may call what.
_REPLICATION_CALLBACK = "__data_parallel_replicate__"


def check(target: Target) -> Iterable[Diagnostic]:
    found = find_holders(target.program, target.program.forward_paths(target.file))
    stored = [d for holder in found if not holder.is_container for d in _stored(target, holder)]
    bound_in_lists = [
        d for holder in found if holder.is_container for d in _routines_in(target, holder)
    ]
    return once_per_node([*stored, *bound_in_lists, *_hooks(target), *_patches(target)])


def _stored(target: Target, holder: Holder) -> Iterator[Diagnostic]:
    attribute = holder.attribute
    uses: list[Related] = [(site, "used here") for site in holder.sites]
    if attribute.owner is None:
        site = holder.sites[0]
        # A constructor's closure is reported where it is stored.
        outer = site.function.outer if site.function else None
        if target.holds(site) and not (outer and outer.name == "__init__" and not holder.home):
            advice = "Assign it to an attribute of the module, so that it is moved and copied."
            message = f"`{attribute.name}` is a module from outside, which every replica shares"
            yield target.report(
                CODE, site, message, related=[(holder.home, "made here")], advice=advice
            )
        return
    if target.program.lineage(attribute.owner).declares(_REPLICATION_CALLBACK):
        return
    edits = _unbind(target, attribute)
    note = "Store a plain function and pass `self`. Code elsewhere that calls it has to do so too."
    for assignment in attribute.assignments:
        if target.holds(assignment.site) and _holds_the_original(assignment.value):
            yield target.report(
                CODE,
                assignment.site,
                f"`self.{attribute.name}` stays bound to the original module, "
                "so replicas use its weights",
                related=uses,
                fix=Fix("unsafe", note, tuple(edits)) if edits else None,
                advice=""
                if edits
                else "Make it an ordinary method that reaches the layers through `self`.",
            )


def _holds_the_original(value: Value) -> bool:
    return any(isinstance(leaf, Routine | Object | Partial) for leaf in forced_leaves(value))


def _routines_in(target: Target, holder: Holder) -> Iterator[Diagnostic]:
    sites = [use.site for use in holder.uses if isinstance(use.value, Routine | Partial)]
    if sites and holder.home and target.holds(holder.home):
        yield target.report(
            CODE,
            holder.home,
            f"the functions in `self.{holder.attribute.name}` stay bound to the original module",
            related=[(site, "used here") for site in sites],
            advice="Keep the methods' names, and look each one up with `getattr(self, name)`.",
        )


def _unbind(target: Target, attribute: Attribute) -> list[Edit] | None:
    """`self.f = self.method` becomes `type(self).method`, and each call passes `self`."""
    cls, source = attribute.owner, target.source
    assert cls
    lineage, is_forward = target.program.lineage(cls), attribute.name == "forward"
    if is_forward and (lineage.declares("forward") or cls.file is not target.file):
        return None
    edits = _dispatching_forward(target, cls) if is_forward else []
    for file, mention in attribute_uses(target.program, cls, attribute.name):
        assert isinstance(mention.node, ast.Attribute)
        if is_forward and not mention.is_store:
            continue
        if file is not target.file or not syntax.is_self(mention.node.value):
            return None
        if mention.call:
            edits += rewrite.add_argument(source, mention.call, "self", first=True)
            continue
        if not (isinstance(mention.parent, ast.Assign) and mention.is_store):
            return None
        edits += rewrite.replace(source, mention.node, f"self.{_CHOSEN}") if is_forward else []
        for value in _alternatives(mention.parent.value):
            if isinstance(value, ast.Lambda) and _needs_only_self(
                file.enclosing(mention.parents), value
            ):
                start = source.span(value)[0] + len("lambda")
                edits.append(Edit(start, start, " self," if ast.unparse(value.args) else " self"))
                continue
            if not (isinstance(value, ast.Attribute) and syntax.is_self(value.value)):
                return None
            method = lineage.method(value.attr)
            if method is None or method.decorators:
                return None
            edits += rewrite.pass_to(source, value.value, "type")
    return edits


def _alternatives(node: ast.expr) -> list[ast.expr]:
    """The functions in `a if test else b`, `{"a": a, "b": b}[key]` and `partial(a, n=1)`."""
    if isinstance(node, ast.IfExp):
        return _alternatives(node.body) + _alternatives(node.orelse)
    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Dict):
        return node.value.values
    is_partial = isinstance(node, ast.Call) and syntax.last_name(node.func) == "partial"
    return (
        node.args if isinstance(node, ast.Call) and is_partial and len(node.args) == 1 else [node]
    )


def _needs_only_self(outer: Function | None, function: ast.Lambda) -> bool:
    """Any other local that a lambda closes over may be a layer of the original."""
    used = {node.id for node in ast.walk(function.body) if isinstance(node, ast.Name)}
    own = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    return outer is not None and "self" not in own and (used - own) & outer.local_names <= {"self"}


def _dispatching_forward(target: Target, cls: Class) -> list[Edit]:
    signature, call = "self, *args, **kwargs", f"return self.{_CHOSEN}"
    return rewrite.add_method(
        target.source, cls.node, f"forward({signature})", [f"{call}({signature})"]
    )


def _hooks(target: Target) -> Iterator[Diagnostic]:
    """A hook that stores what it sees keeps one replica's share, or mixes devices."""
    if not any(map(target.file.mentions, ("register_forward_hook", "register_forward_pre_hook"))):
        return
    blueprints = [target.program.blueprint(path.cls).facts for path in target.replicated_paths]
    forwards = [path.facts for path in target.replicated_paths]
    for facts in [
        *blueprints,
        *forwards,
        *(script for script in target.scripts if wraps_in(script)),
    ]:
        for site, hook in facts.receivers(Routine, Happening.HOOK):
            if target.holds(site) and stores_outside_itself(hook.function):
                yield target.report(
                    CODE,
                    site,
                    "this hook runs once in each replica, and they all store into the same place",
                    related=[(Site(hook.function.file, hook.function.node), "the hook")],
                    advice="Return the activation from forward, so that it is gathered.",
                )


def _patches(target: Target) -> Iterator[Diagnostic]:
    for facts in target.scripts:
        for patch in facts.of(Happening.REPLACE_FORWARD):
            site, module = patch.site, patch.receiver
            wrapped = (
                m for wrapper in wraps_in(facts) for m in contents(target.program, wrapper.inner)
            )
            if target.holds(site) and (
                module in wrapped if type(module) is Module else wraps_in(facts)
            ):
                yield target.report(
                    CODE,
                    site,
                    "this `forward` stays bound to the original module, "
                    "so replicas use its weights",
                    advice="Override `forward` in a subclass.",
                )


RULE = Rule(
    code=CODE,
    name="bound-to-original",
    summary="A bound method, lambda, hook or proxy holds the original module.",
    why=(
        "A replica is a shallow copy. What its attributes close over is still the original, so "
        "calling them uses the first GPU's weights. Hooks that store activations are run by "
        "every replica at once."
    ),
    fix_safety=(
        "Unsafe for a bound method or a lambda, because callers that cannot be seen would have "
        "to pass `self`. None for the rest."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.step = self.project

    def project(self, x):
        return self.fc(x)

    def forward(self, x):
        return self.step(x)
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.step = type(self).project

    def project(self, x):
        return self.fc(x)

    def forward(self, x):
        return self.step(self, x)
""",
    check=check,
)
