"""DPF702: under `--to ddp`, what keeps a program's batches from being shared among ranks."""

from collections.abc import Iterator

from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.migration.plan import migration_of, place_in_script
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, quoted

CODE = "DPF702"


def check(target: Target) -> Iterator[Diagnostic]:
    migration = migration_of(target)
    doubts = {doubt.site.node: doubt for doubt in migration.doubts} if migration else {}
    for doubt in doubts.values():
        site = doubt.site
        where = "" if target.holds(site) else f" ({site.file.path.name}:{site.node.lineno})"
        yield target.report(
            CODE,
            place_in_script(target, site),
            f"{quoted(site)}{where} {doubt.problem}",
            related=[(site, "here")],
            advice=doubt.advice,
        )


RULE = Rule(
    code=CODE,
    name="cannot-share-batches",
    summary="Under `--to ddp`, sharing a batch would change the maths, or cannot be done.",
    why=(
        "A rank sees only its own samples. That changes a loss that combines samples, and state "
        "that is carried from batch to batch. Some programs have no batch, or train in code "
        "that the script does not import."
    ),
    fix_safety="None. DPF701 then has an unsafe fix, or is not reported. Needs `--to ddp`.",
    check=check,
)
