"""DPF001: a call that the analysis gave up on."""

from collections.abc import Iterable, Iterator
from itertools import islice

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import constant_of
from dpfix.analysis.interpreter.functions import MAX_DEPTH, MAX_REPEATS
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF001"


def check(target: Target) -> Iterable[Diagnostic]:
    modules = [path.cls for path in target.forward_paths if path.cls.file is target.file]
    runs = [path.facts for path in target.forward_paths] + target.scripts
    runs += [target.program.blueprint(cls).facts for cls in modules]
    return once_per_node(d for facts in runs for d in islice(_limits(target, facts), 1))


def _limits(target: Target, facts: Facts) -> Iterator[Diagnostic]:
    for limit in facts.of(Happening.LIMIT):
        if site := next(filter(target.holds, (limit.site, *limit.site.callers())), None):
            yield target.report(
                CODE,
                site,
                f"{quoted(limit.site)} was not followed, because {constant_of(limit.result)}",
                related=[(limit.site, "this call")],
                advice="Faults in it are not found. Check it by running `dpfix verify`.",
            )


RULE = Rule(
    code=CODE,
    name="not-followed",
    severity="warning",
    summary="The analysis reached a limit, and did not look inside a call.",
    why=(
        f"dpfix follows calls {MAX_DEPTH} deep, and repeats up to {MAX_REPEATS:,} of them "
        "for one forward path, constructor or script. Beyond that it cannot call the code clean."
    ),
    fix_safety="None.",
    check=check,
)
