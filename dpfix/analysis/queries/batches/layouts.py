"""In which dim each argument and each result of a forward has its batch."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.facts import Facts, Summary
from dpfix.analysis.domain.values import (
    Axis,
    Items,
    Plain,
    Tensor,
    Value,
    constant_of,
    force,
    leaves,
    options,
    tensors_in,
)
from dpfix.analysis.graph.calls import named_arguments
from dpfix.analysis.libraries.modules.rnn import PACK, RECURRENT_CALLS
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.batch_trace import FOLDED, Trace, trace_batch
from dpfix.analysis.queries.modules.forward_calls import forward_calls

_FLATTEN = ("view", "reshape", "flatten")


@dataclass(frozen=True, slots=True)
class Layout:
    dim: int | None
    """None where nothing shows it."""
    form: Literal["tensor", "tuple", "nested", "scalar", "shared", "folded"] = "tensor"
    """A `tuple` is flat, as an LSTM's state is. A `shared` tensor, such as an attention mask, is
    the same for every sample. A `folded` one is `(steps * batch, width)`."""
    is_state: bool = False


def argument_layouts(program: Program, summary: Summary) -> dict[str, Layout]:
    """Return the layout of each argument that may hold tensors."""

    def find() -> dict[str, Layout]:
        facts = trace_batch(program, summary, {}).facts
        shown: dict[Subject, set[Layout]] = defaultdict(set)
        for subject, evidence in (*_sequences(facts), *_states(facts)):
            shown[subject].add(evidence)
        layouts = {}
        for name, subject in facts.arguments.items():
            if found := shown[subject]:
                layouts[name] = _common(found)
            elif subject.is_unbatched:
                layouts[name] = Layout(None, "shared")
            elif layout := _as_passed(program, summary, facts, subject):
                layouts[name] = layout
        if has_time_major_input(layouts):
            unknown = [name for name, layout in layouts.items() if layout == Layout(None)]
            layouts |= {name: Layout(1) for name in unknown if _takes_first_step(summary, name)}
            dims = {name: layout.dim for name, layout in layouts.items()}
            layouts |= dict(_targets(trace_batch(program, summary, dims).facts, summary))
        return layouts

    return program.remember(("layouts", summary), find)


def _takes_first_step(summary: Summary, name: str) -> bool:
    """Whether forward takes `target[0]`, which is of use only as the first time step."""
    uses = summary.entry.mentions(name)
    for use in (u.outward() if syntax.last_name(u.parent) == "data" else u for u in uses):
        if isinstance(use.parent, ast.Subscript) and use.parent.value is use.node:
            if syntax.literal(getattr(use.parent.slice, "elts", [use.parent.slice])[0]) == 0:
                return True
    return False


def _targets(facts: Facts, summary: Summary) -> Iterator[tuple[str, Layout]]:
    """The arguments that a loss compares with a time-major result, and so are laid out alike."""
    losses = (n for n in facts.events if "loss" in n.lower() or n.endswith(("entropy", "logits")))
    for call in facts.of(*losses):
        given = call.arguments.positional
        if len(given) < 2 or type(given[0][1]) is not Tensor or "ctc" in call.name.lower():
            continue
        scores, node, is_flattened = _tensor_layout(given[0][1]), given[1][0], False
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr not in ("contiguous", "float", "long", *_FLATTEN):
                break
            is_flattened |= node.func.attr in _FLATTEN
            node = node.func.value
        name = getattr(node, "id", "")
        is_argument = name in facts.arguments and call.site.function is summary.entry
        if is_argument and not any(use.is_store for use in summary.entry.mentions(name)):
            if scores.dim == 1 and not scores.is_state:
                # What comes in flat has its samples spread over all of dim 0.
                yield name, Layout(1 if is_flattened == (scores.form == "folded") else None)


def _common(layouts: set[Layout]) -> Layout:
    if len(layouts) == 1:
        return next(iter(layouts))
    # An LSTM's pair or a GRU's tensor, as an option chooses.
    is_state = all(layout.is_state for layout in layouts)
    return Layout(1, "nested", is_state=True) if is_state else Layout(None)


def has_time_major_input(layouts: dict[str, Layout]) -> bool:
    return any(layout.dim == 1 and not layout.is_state for layout in layouts.values())


def trace_of(program: Program, summary: Summary) -> Trace:
    """The trace with the batch where the arguments have it."""
    layouts = argument_layouts(program, summary)
    is_usual = not has_time_major_input(layouts)
    dims = {
        name: layout.dim
        for name, layout in layouts.items()
        if not (is_usual and layout == Layout(None))
    }
    trace = trace_batch(program, summary, dims)
    if program.is_time_major(summary.cls):
        for tensor in (t for _, value in trace.facts.returns for t in tensors_in(value)):
            if tensor.axis is None and (tensor.rank or 0) > 1:
                tensor.axis = Axis(None, 1)
    return trace


def result_layout(value: Value) -> Layout | None:
    """Return the layout of something in a trace's result, or None if it holds no tensor."""
    held = [leaf for leaf in leaves(value) if type(leaf) is not Plain]
    if not held:
        return None
    found = {_tensor_layout(leaf) if type(leaf) is Tensor else Layout(None) for leaf in held}
    layout = _common(found)
    if type(value) is Tensor and not value.otherwise:
        return layout
    if layout.form != "tensor":
        return Layout(None)
    is_flat = type(value) is Items and value.kind == "tuple" and value.members == held
    return Layout(layout.dim, "tuple" if is_flat else "nested", layout.is_state)


