"""Turns a check of one DistributedDataParallel job into a check of a file."""

from collections.abc import Callable, Iterable

from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.target import Target, once_per_node


def for_each_job(
    check: Callable[[Target, DdpJob], Iterable[Diagnostic]],
) -> Callable[[Target], Iterable[Diagnostic]]:
    return lambda target: once_per_node(d for job in target.jobs for d in check(target, job))
