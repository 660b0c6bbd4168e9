"""DPF607: parameters that never reach the loss."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.events import Event
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.unused import unused_weights
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import rewrite
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF607"
_OPTION = "find_unused_parameters"


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    for wrap in (wrap for wrap in job.wraps if target.holds(wrap.site)):
        built = wrap.built
        switches = (built.constant(name, False) for name in (_OPTION, "static_graph"))
        if any(switch is not False for switch in switches) or len(built.node.args) > 6:
            continue
        if unused := unused_weights(job, wrap):
            names = ", ".join(f"`{name}`" for name in dict.fromkeys(name for name, _ in unused))
            yield target.report(
                CODE,
                wrap.site,
                f"the wrapper waits for a gradient for {names}, which a step does not give",
                related=[(site, f"`{name}` is made here") for name, site in unused],
                fix=_fix(target, built),
            )


def _fix(target: Target, built: Event) -> Fix:
    note = "Have the wrapper look for unused parameters. Removing them is faster, and changes keys."
    if given := built.operand(_OPTION):
        edits = rewrite.replace(target.source, given[0], "True")
        is_spelled = isinstance(given[0], ast.Constant)
        return Fix("safe" if is_spelled else "unsafe", note, tuple(edits))
    edits = rewrite.add_argument(target.source, built.node, f"{_OPTION}=True")
    return Fix("safe", note, tuple(edits))


_MODEL = """\

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.spare = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(x)


"""
_TRAIN = """\
model = nn.parallel.DistributedDataParallel(Net().cuda(), [rank]{})
for step in range(2):
    model(torch.rand(8, 4).cuda()).sum().backward()
"""

RULE = Rule(
    code=CODE,
    name="unused-parameters",
    summary="A model in DistributedDataParallel has parameters that never reach the loss.",
    why=(
        'The wrapper waits for a gradient for every parameter. The second step raises "Expected '
        'to have finished reduction in the prior iteration". It finds layers that forward never '
        "uses, results that the loop drops, and heads of which each step uses one. A layer that "
        "only a setting turns off is not found."
    ),
    fix_safety="Safe: `find_unused_parameters=True` changes no result and no key.",
    before=example(SELECT, _TRAIN.format(""), ahead=_MODEL),
    after=example(SELECT, _TRAIN.format(f", {_OPTION}=True"), ahead=_MODEL),
    check=for_each_job(check),
)
