"""A run of one process of a distributed job: it follows spawned workers, and knows samplers."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from dpfix.analysis.domain.events import Arguments, Event, Operand
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Distributed,
    Items,
    Object,
    Optimizer,
    Plain,
    Routine,
    Value,
    leaves,
    options,
)
from dpfix.analysis.interpreter.behaviours import call_value
from dpfix.analysis.interpreter.frame import Frame, Side
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.project import syntax
from dpfix.analysis.runs.setup_run import SetupRun

ENTERED = "entered"
"""The event for a call to the project's own code. The receiver is the `Routine`."""
BATCH_DRAWN = "batch drawn"
"""The event for iterating over a loader."""
HANDED_ON = "handed on"
"""The event for a wrapper that is given to code that cannot be read."""
PASSED_BY = "passed by"
"""The event for `wrapper.module(x)` or `wrapper.module.method(x)`, on a model of unknown kind."""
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
class RankRun(SetupRun):
    watched_methods: ClassVar[frozenset[str]] = frozenset(["to", "cuda"])

    def call_unknown(self, frame: Frame, arguments: Arguments) -> Value:
        for _, value in arguments.all():
            for wrapper in (leaf for leaf in leaves(value) if type(leaf) is Distributed):
                frame.note(HANDED_ON, arguments.node, wrapper)
        callee = arguments.node.func
        for model in (callee, getattr(callee, "value", None)):
            if (
                isinstance(model, ast.Attribute)
                and model.attr == "module"
                and syntax.is_pure(model)
            ):
                for wrapper in (
                    o for o in options(frame.eval(model.value)) if type(o) is Distributed
                ):
                    frame.note(PASSED_BY, arguments.node, wrapper)
        return SetupRun.call_unknown(self, frame, arguments)

    def side_taken(self, frame: Frame, test: ast.expr, sides: tuple[Side, Side]) -> bool | None:
        match test:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                if isinstance(frame.names.get(name), Object | Optimizer):
                    return isinstance(op, ast.IsNot)
        return SetupRun.side_taken(self, frame, test, sides)

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        if callee.function and callee.caller:
            self.facts.add(Event(ENTERED, callee.caller, Routine(callee.function), arguments))
        return SetupRun.enter(self, frame, callee, arguments, run)


@dataclass(slots=True, eq=False)
class TorchSampler(Value):
    built: Event

    @property
    def is_distributed(self) -> bool:
        return self.built.name in DISTRIBUTED_SAMPLERS


@models(*DISTRIBUTED_SAMPLERS, *_PLAIN_SAMPLERS, signature="dataset num_replicas rank shuffle seed")
def _sampler(frame: Frame, call: Event) -> Value | None:
    return TorchSampler(call) if type(frame.run) is RankRun else None


@models(*within("torch.utils.data", "BatchSampler sampler.BatchSampler"), signature="sampler")
def _batch_sampler(frame: Frame, call: Event) -> Value | None:
    """It takes its order and its share from the sampler inside, which stands for it."""
    return call["sampler"] if type(frame.run) is RankRun else None


@models(*SPAWN, signature="fn args nprocs")
def _spawn(frame: Frame, call: Event) -> Value | None:
    if type(frame.run) is not RankRun:
        return None
    _start(frame, call, call["fn"], [(syntax.untouchable(call.node), SPAWNED_RANK)])
    return UNKNOWN


@models(*PROCESSES, signature="group target name args")
def _process(frame: Frame, call: Event) -> Value | None:
    if type(frame.run) is not RankRun:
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