def _tensor_layout(tensor: Tensor) -> Layout:
    if tensor.tag == "hidden":
        return Layout(1, is_state=True)
    if tensor.rank == 0:
        return Layout(0, "scalar")
    if tensor.axis is None:
        return Layout(None)
    argument, dim = tensor.axis.argument, tensor.axis.dim
    if argument is FOLDED:
        return Layout(1, "folded") if dim == 0 else Layout(None)
    # What code that cannot be read returns has a dim 0 too, which need not be the batch.
    is_foreign = type(argument) is Subject and not (argument.from_caller or argument.padded_at)
    return Layout(None if is_foreign else dim)


def _sequences(facts: Facts) -> Iterator[tuple[Subject, Layout]]:
    uses = [
        (event.receiver, constant_of(event.result))
        for event in facts.of(Happening.SEQUENCE)
        if getattr(event.receiver, "tag", "") != "packed"
    ]
    uses += [(call["input"], call.constant("batch_first", False)) for call in facts.of(PACK)]
    for sequence, batch_first in uses:
        axis = sequence.axis if type(sequence) is Tensor else None
        if axis and axis.argument and axis.dim < 2 and isinstance(batch_first, bool):
            yield axis.argument, Layout(int(axis.dim == batch_first))


def _states(facts: Facts) -> Iterator[tuple[Subject, Layout]]:
    for call in facts.of(*RECURRENT_CALLS):
        state = call["hx"]
        is_pair = ".LSTM." in call.name and type(state) is Tensor
        for tensor in tensors_in(state):
            axis, subject = tensor.axis, tensor.subject
            if subject and subject.any_of and (axis is None or axis.argument is subject):
                # `h, c = state`, or `states[layer]`
                yield subject.any_of[0], Layout(1, "tuple" if axis else "nested", is_state=True)
            elif axis and axis.argument and axis.dim == 0:
                yield axis.argument, Layout(1, "tuple" if is_pair else "tensor", is_state=True)


def _as_passed(program: Program, summary: Summary, facts: Facts, subject: Subject) -> Layout | None:
    """Infer from its callers the layout of an argument that no sequence layer takes."""
    calls = forward_calls(program, summary.cls).calls
    given = [v for call in calls for v in values_passed(call, summary, subject.name)]
    tensors = [tensor for value in given for tensor in tensors_in(value)]
    if given and all(type(leaf) is Plain for value in given for leaf in leaves(value)):
        return None
    is_used_as_one = subject.is_tensor_somewhere() or subject.array_like or subject.has_parts
    is_lengths = hints.looks_like_lengths(subject.name) and not subject.is_number
    is_lengths |= any(subject in t.roots for p in facts.of(PACK) for t in tensors_in(p["lengths"]))
    if is_lengths or (tensors and all(tensor.rank == 1 for tensor in tensors)):
        return Layout(0)
    return Layout(None) if tensors or is_used_as_one or subject.on_device else None


def values_passed(call: Event, summary: Summary, parameter: str) -> list[Value]:
    """What a call to forward may give for a parameter."""
    named = named_arguments(call, summary.entry)
    return [v for name, _, value in named if name == parameter for v in options(force(value))]
