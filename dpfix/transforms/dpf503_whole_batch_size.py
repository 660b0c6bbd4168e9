"""DPF503: the whole batch's size, or a shard's longest length, in forward."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    Event,
    Happening,
    Plain,
    Summary,
    Value,
    Wrapper,
    batch_rows,
    called_paths,
    force,
    is_longest,
    named_arguments,
    stored_constant,
    syntax,
    tensors_in,
    wrapped_calls,
)
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, call_chain, once_per_node, quoted

CODE = "DPF503"


_WHOLE_BATCH = "uses the size of the whole batch, but a replica gets only a part of it"
_LONGEST = (
    "uses the longest length in this replica's part of the batch, which differs between replicas"
)


def check(target: Target) -> Iterable[Diagnostic]:
    inside = [d for summary in target.replicated_paths for d in _reports(target, summary)]
    inside += (d for summary, _ in target.outermost_paths for d in _padded(target, summary))
    calls = wrapped_calls(target.scripts)
    return once_per_node([*inside, *(d for call in calls for d in _passed_in(target, *call))])


def _padded(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    for returned, value in summary.facts.returns:
        for tensor in tensors_in(value):
            site = tensor.axis and tensor.axis.argument and tensor.axis.argument.padded_at
            if site and target.holds(site):
                yield target.report(
                    CODE,
                    site,
                    f"{quoted(site)} {_LONGEST}",
                    related=[(returned, "returned here, and cannot be gathered")],
                    advice="Pad to a length that the caller passes in.",
                )


def _passed_in(target: Target, call: Event, wrapper: Wrapper) -> Iterator[Diagnostic]:
    for summary in called_paths(target.program, wrapper) if target.holds(call.site) else ():
        for name, node, value in named_arguments(call, summary.entry):
            subject = summary.facts.arguments.get(name)
            if (
                subject
                and subject.is_number
                and (syntax.size_query(node)[1] == 0 or _is_whole_batch(value, set()))
            ):
                site = call.site.at(node)
                message = f"{quoted(site)} is the size of the whole batch, and is not split"
                yield target.report(
                    CODE, site, message, advice="Take the size from the input, inside forward."
                )


def _reports(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    wrapper = target.wrapper_of(summary)
    calls = (call for call, called in wrapped_calls(target.scripts) if called is wrapper)
    batches = {batch_rows(call) for call in calls} - {1}  # One sample only warms the model up.
    for event in [*summary.facts.of(Happening.SIZE), *_baked_in(target, summary)]:
        site, size = event.site, event.receiver
        is_whole = not is_longest(size)
        if target.holds(site) and (not is_whole or _is_whole_batch(size, batches)):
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


def _is_whole_batch(size: Value, batches: set[int | None]) -> bool:
    """Its value decides where both it and the batches' sizes are known, and otherwise its name."""
    if batches and None not in batches and type(constant := stored_constant(size)) is int:
        return constant in batches
    return getattr(force(size), "role", "") == "batch size"


def _baked_in(target: Target, summary: Summary) -> Iterator[Event]:
    """Tensors that the constructor sizes for the whole batch and that forward reads."""
    read = {origin.attribute for origin in summary.facts.origins if origin.attribute}
    assignments = [assignment.site for attribute in read for assignment in attribute.assignments]
    for event in target.program.blueprint(summary.cls).facts.of(Happening.SIZE):
        if any(event.site.node in ast.walk(assignment.node) for assignment in assignments):
            yield event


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
