"""DPF201: layers or Parameters in a plain container."""

import ast
import re
from collections.abc import Iterable

from dpfix.analysis import holders, syntax
from dpfix.analysis.holders import Holder
from dpfix.analysis.scopes import Class
from dpfix.analysis.uses import attribute_uses
from dpfix.analysis.values import (
    UNKNOWN,
    Attribute,
    Items,
    Module,
    Value,
    forced_leaves,
    options,
)
from dpfix.analysis.wrapping import contents
from dpfix.transforms.fixes import registration
from dpfix.transforms.rule import Diagnostic, Fix, Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF201"


_REINITIALISES = re.compile(r"\.apply\(|\bin [\w.]+\.(?:named_)?(?:modules|parameters)\(\)")


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(
        diagnostic
        for holder in holders.holders(target.program, target.program.forward_paths(target.file))
        if holder.is_container
        and target.holds(holder.home)
        and (diagnostic := _report(target, holder))
    )


def _report(target: Target, holder: Holder) -> Diagnostic | None:
    program, attribute, home = target.program, holder.attribute, holder.home
    cls = attribute.owner
    assert cls and home
    members = holders.members(program, attribute)
    ways = [holders.registration(program, cls, member) for member in members]
    if "" not in ways or not program.lineage(cls).is_module:
        return None
    fix, advice = None, ""
    try:
        if any(ways):
            raise registration.NotConvertibleError("some of its layers are registered already")
        conversion = registration.convert(program, cls, attribute)
        risk = _reason_to_stay_hidden(target, cls, attribute, members)
        note = f"Make it an `nn.{conversion.levels[0]}`. Checkpoints gain the keys `{attribute.name}.*`."
        fix = Fix(
            "unsafe" if risk else "safe",
            f"{note} {risk}".strip(),
            tuple(dict.fromkeys(conversion.edits)),
        )
    except registration.NotConvertibleError as reason:
        advice = f"There is no fix, because {reason}. Register each layer, and have forward reach it through `self`."
    what = "Parameters" if holder.reads and not holder.uses else "layers"
    return target.report(
        CODE,
        home,
        f"the {what} in `self.{attribute.name}` are not registered, so they are not moved, copied or saved",
        related=[
            *((a.site, "also assigned here") for a in attribute.assignments),
            *((s, "used here") for s in holder.sites),
        ],
        fix=fix,
        advice=advice,
    )


def _reason_to_stay_hidden(
    target: Target, cls: Class, attribute: Attribute, members: list[Value]
) -> str:
    program = target.program
    facts = program.blueprint(cls).facts
    modules = [member for member in members if type(member) is Module]
    made = {m.site.node for module in modules for m in contents(program, module) if m.site}
    if any(site.node in made for site in facts.frozen):
        return "The layers are frozen, and `train()` and optimizers would now reach them."
    if not all(module.certain for module in modules):
        return "It raises if a member is not a module."
    if any(type(v) is Items and v.exact and len(v.members) == 1 for v in options(attribute.value)):
        if any(module.made_by is not program.blueprint(cls).module.made_by for module in modules):
            return "A list of one is a common way to keep a module out on purpose."
    keys = [key for items in options(attribute.value) if type(items) is Items for key in items.keys]
    if any(leaf is UNKNOWN for key in keys for leaf in forced_leaves(key)):
        return "It raises if a key is not a plain string."
    for file, mention in attribute_uses(program, cls, attribute.name):
        statement = next(p for p in reversed(mention.parents) if isinstance(p, ast.stmt))
        text = syntax.lines_text(file.source, statement)
        is_returned = isinstance(mention.parent, ast.Return) and not modules
        if is_returned or (
            re.search(r"parameters\(\)|optim\.|['\"]params['\"]", text) and "init" not in text
        ):
            return "Other code collects these parameters by hand, and an optimizer would get them twice."
        if (
            re.search(r"\.eval\(\)", text)
            and ".train(" not in file.source.text.replace(text, "", 1) + text
        ):
            return "The layers are put in `eval()` by hand, and `train()` would now reach them."
    if any(site.node in made for site in facts.preset) and program.shows(cls.file, _REINITIALISES):
        return "Their weights are preset, and a later initialisation would now overwrite them."
    return ""


RULE = Rule(
    code=CODE,
    name="unregistered-layers",
    summary="Layers or Parameters sit in a plain list, tuple or dict.",
    why=(
        "A module does not look inside plain containers. Their contents stay behind when it is "
        "moved, are shared by all replicas, and are missing from `parameters()` and from "
        "checkpoints."
    ),
    fix_safety=(
        "Safe, though checkpoints gain the missing keys. Unsafe where the layers look hidden on "
        "purpose: frozen, handed to an optimizer by hand, or given weights that a later "
        "initialisation would overwrite. No fix where a module container would raise."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = [nn.Linear(4, 2) for _ in range(3)]

    def forward(self, x):
        return sum(head(x) for head in self.heads)
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 2) for _ in range(3)])

    def forward(self, x):
        return sum(head(x) for head in self.heads)
""",
    check=check,
)
