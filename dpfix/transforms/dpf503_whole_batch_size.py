"""DPF503: the whole batch's size, or a shard's longest length, in forward."""

import ast
import re
from collections.abc import Iterable, Iterator

from dpfix.analysis.evidence import Subject
from dpfix.analysis.facts import WrappedCall
from dpfix.analysis.runs import Summary
from dpfix.analysis.values import (
    Plain,
    Site,
    Value,
    tensors_in,
)
from dpfix.analysis.wrapping import called_paths, named_arguments, uses_one_gpu
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, call_chain, once_per_node, quoted

CODE = "DPF503"


_FIRST_DIM = re.compile(r"\.size\(0\)$|\.(?:shape|size\(\))\[0\]$|^len\(\w+\)$")
_WHOLE_BATCH = "uses the size of the whole batch, but a replica gets only a part of it"
_LONGEST = (
    "uses the longest length in this replica's part of the batch, which differs between replicas"
)


def check(target: Target) -> Iterable[Diagnostic]:
    inside = [d for summary in target.replicated_paths for d in _reports(target, summary)]
    inside += (d for summary, _ in target.outermost_paths for d in _padded(target, summary))
    calls = (
        call for facts in target.scripts for call in facts.wrapped_calls if target.holds(call.site)
    )
    return once_per_node([*inside, *(d for call in calls for d in _passed_in(target, call))])


def _padded(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    for returned, value in summary.facts.returns:
        for tensor in tensors_in(value):
            site = tensor.leading.padded_at if isinstance(tensor.leading, Subject) else None
            if site and target.holds(site):
                yield target.report(
                    CODE,
                    site,
                    f"{quoted(site)} {_LONGEST}",
                    related=[(returned, "returned here, and cannot be gathered")],
                    advice="Pad to a length that the caller passes in.",
                )


def _passed_in(target: Target, call: WrappedCall) -> Iterator[Diagnostic]:
    for summary in () if uses_one_gpu(call.wrapper) else called_paths(target.program, call):
        for name, node, value in named_arguments(call, summary):
            subject = summary.facts.arguments.get(name)
            is_the_size = getattr(value, "role", "") == "batch size" or _FIRST_DIM.search(
                ast.unparse(node)
            )
            if subject and subject.is_number and is_the_size:
                site = call.site.at(node)
                message = f"{quoted(site)} is the size of the whole batch, and is not split"
                yield target.report(
                    CODE, site, message, advice="Take the size from the input, inside forward."
                )


def _reports(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    for site, size in [*summary.facts.sizes, *_baked_in(target, summary)]:
        if target.holds(site):
            is_whole = getattr(size, "role", "") == "batch size"
            yield target.report(
                CODE,
                site,
                f"{quoted(site)} {_WHOLE_BATCH if is_whole else _LONGEST}",
                related=[
                    (size.site if type(size) is Plain else None, "the size comes from here"),
                    *call_chain(site),
                ],
                advice=f"Take the size from the input, as in `x.size({0 if is_whole else 1})`.",
            )


def _baked_in(target: Target, summary: Summary) -> Iterator[tuple[Site, Value]]:
    """Tensors that the constructor sizes for the whole batch and that forward reads."""
    read = {origin.attribute for origin in summary.facts.origins if origin.attribute}
    assignments = [assignment.site for attribute in read for assignment in attribute.assignments]
    for site, size in target.program.blueprint(summary.cls).facts.sizes:
        if any(site.node in ast.walk(assignment.node) for assignment in assignments):
            yield site, size


RULE = Rule(
    code=CODE,
    name="whole-batch-size",
    summary="Forward uses the size of the whole batch, or the longest length of its own part.",
    why=(
        "A stored batch size is too large for a replica's share. A width taken from "
        "`lengths.max()` differs between replicas, so it matches neither the padded input nor "
        "the other replicas' outputs."
    ),
    fix_safety="None. Needs a wrapped model, or `--assume-wrapped`.",
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.batch_size = 8

    def forward(self, x):
        return self.fc(x.view(self.batch_size, 4))


model = nn.DataParallel(Net().cuda())
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x.view(x.size(0), 4))


model = nn.DataParallel(Net().cuda())
""",
    check=check,
)
