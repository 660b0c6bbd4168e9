"""DPF104: `next(self.parameters())` on the forward path."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from dpfix.analysis import syntax
from dpfix.analysis.anchors import weight_anchor
from dpfix.analysis.values import (
    Module,
    Site,
)
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Diagnostic, Fix, Rule
from dpfix.transforms.target import Target, call_chain, once_per_node, quoted

CODE = "DPF104"


_CASTS = re.compile(
    r"\.(?:double|half|bfloat16|long)\(\)|\.(?:float64|float16|double|long|int64)\b"
)
_OWNER = re.compile(r"([\w.\[\]]+)\.parameters\(\)")
_ASKS_FOR_PLACEMENT = re.compile(
    r"(?:\.data)?\.(?:device|dtype|is_cuda|get_device|type\(\)|new(?:_\w+)?\b)"
)


def check(target: Target) -> Iterator[Diagnostic]:
    yield from _first_parameters(target)
    yield from once_per_node(_loops(target))


def _loops(target: Target) -> Iterator[Diagnostic]:
    for summary in target.replicated_paths:
        for site in filter(target.holds, summary.facts.parameter_loops):
            yield target.report(
                CODE,
                site,
                f"{quoted(site)} is empty in a replica, so this loop silently does nothing",
                related=call_chain(site),
                advice="Do this outside the wrapped call, or name the weights.",
            )


def _first_parameters(target: Target) -> Iterator[Diagnostic]:
    groups: dict[ast.AST, list[tuple[Site, Module]]] = defaultdict(list)
    for summary in target.forward_paths:
        for site, module in summary.facts.first_parameters:
            if target.holds(site):
                groups[site.node].append((site, module))
    for group in groups.values():
        site = group[0][0]
        parents = syntax.parents_of(target.source, site.node)
        if any(isinstance(parent, ast.Try) and parent.handlers for parent in parents):
            continue
        fix = _fix(target, group, parents[-1])
        yield target.report(
            CODE,
            site,
            f"{quoted(site)} finds nothing, because a replica has no parameters of its own",
            related=call_chain(site),
            fix=fix,
            advice=""
            if fix
            else "Take the device from an input, or name one of the module's weights.",
        )


def _fix(target: Target, group: list[tuple[Site, Module]], parent: ast.AST) -> Fix | None:
    site, module = group[0]
    code = target.source.segment(site.node)
    owner = _OWNER.search(code)
    if owner is None or "," in code:
        return None
    buffers = {
        f"{owner[1]}.{name}"
        for name, attribute in (module.attributes or {}).items()
        if attribute.registered and getattr(attribute.value, "tag", "") != "parameter"
    }

    def is_a_parameter(weight: str) -> bool:
        depth = weight.removeprefix(owner[1]).count(".")
        is_named_so = (depth == 1 and weight not in buffers) or re.search(
            r"\.(?:weight|bias)\w*$", weight
        )
        return weight.startswith((f"{owner[1]}.", f"{owner[1]}[")) and bool(is_named_so)

    anchor = weight_anchor(target.program, [site for site, _ in group], is_a_parameter)
    if anchor is None:
        return None
    reads_device = target.source.text.startswith(".device", target.source.span(site.node)[1])
    lineage = target.program.lineage(module.cls).classes if module.cls else ()
    constructors = (cls.methods["__init__"].text for cls in lineage if "__init__" in cls.methods)
    mixes_types = not reads_device and any(_CASTS.search(text) for text in constructors)
    safe = _only_asks_for_placement(target, site, parent) and not mixes_types
    note = f"Use `{anchor}`." + ("" if safe else " It may differ from the first parameter.")
    edits = rewrite.replace(target.source, site.node, anchor)
    return Fix("safe" if safe else "unsafe", note, tuple(edits))


def _only_asks_for_placement(target: Target, site: Site, parent: ast.AST) -> bool:
    """Any weight will do where only its device and type are read."""
    text = target.source.text
    end = target.source.span(site.node)[1]
    if _ASKS_FOR_PLACEMENT.match(text, end) or _is_a_template(parent):
        return True
    line = syntax.lines_text(target.source, site.node)
    alias = re.match(
        r"\s*(\w+) = (?:next\(.*\)|list\(.*\)\[-?\d+\])(?:\.data|\.detach\(\))?\s*(?:#.*)?$", line
    )
    if alias and site.function:
        reads = [
            m
            for m in target.file.mentions(alias[1])
            if m.function is site.function.node and not m.is_store
        ]
        return all(
            _ASKS_FOR_PLACEMENT.match(text, target.source.span(m.node)[1])
            or _is_a_template(m.parent)
            for m in reads
            if isinstance(m.node, ast.Name)
        )
    return False


def _is_a_template(parent: ast.AST) -> bool:
    return isinstance(parent, ast.Call) and syntax.last_name(parent.func) in ("to", "type_as")


RULE = Rule(
    code=CODE,
    name="first-parameter",
    summary="The forward path calls `next(self.parameters())`.",
    why=(
        "A replica holds its weights as plain attributes, so its `parameters()` is empty and "
        "`next` raises StopIteration. A named weight works. A loop over the parameters does "
        "nothing, and is reported for a wrapped model."
    ),
    fix_safety=(
        "Safe where only the parameter's device or type is read. Otherwise unsafe, as the named "
        "weight may be another one."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        device = next(self.parameters()).device
        return self.fc(x) + torch.ones(4, device=device)
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        device = self.fc.weight.device
        return self.fc(x) + torch.ones(4, device=device)
""",
    check=check,
)
