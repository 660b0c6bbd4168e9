"""DPF501: an input that is not split, or is split wrongly."""

import re
from collections.abc import Iterable, Iterator

from dpfix.analysis import naming
from dpfix.analysis.evidence import Subject
from dpfix.analysis.facts import WrappedCall
from dpfix.analysis.runs import Summary
from dpfix.analysis.values import (
    UNKNOWN,
    Items,
    Module,
    Object,
    Tensor,
    Value,
    force,
    forced_leaves,
    tensors_in,
)
from dpfix.analysis.wrapping import split_dim, uses_one_gpu
from dpfix.transforms.rule import Diagnostic, Rule
from dpfix.transforms.target import Related, Target, once_per_node, quoted

CODE = "DPF501"


def check(target: Target) -> Iterable[Diagnostic]:
    found: list[Diagnostic] = []
    for facts in target.scripts:
        for call in facts.wrapped_calls:
            if target.holds(call.site) and not uses_one_gpu(call.wrapper):
                for summary in _called(target, call):
                    found += _at_call(target, call, summary)
    if target.options.assume_wrapped:
        found += (d for summary, _ in target.outermost_paths for d in _in_forward(target, summary))
    return once_per_node(found)


def _called(target: Target, call: WrappedCall) -> list[Summary]:
    classes = (m.cls for m in forced_leaves(call.wrapper.inner) if type(m) is Module and m.cls)
    return [summary for cls in classes if (summary := target.program.forward(cls))]


def _at_call(target: Target, call: WrappedCall, summary: Summary) -> Iterator[Diagnostic]:
    parameters = [parameter.arg for parameter in summary.entry.positional[1:]]
    sizes = [
        v.leading for _, _, v in call.arguments if type(v) is Tensor and type(v.leading) is int
    ]
    has_tensor = any(
        type(leaf) is Tensor or leaf is UNKNOWN
        for _, _, v in call.arguments
        for leaf in forced_leaves(v)
    )
    for key, node, value in call.arguments:
        name = key if isinstance(key, str) else parameters[key] if key < len(parameters) else ""
        subject, value = summary.facts.arguments.get(name), force(value)
        if subject is None:
            continue
        problem = None
        if (
            type(value) is Object
            and not _is_a_collection(target, value)
            and _tensor_fields(subject)
        ):
            fields = ", ".join(f"`{field}`" for field in _tensor_fields(subject))
            problem = (
                "is an object, so every replica gets all of it",
                f"Pass {fields} as tensors, or in a dict.",
            )
        elif type(value) is Tensor and value.tag == "packed":
            problem = (
                "is a PackedSequence, which cannot be split by sample",
                "Pass the padded tensor and the lengths, and pack them in forward.",
            )
        elif type(value) is Items and not value.exact and value.kind == "list":
            if tensors_in(value) and _is_a_batch_of_samples(summary, subject):
                problem = (
                    "is a list of samples, so each sample is split instead of the list",
                    "Stack or pad the samples into one tensor.",
                )
            elif not tensors_in(value) and (
                _is_lengths(summary, subject) or (subject.iterated and not has_tensor)
            ):
                problem = (
                    "is Python data, so every replica gets all of it",
                    "Pass it as a tensor with the batch in dim 0.",
                )
        elif type(value) is Tensor and type(value.leading) is int and value.leading != sizes[0]:
            if split_dim(call.wrapper) == 0 and not any(
                r.state and subject in _roots(r.state) for r in summary.facts.recurrences
            ):
                problem = (
                    "has no batch dimension, but is split like the batch",
                    "Make it a buffer, or give it a leading dim with one copy for each GPU.",
                )
        if problem:
            reads: list[Related] = [
                (site, f"forward reads `{field}`") for field, (_, site) in subject.fields.items()
            ]
            site = call.site.at(node)
            related = [
                (call.wrapper.site, "wrapped here"),
                (subject.iterated, "forward iterates over it"),
                *reads,
            ]
            yield target.report(
                CODE, site, f"{quoted(site)} {problem[0]}", related=related, advice=problem[1]
            )


def _roots(value: Value) -> list[Subject]:
    return [root for tensor in tensors_in(value) for root in tensor.roots]


def _is_a_collection(target: Target, value: Object) -> bool:
    bases = target.program.lineage(value.cls).external
    return any(re.search(r"(?i)tuple|dict|list", base) for base in bases)


def _tensor_fields(subject: Subject) -> list[str]:
    if naming.SETTINGS.match(subject.name):
        return []
    return [
        name
        for name, (field, _) in subject.fields.items()
        if field.on_device or field.is_tensor_somewhere()
    ]


def _is_a_batch_of_samples(summary: Summary, subject: Subject) -> bool:
    """Forward adds a batch dim to each member, or joins the results along dim 0."""
    function = subject.iterated.function if subject.iterated else None
    return bool(
        function
        and re.search(
            r"\[None\]|unsqueeze\(0\)|(?:cat|stack)\(\w+(?:, (?:dim=)?0)?\)", function.text
        )
    )


def _is_lengths(summary: Summary, subject: Subject) -> bool:
    return any(p.lengths and subject in _roots(p.lengths[1]) for p in summary.facts.packings)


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
        "None. The finding names the tensors to pass. Needs a wrapped model, or `--assume- "
        "wrapped`."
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
