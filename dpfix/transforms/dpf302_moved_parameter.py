"""DPF302: a Parameter that is moved after it is made."""

import ast
import re
from collections.abc import Iterable

from dpfix.analysis import syntax
from dpfix.analysis.scopes import Class
from dpfix.analysis.uses import attribute_uses
from dpfix.analysis.values import (
    Site,
    Tensor,
    tensors_in,
)
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF302"
_STARTS_BLANK = re.compile(r"rand|empty|zeros|ones|normal|uniform|Tensor\([\w., ]*\)")
_INIT_LOOP = re.compile(r"parameters\(\):(?s:.{0,200}?)(?:init\.|\.(?:normal|uniform)_\()")


def check(target: Target) -> Iterable[Diagnostic]:
    if "Parameter" not in target.source.text or not re.search(
        r"\.(?:to|cuda)\(", target.source.text
    ):
        return []
    return once_per_node(
        diagnostic
        for cls in target.file.classes
        if "Parameter" in cls.text and target.program.lineage(cls).is_module
        for site, parameter, _ in target.program.blueprint(cls).facts.moved_parameters
        if target.holds(site) and (diagnostic := _report(target, cls, site, parameter))
    )


def _report(target: Target, cls: Class, site: Site, parameter: Tensor) -> Diagnostic | None:
    source, call = target.source, site.node
    assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
    receiver, parents = call.func.value, syntax.parents_of(source, call)
    statement = next(parent for parent in reversed(parents) if isinstance(parent, ast.stmt))
    attributes = target.program.attributes(cls).values()
    holding = [
        a.name
        for a in attributes
        for step in a.assignments
        for t in tensors_in(step.value)
        if t.made is parameter.made
    ]
    if not holding and "self." not in source.segment(statement):
        return None
    is_assigned = isinstance(statement, ast.Assign) and statement.value is call
    stored = statement.targets[0] if isinstance(statement, ast.Assign) and is_assigned else None
    if stored is not None and ast.unparse(stored) == ast.unparse(receiver):
        edits = rewrite.append(source, stored, ".data") + rewrite.append(source, receiver, ".data")
        return target.report(
            CODE,
            site,
            f"assigning a moved copy over the Parameter {quoted(site.at(receiver))} raises",
            fix=Fix("safe", "Move the Parameter's data.", tuple(edits)),
        )
    fix = _move_inside(
        target,
        cls,
        call,
        syntax.last_name(stored) if isinstance(stored, ast.Attribute) else next(iter(holding), ""),
        site,
    )
    return target.report(
        CODE,
        site,
        "moving a Parameter gives a plain tensor, which is not trained, copied or saved",
        fix=fix,
        advice="" if fix else "Move the data first: `nn.Parameter(data.to(device))`.",
    )


def _move_inside(target: Target, cls: Class, move: ast.Call, name: str, site: Site) -> Fix | None:
    assert isinstance(move.func, ast.Attribute)
    source, parameter = target.source, move.func.value
    while (
        isinstance(parameter, ast.Call)
        and isinstance(parameter.func, ast.Attribute)
        and parameter.func.attr == "float"
    ):
        parameter = parameter.func.value
    risk = _risk(target, cls, name) if name else ""
    keys = f" Checkpoints gain the key `{name}`." if name else ""
    if (
        isinstance(parameter, ast.Name)
        and site.function
        and "requires_grad" not in site.function.text
    ):
        constructor, imports = spelling.spell(site, "torch.nn.Parameter")
        edits = imports + rewrite.pass_to(source, move, constructor)
        return Fix(
            "unsafe" if risk else "safe",
            f"Make the result a Parameter.{keys} {risk}".strip(),
            tuple(edits),
        )
    if not isinstance(parameter, ast.Call) or syntax.last_name(parameter.func) != "Parameter":
        return None
    start, end = source.span(parameter)[1], source.span(move)[1]
    data = syntax.argument(parameter, 0, "data")
    if data is None or source.text[start] != ".":
        return None
    edits = [*rewrite.append(source, data, source.text[start:end]), Edit(start, end, "")]
    if syntax.literal(syntax.argument(parameter, 1, "requires_grad"), True) is False:
        risk = "It is frozen, so existing checkpoints may be right without it."
    elif not _STARTS_BLANK.search(ast.unparse(data)) and target.program.shows(cls.file, _INIT_LOOP):
        risk = "Its values are preset, and a loop over the parameters would now overwrite them."
    note = f"Move the data inside the Parameter.{keys} {risk}".strip()
    return Fix("unsafe" if risk else "safe", note, tuple(edits))


def _risk(target: Target, cls: Class, name: str) -> str:
    """What other code does with the attribute that only a plain tensor allows."""
    attribute = target.program.attributes(cls).get(name)
    if attribute and not all(assignment.initialised for assignment in attribute.assignments):
        return "It is assigned before `super().__init__()`, which a Parameter does not allow."
    made = (
        {
            a.site.node
            for a in attribute.assignments
            if getattr(a.value, "tag", "") == "parameter" and not a.late
        }
        if attribute
        else set()
    )
    for _, mention in attribute_uses(target.program, cls, name):
        parent = mention.parent
        if (
            mention.is_store
            and parent not in made
            and not re.match(
                r"None$|[\w.]*Parameter\(", ast.unparse(getattr(parent, "value", parent))
            )
        ):
            return "Other code assigns a plain tensor to it, which would now raise."
        is_method = isinstance(parent, ast.Attribute) and parent.attr.endswith("_")
        is_item = isinstance(parent, ast.Subscript) and mention.outward().is_store
        blocks = (ast.unparse(p.items[0]) for p in mention.parents if isinstance(p, ast.With))
        if (is_method or is_item) and not any("no_grad" in block for block in blocks):
            return "Other code changes it in place, which a Parameter does not allow."
    return ""


RULE = Rule(
    code=CODE,
    name="moved-parameter",
    summary="A Parameter is moved after it is made.",
    why=(
        "`nn.Parameter(...).cuda()` returns an ordinary tensor. It is not registered, so it is "
        "never trained or saved, and replicas share it. Assigning it over an existing Parameter "
        "raises."
    ),
    fix_safety="Safe, though checkpoints gain the missing key. Unsafe for a frozen "
    "Parameter, and for preset values that an initialisation would now overwrite.",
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
