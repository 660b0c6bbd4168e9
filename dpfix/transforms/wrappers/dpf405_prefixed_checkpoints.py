"""DPF405: checkpoints that are saved from a wrapper and loaded into one."""

from collections.abc import Iterator

from dpfix.analysis.domain.values import UNKNOWN, wrappers_in
from dpfix.analysis.queries.wrappers.checkpoint_keys import (
    LOAD,
    Mismatch,
    checkpoints_for,
    may_change_keys,
    mismatches,
)
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF405"


def check(target: Target) -> Iterator[Diagnostic]:
    """Note the first such load, which stands for the whole file."""
    program, file = target.program, target.file
    runs = target.loading_scripts if file.mentions("load_state_dict") else []
    for load in (load for facts in runs for load in facts.of(LOAD)):
        if not (target.holds(load.site) and wrappers_in(load.receiver)):
            continue
        saved = [c for c in checkpoints_for(program, load, runs) if wrappers_in(c.owner or UNKNOWN)]
        if saved and not (Mismatch(load, saved).is_copy or may_change_keys(program, load)):
            if not mismatches(program, file):
                yield target.report(
                    CODE,
                    load.site,
                    "the wrapper saves and loads `module.` keys, "
                    "so checkpoints that were made without it do not load",
                    related=[(checkpoint.site, "saved here") for checkpoint in saved],
                    advice="Save and load through `.module`, and strip the prefix from old files.",
                )
            return


RULE = Rule(
    code=CODE,
    name="prefixed-checkpoints",
    severity="note",
    summary="Checkpoints are saved from a wrapper, and loaded into one.",
    why=(
        "That works, but the wrapper has changed every key. A file from before the model was "
        "wrapped, or from a run that did not wrap it, no longer loads."
    ),
    fix_safety="None: it is only a fault if such files exist.",
    before="""\
model = nn.DataParallel(nn.Linear(4, 2).cuda())
model.load_state_dict(torch.load("old.pt"))
torch.save(model.state_dict(), "new.pt")
""",
    after="""\
model = nn.DataParallel(nn.Linear(4, 2).cuda())
model.module.load_state_dict(torch.load("old.pt"))
torch.save(model.module.state_dict(), "new.pt")
""",
    check=check,
)
