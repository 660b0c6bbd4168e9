"""A forward path, as one replica runs it."""

import ast
from collections.abc import Callable, Sequence

from dpfix.analysis.domain.events import Arguments, Operand
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    NONE,
    Attribute,
    Device,
    Items,
    Lazy,
    Meeting,
    Module,
    Origin,
    Place,
    Plain,
    Routine,
    Site,
    Tensor,
    Value,
    constant_of,
    options,
    tensors_in,
)
from dpfix.analysis.interpreter.frame import Frame, Names, Run, Side
from dpfix.analysis.libraries.modules.calls import call_unknown_module
from dpfix.analysis.libraries.modules.stored import read_stored
from dpfix.analysis.libraries.modules.subclasses import call_torchs_method, construct_subclass
from dpfix.analysis.libraries.modules.summaries import replayed
from dpfix.analysis.libraries.python.caches import note_shared_store
from dpfix.analysis.libraries.python.observed import as_seen
from dpfix.analysis.libraries.tensors.devices import FOLLOWING, arrived, as_device, hand_over
from dpfix.analysis.libraries.tensors.mixing import opaque, parts
from dpfix.analysis.libraries.tensors.sizes import note_time_major
from dpfix.analysis.libraries.tensors.switches import side_for_gpus
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function


class ReplicaRun(Run):
    __slots__ = ()
    in_replica = True

    def read_shared(self, frame: Frame, node: ast.expr, attribute: Attribute) -> Value:
        return read_stored(frame, node, attribute, replicated=False)

    def as_seen(self, frame: Frame, node: ast.expr | ast.arg, value: Value) -> Value:
        return as_seen(frame, node, value)

    def unknown_result(self, frame: Frame, operands: Sequence[Operand]) -> Value:
        return opaque(frame, operands)

    def call_unknown(self, frame: Frame, arguments: Arguments) -> Value:
        callee = arguments.node.func
        while isinstance(callee, ast.Subscript):
            callee = callee.value
        # What is handed a module or a function, as a checkpointing helper is, is no layer.
        is_a_layer = not any(isinstance(v, Module | Routine) for v in options(arguments.first))
        if is_a_layer and isinstance(callee, ast.Attribute) and syntax.is_self(callee.value):
            return call_unknown_module(frame, arguments, weights=False)
        return opaque(frame, [*arguments.all(), *arguments.spread])

    def construct(self, frame: Frame, cls: Class, arguments: Arguments) -> Value | None:
        return construct_subclass(frame, cls, arguments)

    def call_inherited(self, frame: Frame, owner: Value, name: str, arguments: Arguments) -> Value:
        return call_torchs_method(frame, owner, name, arguments)

    def pass_argument(self, frame: Frame, call: ast.Call, operand: Operand) -> Value:
        return hand_over(frame, call, operand) if type(operand[1]) in (Device, Lazy) else operand[1]

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        assert callee.caller and callee.function
        callee.received = _received(frame, callee.caller, arguments)
        origins, moves = len(self.facts.origins), len(self.facts.moves)
        result = run()
        if callee.received and _moves_any_structure(callee.function):
            result = arrived(result)
        if origins < len(self.facts.origins) or moves < len(self.facts.moves):
            _note_exits(frame, callee.caller, result, origins, moves)
        return result

    def summarise(self, frame: Frame, bound: Names, earlier: tuple[Names, Value]) -> Value | None:
        return replayed(bound, *earlier)

    def side_taken(self, frame: Frame, test: ast.expr, sides: tuple[Side, Side]) -> bool | None:
        constant = constant_of(self.facts.tests[test])
        return side_for_gpus(frame, test, sides) if constant is ... else bool(constant)

    def choose(self, node: ast.IfExp, values: list[Value]) -> Value:
        """Join the two sides. `"cuda" if x.is_cuda else "cpu"` follows the tensor."""
        asks_a_tensor = isinstance(node.test, ast.Attribute) and node.test.attr == "is_cuda"
        if asks_a_tensor and type(values[0]) is not Tensor and as_device(values[0], certain=False):
            return FOLLOWING
        return join_all(values)

    def merged(self, frame: Frame, first: Names, second: Names) -> None:
        """Keep a tensor from the side that took its device, if the other side left that None."""
        for side, other in ((first, second), (second, first)):
            for name, device in side.items():
                if type(device) is Device and other.get(name) is NONE:
                    frame.names.update(
                        (n, value) for n, value in side.items() if value is device.of
                    )

    def assigned(self, frame: Frame, node: ast.Assign, value: Value) -> None:
        if type(value) is Plain:
            note_time_major(frame, node)
        elif frame.branch:
            note_shared_store(frame, node, value)

    def loop(self, frame: Frame, run_body: Callable[[], None]) -> None:
        """Run the body, and again if it leaves a stray that the next round could meet."""
        before = frame.names.copy()
        first_snapshot, first_origin = len(self.snapshots), len(self.facts.origins)
        run_body()
        if _carries_a_stray(frame, before, first_origin):
            run_body()
        if len(self.snapshots) > first_snapshot:
            _forget_rebound(frame, before, first_snapshot)


def _moves_any_structure(function: Function) -> bool:
    """Recognise the usual recursive `to_device(batch, device)`, which moves every tensor."""
    return bool(function.calls(function.name)) and any(
        isinstance(statement, ast.If)
        and not syntax.identifiers(statement.test).isdisjoint(("is_tensor", "Tensor"))
        and isinstance(returned := statement.body[0], ast.Return)
        and syntax.last_name(getattr(returned.value, "func", None)) in ("to", "cuda")
        for statement in syntax.statements(function.node)
    )


def _received(frame: Frame, site: Site, arguments: Arguments) -> dict[Origin, Meeting]:
    """Return the strays that a call hands over, each with the outermost place to move it."""
    operands = [op for op in arguments.all() if isinstance(op[1], Tensor | Items)]
    found = [part for operand in operands for part in parts(*operand)]
    strays = [part for part in found if part[2].origins]
    if not strays:
        return {}
    partners = [(n, t) for n, _, t in found if not t.origins and t.place is not Place.UNKNOWN]
    return {
        origin: frame.received.get(origin)
        or Meeting(site, site.at(node), value, partners, "optional")
        for node, value, tensor in strays
        for origin in tensor.origins
    }


def _note_exits(frame: Frame, site: Site, result: Value, origins: int, moves: int) -> None:
    """Record the call as a place to move what the callee made and has not yet used."""
    facts = frame.run.facts
    for tensor in tensors_in(result):
        for origin in tensor.origins:
            if not origin.meetings and origin in facts.origins[origins:]:
                origin.exits.append((site, result))
        for move in tensor.moves:
            if not move.used_in and move in facts.moves[moves:]:
                move.exits.append((site, result))


def _carries_a_stray(frame: Frame, before: Names, first_origin: int) -> bool:
    fresh = [origin for origin in frame.run.facts.origins[first_origin:] if not origin.meetings]
    return bool(fresh) and any(
        type(value) is Tensor
        and name in before
        and any(origin in fresh for origin in value.origins)
        for name, value in frame.names.items()
    )


def _forget_rebound(frame: Frame, before: Names, first_snapshot: int) -> None:
    """Drop the names that a loop rebinds from its sites, as they are no anchors next round."""
    for name, value in before.items():
        after = frame.names.get(name)
        if after is not value and not (
            type(after) is Tensor and not (after.subject or after.origins or after.otherwise)
        ):
            for owner, site in frame.run.snapshots[first_snapshot:]:
                if owner is frame and site.names.get(name) is value:
                    del site.names[name]
