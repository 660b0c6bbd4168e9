"""DPF711: a trained model that `--to dataparallel` wraps."""

from collections.abc import Iterator
from dataclasses import replace

from dpfix.analysis.queries.training.split_obstacles import split_obstacles
from dpfix.analysis.queries.training.trained_models import TrainedModel, models_trained_by
from dpfix.source.edits import Edit
from dpfix.source.errors import SourceError
from dpfix.transforms.diagnostic import Destination, Diagnostic, FileEdits
from dpfix.transforms.migration import handles
from dpfix.transforms.migration.trial_wrap import try_wrap
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Related, Target, quoted

CODE = "DPF711"
_NOTE = "Train through a second, wrapped handle. The model's own variable stays as it is."
_MAX_REASONS = 3
_LINK = (Edit(0, 0, ""),)
"""An edit that changes nothing, but has the fix loop check its file again after the wrap."""


def check(target: Target) -> Iterator[Diagnostic]:
    if target.options.to is not Destination.DATAPARALLEL:
        return
    for trained in models_trained_by(target.program, target.file).bare:
        if target.holds(trained.first.site):
            if not any(obstacle.advice for obstacle in split_obstacles(target.program, trained)):
                yield _report(target, trained)


def _report(target: Target, trained: TrainedModel) -> Diagnostic:
    site = trained.first.site.at(trained.first.callee)
    message = f"{quoted(site)} is trained on one GPU"
    related: list[Related] = [(trained.first.model.site, "made here")]
    fix = target.fix("safe", _NOTE, handles.wrapped_handles(trained.calls))
    try:
        trial = try_wrap(target, trained, fix)
    except SourceError as error:
        return target.report(CODE, site, message, advice=f"{_NOTE} Do that by hand ({error}).")
    # DPF502's fix may give the wrapper `dim=1`, which would not suit the file's other models.
    if any(fault.code == "DPF502" and fault.fix for _, fault in trial.left):
        models = models_trained_by(target.program, target.file).bare
        if len(models) > 1 or target.file.mentions("DataParallel"):
            steps = handles.wrapped_handles(trained.calls, shares_helper=False)
            fix = target.fix("safe", _NOTE, steps)
    faults = sorted(trial.left, key=lambda found: found[1].fix is not None)
    risks = [
        *(obstacle.reason for obstacle in split_obstacles(target.program, trained)),
        *(
            f"`{name}=` fails on a batch that leaves a GPU with no rows"
            for call in trained.calls
            for name in handles.unsplit_keywords(call)
        ),
        *(
            f"{fault.message} ({fault.code} in {fault.scope or source.path.name}, "
            f"{'with an unsafe fix' if fault.fix else 'to mend by hand'})"
            for source, fault in faults
        ),
    ]
    if reasons := list(dict.fromkeys(risks)):
        more = [f"and {len(reasons) - _MAX_REASONS} more"] * (len(reasons) > _MAX_REASONS)
        listed = "; ".join([*reasons[:_MAX_REASONS], *more])
        fix = replace(fix, safety="unsafe", note=f"{_NOTE} But {listed}.")
    others = map(target.program.file, sorted(trial.edited - {target.file.path}))
    links = (FileEdits(file.source, _LINK) for file in others if file)
    fix = replace(fix, elsewhere=(*fix.elsewhere, *links))
    return target.report(CODE, site, message, related=related, fix=fix)


_SETUP = """\
model = nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
_LOOP = """\
for x in torch.utils.data.DataLoader(torch.ones(32, 4), batch_size=8):
    optimizer.zero_grad()
    {}(x.cuda()).mean().backward()
    optimizer.step()
"""

RULE = Rule(
    code=CODE,
    name="model-not-wrapped",
    summary="A model is trained on one GPU. Only with `--to dataparallel`.",
    why=(
        "A model uses one GPU until its training calls go through DataParallel. If only those "
        "calls get the wrapper, attributes, evaluation and checkpoint keys stay as they are."
    ),
    fix_safety=(
        "Safe if the input is shown to be a batch, and every fault that the wrap brings out has "
        "a safe fix. Otherwise unsafe, and the finding says why. With one GPU or none, or a "
        "model on the CPU, the program calls the bare model."
    ),
    before=_SETUP + _LOOP.format("model"),
    after=_SETUP
    + '''\


def on_all_gpus(model):
    """Splits each batch between the GPUs, if the model is on one of several."""
    device, count = next(model.parameters()).device, torch.cuda.device_count()
    if device.type != "cuda" or count < 2:
        return model
    others = [index for index in range(count) if index != device.index]
    return nn.DataParallel(model, device_ids=[device.index] + others)


parallel_model = on_all_gpus(model)
'''
    + _LOOP.format("parallel_model"),
    check=check,
)
