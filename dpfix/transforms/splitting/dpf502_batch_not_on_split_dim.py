"""DPF502: the batch is not on the dim that is split."""

from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import Site, Value, constant_of, options, tensors_in
from dpfix.analysis.libraries.tensors.switches import is_switched_off
from dpfix.analysis.queries.batches.layouts import (
    argument_layouts,
    has_time_major_input,
    result_layout,
    trace_of,
    values_passed,
)
from dpfix.analysis.queries.wrappers.wrapping import wrapped_calls
from dpfix.analysis.runs.starts import Summary
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.edits.attempts import attempt
from dpfix.transforms.rule import Rule
from dpfix.transforms.splitting import batch_dims
from dpfix.transforms.target import Related, Target, once_per_node

CODE = "DPF502"

_Problem = tuple[Site, str, str]
"""Where it is, what is wrong, and what to do."""


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(d for path in target.outermost_paths for d in _reports(target, *path))


def _reports(target: Target, summary: Summary, dim: object) -> Iterator[Diagnostic]:
    faults = [
        fault
        for fault in (*_arguments(target, summary, dim), *_results(target, summary, dim))
        if target.holds(fault[0]) and not is_switched_off(summary.facts, fault[0])
    ]
    for site, message, advice in faults:
        fix, advice = attempt(lambda: batch_dims.fix_for(target, summary), advice)
        yield target.report(
            CODE,
            site,
            message,
            related=_wrap_of(target, summary),
            fix=fix,
            advice=advice,
        )


def _wrap_of(target: Target, summary: Summary) -> list[Related]:
    wrapper = target.wrapper_of(summary)
    return [(wrapper.site, "wrapped here")] if wrapper else []


def _arguments(target: Target, summary: Summary, dim: object) -> Iterator[_Problem]:
    for event in summary.facts.of(Happening.SEQUENCE):
        batch_first = constant_of(event.result)
        # The axis follows dim 0, which holds the time steps under `dim=1`.
        wrong_dim = (
            0 if batch_first is (dim == 1) else 1 if dim == 0 and batch_first is True else None
        )
        sequence = _argument_at(event.receiver, wrong_dim) if dim in (0, 1) else ""
        if sequence and not _arrives_packed(target, summary, sequence):
            yield (
                event.site,
                f"`{sequence}` is split along its time steps, "
                "so each replica sees a part of every sequence",
                "Use `batch_first=True` with the batch in dim 0, "
                "or wrap a time-major model with `dim=1`.",
            )
    for event in summary.facts.of(Happening.HIDDEN_STATE) if dim == 0 else ():
        state = _argument_at(event.receiver, 0)
        if state and not _is_rearranged(summary, event.receiver, state):
            yield (
                event.site,
                f"the hidden state `{state}` has its batch in dim 1, but is split on dim 0",
                "Pass and return the state with the batch first, and transpose it inside forward.",
            )


def _is_rearranged(summary: Summary, state: Value, argument: str) -> bool:
    """After `if state is not None: state = tuple(...)`, the argument itself can only be None."""
    swaps = summary.facts.of("torch.transpose", "torch.permute", "torch.swapaxes")
    roots = (root for swap in swaps for t in tensors_in(swap.result) for root in t.roots)
    return len(options(state)) > 1 and any(root.name == argument for root in roots)


def _arrives_packed(target: Target, summary: Summary, argument: str) -> bool:
    """A PackedSequence has no time dim. That it cannot be split is for DPF501 to say."""
    wrappers = target.wrapping.outermost.get(summary.cls, ())
    calls = (call for call, wrapper in wrapped_calls(target.scripts) if wrapper in wrappers)
    tags = {getattr(v, "tag", "") for call in calls for v in values_passed(call, summary, argument)}
    return tags == {"packed"}


def _results(target: Target, summary: Summary, dim: object) -> Iterator[_Problem]:
    if dim == 1 and has_time_major_input(argument_layouts(target.program, summary)):
        for site, value in trace_of(target.program, summary).facts.returns:
            layouts = filter(None, map(result_layout, tensors_in(value)))
            if any(layout.dim == 0 or layout.form == "folded" for layout in layouts):
                yield (
                    site,
                    "the result does not have its batch in dim 1, but is gathered on dim 1",
                    "Return it with the batch second.",
                )
    for site, value in summary.facts.returns if dim == 0 else ():
        tensors = tensors_in(value)
        if any(t.axis and t.axis.dim != 0 and t.tag != "hidden" for t in tensors):
            yield (
                site,
                "the result does not have its batch in dim 0, but is gathered on dim 0",
                "Return it with the batch first.",
            )
        elif any(tensor.tag == "hidden" for tensor in tensors):
            yield (
                site,
                "the returned hidden state has its batch in dim 1, but is gathered on dim 0",
                "Transpose it so that the batch comes first.",
            )


def _argument_at(value: Value, dim: int | None) -> str:
    """The argument of forward whose dim 0 is this dim of a value."""
    axes = (tensor.axis for tensor in tensors_in(value))
    return next(
        (axis.argument.name for axis in axes if axis and axis.argument and axis.dim == dim), ""
    )


RULE = Rule(
    code=CODE,
    name="batch-not-on-split-dim",
    summary="The batch is not on the dim that DataParallel splits and gathers.",
    why=(
        "An RNN or Transformer is time-major unless `batch_first=True`, and its hidden state "
        "always has the batch in dim 1. "
        "Splitting dim 0 then cuts the sequences or the layers. With time-major "
        "input nothing raises, and the results are wrong."
    ),
    fix_safety=(
        "Unsafe, because it changes what callers have to pass. The wrapper gets `dim=1` if every "
        "argument and result has its batch there. Otherwise those that do are transposed on both "
        "sides of each call. No fix where a time-major model has a tensor whose batch cannot be "
        "found, or where a caller is out of reach. Needs a wrapped model, or `--assume-wrapped`."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 8)

    def forward(self, x):
        return self.rnn(x)[0]


model = nn.DataParallel(Net().cuda())
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 8)

    def forward(self, x):
        return self.rnn(x)[0]


model = nn.DataParallel(Net().cuda(), dim=1)
""",
    check=check,
)
