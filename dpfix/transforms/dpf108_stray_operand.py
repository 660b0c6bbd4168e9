"""DPF108: an operand that a run found on the wrong device, and that no other rule explains."""

import ast
from collections.abc import Iterable

from dpfix.analysis import Site, library_takes_none, syntax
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
        if _may_be_none(site, node):
            code = target.source.segment(node)
            edits = rewrite.replace(
                target.source, node, f"None if {code} is None else {code}.to({device})"
            )
        message = f"{quoted(site)} was on {stray.device}, and met a tensor on {stray.needed_on}"
        found.append(target.report(CODE, site, message, fix=Fix("unsafe", note, tuple(edits))))
    return once_per_node(found)


def _may_be_none(site: Site, node: ast.expr) -> bool:
    """An optional operand, such as a bias, though this run always had one."""
    parents = syntax.parents_of(site.file.source, node)
    call = parents[-2] if isinstance(parents[-1], ast.keyword) else parents[-1]
    if not isinstance(call, ast.Call) or node in (call.func, *call.args[:1]):
        return False
    if not syntax.is_pure(node):
        return False
    if library_takes_none(site.file, call, node):
        return True
    for use in site.file.mentions(syntax.last_name(node)):
        assigned = getattr(use.statement, "value", None) if use.is_store else None
        others = [assigned, *getattr(use.parent, "comparators", ())]
        parts = [part for other in others if other for part in ast.walk(other)]
        if any(_is_optional(part) for part in parts):
            return True
    default = site.function.defaults.get(syntax.last_name(node)) if site.function else None
    return default is not None and _is_optional(default)


def _is_optional(node: ast.AST) -> bool:
    is_none = isinstance(node, ast.Constant) and node.value is None
    return is_none or syntax.last_name(getattr(node, "func", None)) == "get"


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
