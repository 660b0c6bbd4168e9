"""DPF302: a Parameter that is moved after it is made."""

import ast
import re
from collections.abc import Iterable

from dpfix.analysis import syntax
from dpfix.analysis.scopes import Class
from dpfix.analysis.values import (
    Site,
)
from dpfix.source.edits import Edit
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Diagnostic, Fix, Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF302"


def check(target: Target) -> Iterable[Diagnostic]:
    if "Parameter" not in target.source.text or not re.search(
        r"\.(?:to|cuda)\(", target.source.text
    ):
        return []
    return once_per_node(
        diagnostic
        for cls in target.file.classes
        if "Parameter" in cls.text and target.program.lineage(cls).is_module
        for site, _, _ in target.program.blueprint(cls).facts.moved_parameters
        if target.holds(site) and (diagnostic := _report(target, cls, site))
    )


def _report(target: Target, cls: Class, site: Site) -> Diagnostic | None:
    source, call = target.source, site.node
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
    receiver, parents = call.func.value, syntax.parents_of(source, call)
    statement = next(parent for parent in reversed(parents) if isinstance(parent, ast.stmt))
    if not re.search(r"\bself\.", source.segment(statement)):
        return None
    stored = (
        statement.targets[0]
        if isinstance(statement, ast.Assign) and statement.value is call
        else None
    )
    move = source.text[source.span(receiver)[1] : source.span(call)[1]]
    fix = None
    if stored is not None and ast.unparse(stored) == ast.unparse(receiver):
        edits = rewrite.append(source, stored, ".data") + rewrite.append(source, receiver, ".data")
        fix = Fix("safe", "Move the Parameter's data.", tuple(edits))
        message = f"assigning a moved copy over the Parameter {quoted(site.at(receiver))} raises on any GPU"
    else:
        message = "moving a Parameter gives a plain tensor, which is not trained, copied or saved"
        is_direct = (
            isinstance(receiver, ast.Call) and syntax.last_name(receiver.func) == "Parameter"
        )
        data = syntax.argument(receiver, 0, "data") if isinstance(receiver, ast.Call) else None
        if is_direct and data is not None and move.startswith("."):
            edits = [
                *rewrite.append(source, data, move),
                Edit(source.span(receiver)[1], source.span(call)[1], ""),
            ]
            name = syntax.last_name(stored)
            keys = f" Checkpoints gain the key `{name}`." if name else ""
            is_frozen = (
                isinstance(receiver, ast.Call)
                and syntax.literal(syntax.argument(receiver, 1, "requires_grad"), True) is False
            )
            risk = (
                " It is frozen, so existing checkpoints may be right without it."
                if is_frozen
                else ""
            )
            fix = Fix(
                "unsafe" if risk else "safe",
                f"Move the data inside the Parameter.{keys}{risk}",
                tuple(edits),
            )
    advice = "" if fix else "Move the data before wrapping it: `nn.Parameter(data.to(device))`."
    return target.report(CODE, site, message, fix=fix, advice=advice)


RULE = Rule(
    code=CODE,
    name="moved-parameter",
    summary="A Parameter is moved after it is made.",
    why=(
        "`nn.Parameter(...).cuda()` returns an ordinary tensor. It is not registered, so it is "
        "never trained or saved, and replicas share it. Assigning it over an existing Parameter "
        "raises."
    ),
    fix_safety="Safe, though checkpoints gain the missing key. Unsafe for a frozen Parameter.",
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4)).cuda()

    def forward(self, x):
        return x * self.gain
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4).cuda())

    def forward(self, x):
        return x * self.gain
""",
    check=check,
)
