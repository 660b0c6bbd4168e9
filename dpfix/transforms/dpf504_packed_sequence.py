"""DPF504: packing with lengths on the GPU, or unpacking with no `total_length`."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpfix.analysis import syntax
from dpfix.analysis.anchors import is_sure_tensor
from dpfix.analysis.facts import Packing
from dpfix.analysis.runs import Summary
from dpfix.analysis.semantics import conditions
from dpfix.analysis.values import (
    Place,
    Site,
    Tensor,
    options,
)
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, call_chain, once_per_node, quoted

CODE = "DPF504"


def check(target: Target) -> Iterable[Diagnostic]:
    packings: dict[ast.AST, list[Packing]] = defaultdict(list)
    for summary in target.forward_paths:
        for packing in summary.facts.packings:
            if target.holds(packing.site) and packing.lengths:
                packings[packing.site.node].append(packing)
    lengths = [d for group in packings.values() if (d := _lengths(target, group))]
    unpackings = [d for summary in target.forward_paths for d in _unpackings(target, summary)]
    return once_per_node([*lengths, *unpackings])


def _lengths(target: Target, group: list[Packing]) -> Diagnostic | None:
    """A parent module that passes CPU lengths speaks for the child's own unknown argument."""
    values = [(packing.lengths[1], packing.site) for packing in group if packing.lengths]
    from_a_parent = [
        (v, site)
        for v, site in values
        if any(getattr(c.function, "name", "") == "forward" for c in site.callers())
        and getattr(site.function, "name", "") == "forward"
    ]
    on_gpu = [
        (v, s)
        for v, s in from_a_parent or values
        if type(v) is Tensor and not v.origins and v.place is not Place.UNKNOWN
    ]
    if not on_gpu:
        return None
    packing, source = group[0], target.source
    assert packing.lengths
    node = packing.lengths[0]
    if all(is_sure_tensor(v, s) for v, s in values) or _callers_pass_a_tensor(target, packing):
        edits, doubt = rewrite.append(source, node, ".cpu()"), ""
    else:
        doubt = " if it is a tensor"
        as_tensor, imports = spelling.spell(packing.site, "torch.as_tensor")
        edits = imports + rewrite.surround(source, node, f"{as_tensor}(", ").cpu()")
    site = packing.site.at(node)
    return target.report(
        CODE,
        site,
        f"{quoted(site)} arrives on the replica's GPU{doubt}, but packing needs lengths on the CPU",
        related=call_chain(site),
        fix=Fix("safe", "Copy the lengths to the CPU.", tuple(edits)),
    )


def _callers_pass_a_tensor(target: Target, packing: Packing) -> bool:
    function = packing.site.function
    assert packing.lengths and function
    subject = getattr(packing.lengths[1], "subject", None)
    if subject is None or subject.position is None or function.name != "forward":
        return False
    passed = [
        value
        for facts in target.scripts
        for call in facts.wrapped_calls
        if any(
            getattr(module, "cls", None) is function.owner for module in options(call.wrapper.inner)
        )
        for key, _, value in call.arguments
        if key in (subject.position, subject.name)
    ]
    return bool(passed) and all(type(value) is Tensor and not value.otherwise for value in passed)


def _unpackings(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    for site in summary.facts.unpackings:
        call = site.node
        assert isinstance(call, ast.Call)
        has_length = syntax.argument(call, 3, "total_length") or any(
            k.arg is None for k in call.keywords
        )
        if has_length or not target.holds(site):
            continue
        note = "Unpack to the input's length. Results get longer where the input has spare padding."
        edits = _with_total_length(target, summary, site)
        yield target.report(
            CODE,
            site,
            "each replica unpacks to its own longest sequence, so their outputs cannot be gathered",
            related=call_chain(site),
            fix=Fix("unsafe", note, tuple(edits)) if edits else None,
            advice=""
            if edits
            else "Save the padded input's length before packing, and pass it as `total_length=`.",
        )


def _with_total_length(target: Target, summary: Summary, site: Site) -> list[Edit] | None:
    """Passes the time dim of what was packed, saved first if its name is reused."""
    source, function = target.source, site.function
    assert isinstance(site.node, ast.Call) and function
    earlier = [
        p
        for p in summary.facts.packings
        if p.site.function is function and p.site.node.lineno < site.node.lineno
    ]
    if not earlier or not earlier[-1].padded or earlier[-1].batch_first is ...:
        return None
    packing, (node, value) = earlier[-1], earlier[-1].padded
    if not syntax.is_pure(node):
        return None
    length = f"{source.segment(node)}.size({1 if packing.batch_first else 0})"
    if isinstance(node, ast.Name) and site.names.get(node.id) is value:
        return rewrite.add_argument(source, site.node, f"total_length={length}")
    statement = syntax.parents_of(source, packing.site.node)[-1]
    always_packed = conditions.atoms(packing.site.branch) <= conditions.atoms(site.branch)
    if not isinstance(statement, ast.Assign) or not rewrite.stands_alone(source, statement):
        return None
    if not always_packed or "total_length" in function.local_names:
        return None
    saved = rewrite.insert_before(source, statement, f"total_length = {length}")
    return saved + rewrite.add_argument(source, site.node, "total_length=total_length")


RULE = Rule(
    code=CODE,
    name="packed-sequence",
    summary="A sequence is packed with lengths on the GPU, or unpacked with no `total_length`.",
    why=(
        "DataParallel moves a lengths tensor to the GPU, where `pack_padded_sequence` refuses "
        "it. `pad_packed_sequence` pads to the longest sequence that it sees, and that differs "
        "between replicas."
    ),
    fix_safety=(
        "Safe for the lengths. Unsafe for `total_length=`, which lengthens the result when the "
        "input has spare padding."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 8, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.long(), batch_first=True)
        return self.rnn(packed)[1][-1]
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 8, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.long().cpu(), batch_first=True)
        return self.rnn(packed)[1][-1]
""",
    check=check,
)
