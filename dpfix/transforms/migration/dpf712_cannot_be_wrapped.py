"""DPF712: why `--to dataparallel` leaves a program on one GPU."""

from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.values import Optimizer, Site
from dpfix.analysis.queries.training.split_obstacles import split_obstacles
from dpfix.analysis.queries.training.trained_models import TrainedModels, models_trained_by
from dpfix.transforms.diagnostic import Destination, Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF712"
_METHOD_ADVICE = (
    "DataParallel splits only a call to the model itself. Have `forward` do this work, call the "
    "model, and run dpfix again."
)
_NOT_FOUND_ADVICE = (
    "dpfix looks for a loop that calls a model, and `backward` on what comes of it. If a library "
    "runs that loop, use its own setting for several GPUs. Otherwise wrap the model by hand, "
    "and run dpfix again."
)


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(_reports(target)) if target.options.to is Destination.DATAPARALLEL else ()


def _reports(target: Target) -> Iterator[Diagnostic]:
    found = models_trained_by(target.program, target.file)
    for trained in found.bare:
        certain = (o for o in split_obstacles(target.program, trained) if o.advice)
        if (obstacle := next(certain, None)) and target.holds(obstacle.site):
            model = next(call.callee for call in trained.calls if call.site is obstacle.site)
            site = obstacle.site.at(model)
            message = f"{quoted(site)} cannot be wrapped: {obstacle.reason}"
            yield target.report(CODE, site, message, advice=obstacle.advice)
    for site in filter(target.holds, found.in_methods):
        message = f"{quoted(site)} trains a model without calling it, so a wrapper would be idle"
        yield target.report(CODE, site, message, advice=_METHOD_ADVICE)
    is_wrapped = found.has_a_wrapper or target.file.references("DataParallel")
    if not (found.bare or found.in_methods or is_wrapped):
        if sign := _sign_of_training(target, found):
            message = f"{quoted(sign)} belongs to training, but dpfix finds no call to wrap"
            yield target.report(CODE, sign, message, advice=_NOT_FOUND_ADVICE)


def _sign_of_training(target: Target, found: TrainedModels) -> Site | None:
    """Find a `backward` in a file with a `step`, or else an optimizer or a library's trainer."""
    file = target.file
    for use in file.mentions("backward") if file.mentions("step") else ():
        if use.call:
            return Site(file, use.call, file.enclosing(use.parents))
    events = (e for run in found.runs for events in run.facts.events.values() for e in events)
    signs = (e for e in events if type(e.result) is Optimizer or e.function.endswith("Trainer"))
    return next((event.site for event in signs if target.holds(event.site)), None)


_SETUP = """\
model = nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""

RULE = Rule(
    code=CODE,
    name="cannot-be-wrapped",
    summary="A training program cannot be moved to DataParallel. Only with `--to dataparallel`.",
    why=(
        "A wrapper needs a call to the model, on a GPU, with a batch of independent rows. There "
        "is none in full-batch training, with one sample at a time, with state that is carried "
        "from call to call, or where training goes through another method. dpfix also says so "
        "if it cannot find the training."
    ),
    fix_safety="None: the finding says what has to change first.",
    before=_SETUP
    + """\
x = torch.ones(32, 4).cuda()
for step in range(10):
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
""",
    after=_SETUP
    + """\
parallel_model = nn.DataParallel(model)
for x in torch.utils.data.DataLoader(torch.ones(32, 4), batch_size=8):
    optimizer.zero_grad()
    parallel_model(x.cuda()).mean().backward()
    optimizer.step()
""",
    check=check,
)
