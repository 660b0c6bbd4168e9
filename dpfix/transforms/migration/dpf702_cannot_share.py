"""DPF702: under `--to ddp`, what keeps a program's batches from being shared among ranks."""

from collections.abc import Iterator

from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.migration.plan import migration_of, place_in_script
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, quoted

CODE = "DPF702"


def check(target: Target) -> Iterator[Diagnostic]:
    migration = migration_of(target)
    obstacles = migration.obstacles if migration else []
    for obstacle in {obstacle.site.node: obstacle for obstacle in obstacles}.values():
        site = obstacle.site
        where = "" if target.holds(site) else f" ({site.file.path.name}:{site.node.lineno})"
        yield target.report(
            CODE,
            place_in_script(target, site),
            f"{quoted(site)}{where} {obstacle.problem}",
            related=[(site, "here")],
            advice=obstacle.advice,
        )


RULE = Rule(
    code=CODE,
    name="cannot-share-batches",
    summary="Under `--to ddp`, a training program cannot be migrated.",
    why=(
        "The ranks divide the rows of each call of a model. Some programs have no batch, or train "
        "in code that the script does not import, or in a notebook."
    ),
    fix_safety="None: the finding says what has to change first. Needs `--to ddp`.",
    check=check,
)
