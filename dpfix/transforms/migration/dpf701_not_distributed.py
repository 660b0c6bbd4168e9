"""DPF701: under `--to ddp`, a training script that does not run under torchrun yet."""

from collections.abc import Iterator

from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.migration.plan import migration_of, place_in_script
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF701"


def check(target: Target) -> Iterator[Diagnostic]:
    migration = migration_of(target)
    if migration and migration.fix and (backward := migration.training.backward):
        loss = backward.at(getattr(getattr(backward.node, "func", None), "value", backward.node))
        yield target.report(
            CODE,
            place_in_script(target, loss),
            "this program trains in one process",
            related=[(loss, "trained here")],
            fix=migration.fix,
        )


RULE = Rule(
    code=CODE,
    name="not-distributed",
    summary="Under `--to ddp`, a training script does not run under torchrun yet.",
    why=(
        "Started as it is, every rank would train a model of its own on the same GPU and the "
        "same data, and all would write the same files."
    ),
    fix_safety=(
        "Safe: under plain `python` the program does what it did. It is one fix for all the "
        "program's files, and adds a helper module. Needs `--to ddp`."
    ),
    check=check,
)
