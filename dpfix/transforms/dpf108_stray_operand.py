"""DPF108: an operand that a run found on the wrong device, and that no other rule explains."""

from collections.abc import Iterable

from dpfix.analysis import Site, syntax
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF108"


def check(target: Target) -> Iterable[Diagnostic]:
    found = []
    for node, stray in target.program.workspace.observed.strays_in(target.source):
        function = target.file.enclosing(syntax.parents_of(target.source, node))
        site, device = Site(target.file, node, function), f"{stray.anchor}.device"
        note = f"Move it to `{device}`. It raises where either is no tensor."
        edits = rewrite.append(target.source, node, f".to({device})")
        message = f"{quoted(site)} was on {stray.device}, and met a tensor on {stray.needed_on}"
        found.append(target.report(CODE, site, message, fix=Fix("unsafe", note, tuple(edits))))
    return once_per_node(found)


RULE = Rule(
    code=CODE,
    name="stray-operand",
    summary="In a run of `dpfix verify --repair`, an operand was on the wrong device.",
    why=(
        "The operation raises. This rule comes last: it takes the mismatches that remain after "
        "every other rule's fix, and it finds nothing without a run."
    ),
    fix_safety=(
        "Unsafe, and kept only if the run needs it. The operand is moved where it is used, which "
        "copies it in every call. A tensor that is changed in place gets no fix."
    ),
    check=check,
)
