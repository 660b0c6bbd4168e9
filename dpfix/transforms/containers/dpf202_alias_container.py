"""DPF202: a plain container of layers that are registered another way."""

import ast
from collections.abc import Iterable
from dataclasses import replace

from dpfix.analysis.domain.values import Site, Tensor, options
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.queries.modules.holders import (
    Holder,
    find_holders,
    held_layers,
    registration_of,
)
from dpfix.analysis.queries.modules.uses import are_related
from dpfix.transforms.containers import aliases
from dpfix.transforms.containers.respelling import REPLACED
from dpfix.transforms.devices import moves
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF202"
_OWN = ("direct", "nested")
_KEEP_NAMES = (
    "Keep the layers' names, not the layers, and look each one up through `self` in "
    "forward, or pass it in as an argument."
)
_RENAME = "It also hides a method of `nn.Module`. Give it another name, and run dpfix again."


def check(target: Target) -> Iterable[Diagnostic]:
    program = target.program
    found = [
        h
        for h in find_holders(program, program.forward_paths(target.file))
        if h.is_container and _ways(target, h) - {""}
    ]
    # A holder that this file assigns goes first, as it is the better place to report.
    found.sort(key=lambda holder: not target.holds(holder.home))
    reported: set[ast.AST] = set()
    diagnostics = []
    for holder in found:
        # What is a Parameter in another mode can only be mended in its own class.
        if not target.holds(holder.home) and any(
            type(value) is Tensor for value in options(holder.attribute.value)
        ):
            continue
        pending = [site for site in _pending(holder) if target.holds(site)]
        site = (
            holder.home
            if target.holds(holder.home)
            else next((s for s in pending if s.node not in reported), None)
        )
        if site and (diagnostic := _report(target, holder, site, found)):
            reported.update(use.node for use in pending)
            diagnostics.append(diagnostic)
    # Subclasses that add to an inherited container each need a line of their own.
    merged: dict[int, Diagnostic] = {}
    for diagnostic in diagnostics:
        first = merged.setdefault(diagnostic.start, diagnostic)
        if first.fix and diagnostic.fix and first is not diagnostic:
            safety = max(first.fix.safety, diagnostic.fix.safety)
            edits = tuple(dict.fromkeys(first.fix.edits + diagnostic.fix.edits))
            merged[diagnostic.start] = replace(first, fix=Fix(safety, first.fix.note, edits))
    return merged.values()


def _ways(target: Target, holder: Holder) -> set[str]:
    cls = holder.attribute.owner
    assert cls
    if not target.program.lineage(cls).is_module:
        return set()
    return {
        registration_of(target.program, cls, m)
        for m in held_layers(target.program, holder.attribute)
    }


def _pending(holder: Holder) -> list[Site]:
    looked_up = [use.site for use in holder.uses if use.looked_up]
    return [site for site in holder.sites if site not in looked_up]


def _report(target: Target, holder: Holder, site: Site, found: list[Holder]) -> Diagnostic | None:
    attribute, cls = holder.attribute, holder.attribute.owner
    assert cls
    is_recorded = aliases.is_recorded(target.program, cls, attribute)
    if is_recorded and not any(target.holds(use) for use in _pending(holder)):
        return None
    fix = _fix(target, cls, holder, found)
    advice = _RENAME if attribute.name in torch_api.MODULE_ATTRIBUTES else _KEEP_NAMES
    return target.report(
        CODE,
        site,
        f"`self.{attribute.name}` holds the original module's layers, not a replica's copies",
        related=[(holder.home, "assigned here"), *((use, "used here") for use in holder.sites)],
        fix=fix,
        advice="" if fix else advice,
    )


def _fix(target: Target, cls: Class, holder: Holder, found: list[Holder]) -> Fix | None:
    attribute, edits = holder.attribute, None
    if attribute.name in torch_api.MODULE_ATTRIBUTES:
        return None
    risk = REPLACED if aliases.outlives_a_layer(target.program, cls, attribute) else ""
    if not _ways(target, holder).isdisjoint(_OWN):
        change = aliases.as_property(target, attribute)
        # A safe lookup by name is better than an unsafe property.
        if not holder.reads and (change is None or (change.risk and not risk)):
            relatives = [other for other in found if _are_relatives(target, other, cls)]
            edits = aliases.by_name(target, holder, relatives)
        if change and edits is None:
            edits, risk = change.edits, risk or change.risk
        elif edits is None:
            edits = aliases.at_reads(target, cls, holder)
    if edits is None and holder.reads and not holder.uses:
        plan = moves.at_uses(target.program, holder.reads)
        if plan and all(target.holds(step) for step, _ in plan.steps):
            edits = [edit for _, step in plan.steps for edit in step]
    note = f"Look the layers up through `self`. Checkpoints do not change. {risk}".strip()
    return Fix("unsafe" if risk else "safe", note, tuple(edits)) if edits else None


def _are_relatives(target: Target, holder: Holder, cls: Class) -> bool:
    assert holder.attribute.owner
    return are_related(target.program, holder.attribute.owner, cls)


RULE = Rule(
    code=CODE,
    name="alias-container",
    summary="A plain container holds layers that are also registered.",
    why=(
        "A replica gets copies of the registered layers, but shares the plain container, which "
        "still points at the originals on the first GPU. Making it a ModuleList would register "
        "the layers twice and break existing checkpoints."
    ),
    fix_safety=(
        "Safe, and checkpoints do not change. The container becomes a property, which finds the "
        "layers by their names or in the ModuleList that holds them. If other code changes the "
        "container, forward looks each layer up through a small `_own_layer` method instead. "
        "Unsafe if other code replaces one of the layers."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)
        self.stages = [self.a, self.b]

    def forward(self, x):
        return sum(stage(x) for stage in self.stages)
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)

    @property
    def stages(self):
        return [self.a, self.b]

    def forward(self, x):
        return sum(stage(x) for stage in self.stages)
""",
    check=check,
)
