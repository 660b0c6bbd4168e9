"""Starting the processes of a distributed job, and sharing the data among them."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.events import Arguments, Event, Operand
from dpfix.analysis.domain.values import UNKNOWN, Items, Plain, Value
from dpfix.analysis.interpreter.behaviours import call_value
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.project import syntax

SPAWN = within("torch.multiprocessing", "spawn start_processes")
PROCESSES = ["torch.multiprocessing.Process", "multiprocessing.Process"]
SPAWNED_RANK = Plain("number")
"""The first argument of a spawned worker."""
DISTRIBUTED_SAMPLERS = within(
    "torch.utils.data", "DistributedSampler distributed.DistributedSampler"
)
_PLAIN_SAMPLERS = [
    f"torch.utils.data.{package}{kind}Sampler"
    for package in ("", "sampler.")
    for kind in ("Random", "Sequential")
]


@dataclass(slots=True, eq=False)
class TorchSampler(Value):
    built: Event

    @property
    def is_distributed(self) -> bool:
        return self.built.name in DISTRIBUTED_SAMPLERS


@models(*DISTRIBUTED_SAMPLERS, *_PLAIN_SAMPLERS, signature="dataset num_replicas rank shuffle seed")
def _sampler(frame: Frame, call: Event) -> Value | None:
    return TorchSampler(call) if frame.run.is_rank else None


@models(*within("torch.utils.data", "BatchSampler sampler.BatchSampler"), signature="sampler")
def _batch_sampler(frame: Frame, call: Event) -> Value | None:
    """Give the sampler inside, from which this one takes its order and its share."""
    return call["sampler"] if frame.run.is_rank else None


@models(*SPAWN, signature="fn args nprocs")
def _spawn(frame: Frame, call: Event) -> Value | None:
    if not frame.run.is_rank:
        return None
    _start(frame, call, call["fn"], [(syntax.untouchable(call.node), SPAWNED_RANK)])
    return UNKNOWN


@models(*PROCESSES, signature="group target name args")
def _process(frame: Frame, call: Event) -> Value | None:
    if not frame.run.is_rank:
        return None
    _start(frame, call, call["target"], [])
    return UNKNOWN


def _start(frame: Frame, call: Event, worker: Value, first: list[Operand]) -> None:
    node, given = call.operand("args") or (call.node, Items("tuple", [], exact=True))
    if type(given) is Items and given.exact:
        nodes: list[ast.expr] = getattr(node, "elts", [])
        if len(nodes) != len(given.members):
            nodes = [syntax.untouchable(node)] * len(given.members)
        arguments = Arguments(call.node, [*first, *zip(nodes, given.members, strict=True)], {})
    else:
        arguments = Arguments(call.node, first, {}, open_ended=True)
    call_value(frame, worker, arguments)
