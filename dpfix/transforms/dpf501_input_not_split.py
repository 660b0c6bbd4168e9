"""DPF501: an input that is not split, or is split wrongly."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    PACK,
    Event,
    Happening,
    Items,
    Object,
    Plain,
    Subject,
    Summary,
    Tensor,
    Value,
    Wrapper,
    batch_rows,
    called_paths,
    force,
    hints,
    leaves,
    named_arguments,
    options,
    split_dim,
    syntax,
    tensors_in,
    wrapped_calls,
)
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Related, Target, once_per_node, quoted

CODE = "DPF501"

Problem = tuple[str, str]
"""What is wrong with an argument, and what to do."""
_PACKED = (
    "is a PackedSequence, which cannot be split by sample",
    "Pass the padded tensor and the lengths, and pack them in forward.",
)
_SAMPLES = (
    "is a list of samples, so each sample is split instead of the list",
    "Stack or pad the samples into one tensor.",
)
_PYTHON_DATA = (
    "is not a tensor, so every replica gets all of it",
    "Pass it as a tensor with the batch in dim 0.",
)
_TEXT = (
    "holds strings, so every replica gets all of them",
    "Turn them into a tensor of token ids before the call.",
)
_UNBATCHED = (
    "has no batch dimension, but is split like the batch",
    "Make it a buffer, or give it a leading dim with one copy for each GPU.",
)


def check(target: Target) -> Iterable[Diagnostic]:
    found: list[Diagnostic] = []
    for call, wrapper in wrapped_calls(target.scripts):
        for summary in called_paths(target.program, wrapper) if target.holds(call.site) else ():
            found += _at_call(target, call, wrapper, summary)
            found += _stored_inputs(target, call, summary)
    if target.options.assume_wrapped:
        found += (d for summary, _ in target.outermost_paths for d in _in_forward(target, summary))
    return once_per_node(found)


def _at_call(
    target: Target, call: Event, wrapper: Wrapper, summary: Summary
) -> Iterator[Diagnostic]:
    for name, node, value in named_arguments(call, summary.entry):
        subject = summary.facts.arguments.get(name)
        given = [v for v in options(force(value)) if getattr(v, "kind", "") != "none"]
        problems = [_problem(target, call, summary, subject, v) for v in given] if subject else []
        if subject and problems and all(problems) and (problem := problems[0]):
            site = call.site.at(node)
            related: list[Related] = [
                (wrapper.site, "wrapped here"),
                (subject.iterated, "forward iterates over it"),
                *(
                    (read, f"forward reads `{field}`")
                    for field, (_, read) in subject.fields.items()
                ),
            ]
            yield target.report(
                CODE, site, f"{quoted(site)} {problem[0]}", related=related, advice=problem[1]
            )


def _problem(
    target: Target, call: Event, summary: Summary, subject: Subject, value: Value
) -> Problem | None:
    if type(value) is Object and not _is_a_collection(target, value):
        held = [name for name, field in value.attributes.items() if type(field.value) is Tensor]
        if names := _tensor_fields(subject) or (held if subject.has_methods else []):
            fields = ", ".join(f"`{field}`" for field in names)
            return (
                "is an object, so every replica gets all of it",
                f"Pass {fields} as tensors, or in a dict.",
            )
    if subject.holds_text and subject.iterated:
        return _TEXT
    if type(value) is Tensor and value.tag == "packed":
        return _PACKED
    if type(value) is Plain and value.kind == "array":
        return _PYTHON_DATA
    is_per_sample = bool(subject.iterated) or _is_lengths(summary, subject)
    if type(value) is Plain:
        return _PYTHON_DATA if value.kind == "data" and is_per_sample else None
    if type(value) is Items and not value.exact and value.kind == "list":
        members = list(leaves(value))
        if members and all(type(member) is Plain for member in members):
            return _PYTHON_DATA if is_per_sample else None
        return _SAMPLES if _is_a_batch_of_samples(subject) else None
    return _UNBATCHED if _has_no_batch_dim(call, summary, subject, value) else None


def _has_no_batch_dim(call: Event, summary: Summary, subject: Subject, value: Value) -> bool:
    if (
        type(value) is not Tensor
        or type(call.receiver) is not Wrapper
        or split_dim(call.receiver) != 0
    ):
        return False
    if any(subject in _roots(state.receiver) for state in summary.facts.of(Happening.HIDDEN_STATE)):
        return False
    is_a_mask = subject.is_unbatched and value.rank in (None, 2)
    return is_a_mask or (value.rows is not None and batch_rows(call) not in (None, value.rows))


def _stored_inputs(target: Target, call: Event, summary: Summary) -> Iterator[Diagnostic]:
    """A batch that reaches forward through a setter, and not as an argument."""
    read = (origin.attribute for origin in summary.facts.origins)
    for attribute in dict.fromkeys(filter(None, read)):
        for step in attribute.assignments:
            value = force(step.value) if step.late and step.site.function else None
            if type(value) is Tensor and (value.rank or 0) > 1 and value.rows:
                if value.rows == batch_rows(call):
                    yield target.report(
                        CODE,
                        step.site if target.holds(step.site) else call.site,
                        f"`self.{attribute.name}` holds the whole batch, and is not split",
                        related=[(step.site, "stored here"), (call.site, "called here")],
                        advice="Pass it to forward as an argument.",
                    )


def _roots(value: Value) -> list[Subject]:
    return [root for tensor in tensors_in(value) for root in tensor.roots]


def _is_a_collection(target: Target, value: Object) -> bool:
    bases = target.program.lineage(value.cls).external
    return any(base.lower().endswith(("tuple", "dict", "list")) for base in bases)


def _tensor_fields(subject: Subject) -> list[str]:
    if hints.looks_like_settings(subject.name):
        return []
    return [
        name
        for name, (field, _) in subject.fields.items()
        if field.on_device or field.is_tensor_somewhere()
    ]


def _is_a_batch_of_samples(subject: Subject) -> bool:
    """Forward adds a batch dim to each member, or joins the results along dim 0."""
    function = subject.iterated.function if subject.iterated else None
    return function is not None and any(map(_builds_dim_0, ast.walk(function.node)))


def _builds_dim_0(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return syntax.literal(node.slice) is None
    if not (isinstance(node, ast.Call) and node.args):
        return False
    if syntax.last_name(node.func) in ("cat", "stack"):
        is_of_all = isinstance(node.args[0], ast.Name | ast.ListComp)
        return is_of_all and syntax.literal(syntax.argument(node, 1, "dim"), 0) == 0
    return syntax.last_name(node.func) == "unsqueeze" and syntax.literal(node.args[-1]) == 0


def _is_lengths(summary: Summary, subject: Subject) -> bool:
    return any(subject in _roots(packing["lengths"]) for packing in summary.facts.of(PACK))


def _in_forward(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    """With no call in sight, the fields that forward reads show a batch object."""
    for name, subject in summary.facts.arguments.items():
        if fields := _tensor_fields(subject):
            site = subject.fields[fields[0]][1]
            if target.holds(site):
                listed = ", ".join(f"`{field}`" for field in fields)
                message = (
                    f"`{name}` is an object, and only tuples, lists and dicts of tensors are split"
                )
                yield target.report(
                    CODE, site, message, advice=f"Pass {listed} as tensors, or in a dict."
                )


RULE = Rule(
    code=CODE,
    name="input-not-split",
    summary="An input is not split between the replicas, or is split wrongly.",
    why=(
        "DataParallel splits every tensor that it finds in tuples, lists and dicts, and gives "
        "anything else whole to each replica. A batch object or Python data is then processed "
        "once for each GPU. A list of samples, a PackedSequence or a tensor with no batch dim "
        "is cut in the wrong place."
    ),
    fix_safety=(
        "None. The finding names the tensors to pass. Needs a wrapped model, or `--assume-wrapped`."
    ),
    before="""\
class Batch:
    def __init__(self, text):
        self.text = text


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, batch):
        return self.fc(batch.text)


model = nn.DataParallel(Net().cuda())
out = model(Batch(torch.ones(8, 4).cuda()))
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, text):
        return self.fc(text)


model = nn.DataParallel(Net().cuda())
out = model(torch.ones(8, 4).cuda())
""",
    check=check,
)
