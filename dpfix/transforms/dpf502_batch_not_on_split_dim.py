"""DPF502: the batch is not on the dim that is split."""

from collections.abc import Iterable, Iterator

from dpfix.analysis import Happening, Site, Summary, Value, constant_of, is_switched_off, tensors_in
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Related, Target, once_per_node

CODE = "DPF502"


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(
        target.report(CODE, site, message, related=_wrap_of(target, summary), advice=advice)
        for summary, dim in target.outermost_paths
        for site, message, advice in _faults(summary, dim)
        if target.holds(site) and not is_switched_off(summary.facts, site)
    )


def _wrap_of(target: Target, summary: Summary) -> list[Related]:
    wrapper = target.wrapper_of(summary)
    return [(wrapper.site, "wrapped here")] if wrapper else []


def _faults(summary: Summary, dim: object) -> Iterator[tuple[Site, str, str]]:
    for event in summary.facts.of(Happening.SEQUENCE):
        batch_first = constant_of(event.result)
        # The axis follows dim 0, which holds the time steps under `dim=1`.
        wrong_dim = (
            0 if batch_first is (dim == 1) else 1 if dim == 0 and batch_first is True else None
        )
        if dim in (0, 1) and (sequence := _argument_at(event.receiver, wrong_dim)):
            yield (
                event.site,
                f"`{sequence}` is split along its time steps, "
                "so each replica sees a part of every sequence",
                "Use `batch_first=True` with the batch in dim 0, "
                "or wrap a time-major model with `dim=1`.",
            )
    for event in summary.facts.of(Happening.HIDDEN_STATE) if dim == 0 else ():
        if state := _argument_at(event.receiver, 0):
            yield (
                event.site,
                f"the hidden state `{state}` has its batch in dim 1, but is split on dim 0",
                "Pass and return the state with the batch first, and transpose it inside forward.",
            )
    for site, value in summary.facts.returns if dim == 0 else ():
        if any(tensor.axis and tensor.axis.dim != 0 for tensor in tensors_in(value)):
            yield (
                site,
                "the result does not have its batch in dim 0, but is gathered on dim 0",
                "Return it with the batch first.",
            )
        elif any(tensor.tag == "hidden" for tensor in tensors_in(value)):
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
    fix_safety="None. Needs a wrapped model, or `--assume-wrapped`.",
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
