"""DPF404: a checkpoint saved with `module.` keys and loaded without, or the reverse."""

from collections.abc import Iterable

from dpfix.analysis import (
    LOAD,
    UNKNOWN,
    Event,
    Facts,
    checkpoints_for,
    may_change_keys,
    model_kinds,
    runs_that_load,
    wrappers_in,
)
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF404"


def check(target: Target) -> Iterable[Diagnostic]:
    runs = runs_that_load(target.program, target.file)
    loads = (load for facts in runs for load in facts.of(LOAD) if target.holds(load.site))
    return once_per_node(
        d for load in loads if model_kinds(load.receiver) and (d := _report(target, load, runs))
    )


def _report(target: Target, load: Event, runs: list[Facts]) -> Diagnostic | None:
    saved = checkpoints_for(target.program, load, runs)
    is_wrapped = bool(wrappers_in(load.receiver))
    if not saved or any(bool(wrappers_in(c.owner or UNKNOWN)) == is_wrapped for c in saved):
        return None
    if may_change_keys(target.program, load):
        return None
    has, wants = ("lacks", "expects") if is_wrapped else ("has", "does not expect")
    return target.report(
        CODE,
        load.site,
        f"the checkpoint {has} the `module.` prefix that this model {wants}",
        related=[(checkpoint.site, "saved here") for checkpoint in saved],
        advice="Save `model.module.state_dict()`, and load it before wrapping.",
    )


RULE = Rule(
    code=CODE,
    name="checkpoint-prefix",
    summary="A checkpoint is saved with `module.` keys and loaded without them, or the reverse.",
    why=(
        "A wrapper's `state_dict` puts `module.` before every key. Strict loading into a model "
        "that is wrapped differently raises."
    ),
    fix_safety="None: existing checkpoint files decide which side has to change.",
    before="""\
def build():
    return nn.Linear(4, 2).cuda()


model = nn.DataParallel(build())
torch.save(model.state_dict(), "net.pt")
build().load_state_dict(torch.load("net.pt"))
""",
    after="""\
def build():
    return nn.Linear(4, 2).cuda()


model = nn.DataParallel(build())
torch.save(model.module.state_dict(), "net.pt")
build().load_state_dict(torch.load("net.pt"))
""",
    check=check,
)
