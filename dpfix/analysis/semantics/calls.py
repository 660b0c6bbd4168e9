"""What calling each kind of value does."""

import ast
import re

from dpfix.analysis import syntax
from dpfix.analysis.facts import Operand, WrappedCall
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import join_all, join_results
from dpfix.analysis.scopes import Class
from dpfix.analysis.semantics import containers, devices, factories, layers
from dpfix.analysis.semantics.attributes import note_stale_use
from dpfix.analysis.semantics.functions import call_routine
from dpfix.analysis.semantics.libraries import call_external
from dpfix.analysis.semantics.mixing import note_escapes, opaque
from dpfix.analysis.values import (
    UNKNOWN,
    Choice,
    External,
    Items,
    Lazy,
    Module,
    Object,
    Partial,
    Place,
    Plain,
    Routine,
    Stale,
    Tensor,
    Type,
    Value,
    Wrapper,
    force,
    options,
    tensors_in,
)

_MAX_CALLEES = 6
_CONVERTS = re.compile(r"torch\.(?:from_numpy|\w*Tensor)$")
_TAKE_A_FUNCTION = {
    "builtins.map",
    "torch.utils.checkpoint.checkpoint",
    "torch.utils.data.DataLoader",
}


def call_value(frame: Frame, callee: Value, arguments: Arguments) -> Value:
    if type(callee) is External:
        if callee.name in _TAKE_A_FUNCTION and (
            result := _call_back(frame, callee.name, arguments)
        ):
            return result
        return call_external(frame, callee, arguments)
    if type(callee) is Module:
        return layers.call_module(frame, callee, arguments)
    if type(callee) is Routine:
        return call_routine(frame, callee, arguments)
    if type(callee) is Type:
        return (apply_function if callee.applied else _construct)(frame, callee.cls, arguments)
    if type(callee) is Partial:
        return call_value(frame, callee.function, _completed(callee.arguments, arguments))
    if type(callee) is Stale:
        return _call_stale(frame, callee, arguments)
    if type(callee) is Wrapper:
        return call_wrapper(frame, callee, arguments)
    if type(callee) is Choice:
        if place := devices.legacy_type_place(callee):
            return factories.allocate(frame, place, arguments)
        return join_results([call_value(frame, option, arguments) for option in distinct(callee)])
    if type(callee) is Object:
        method = frame.run.program.lineage(callee.cls).method("__call__")
        return call_routine(frame, Routine(method, callee), arguments) if method else UNKNOWN
    if type(callee) is Lazy:
        if not frame.run.in_replica:
            note_escapes(frame, arguments)
            return _construct_later(frame, callee, arguments)
        if force(callee) is not UNKNOWN:
            return call_value(frame, force(callee), arguments)
    return _call_unknown(frame, arguments)


def _call_back(frame: Frame, name: str, arguments: Arguments) -> Value | None:
    """Library functions that will call one of the project's."""
    call = arguments.node
    if name == "builtins.map":
        function, operands = arguments.value(), arguments.positional[1:]
        members = [(syntax.untouchable(n), containers.element(frame, n, v)) for n, v in operands]
    elif name.endswith("checkpoint"):
        return call_value(
            frame,
            arguments.value(),
            Arguments(call, arguments.positional[1:], {}, arguments.open_ended, arguments.spread),
        )
    else:
        function = arguments.value(99, "collate_fn")
        members = [(syntax.untouchable(call), Items("list", [UNKNOWN]))]
    if name == "builtins.map" and type(function) is External and _CONVERTS.match(function.name):
        tensor = factories.made_on_cpu(frame, call, Tensor(Place.CPU))
        for origin in tensor.origins:
            origin.end = None  # No expression here stands for one tensor.
        return Items("iterator", [tensor])
    if not isinstance(function, Routine | Module | Stale):
        return None
    return Items("iterator", [call_value(frame, function, Arguments(call, list(members), {}))])


def _completed(bound: Arguments, given: Arguments) -> Arguments:
    hidden = syntax.untouchable(given.node)
    positional: list[Operand] = [(hidden, value) for _, value in bound.positional]
    named: dict[str, Operand] = {name: (hidden, value) for name, (_, value) in bound.named.items()}
    open_ended = bound.open_ended or given.open_ended
    return Arguments(
        given.node, positional + given.positional, named | given.named, open_ended, given.spread
    )


def _construct_later(frame: Frame, callee: Lazy, arguments: Arguments) -> Value:
    """`block(...)`, where a caller supplies `block`."""

    def compute() -> Value:
        known = [v for v in options(force(callee)) if isinstance(v, Type | External | Routine)]
        built = [call_value(frame, option, arguments) for option in known[:_MAX_CALLEES]]
        return (
            join_all(built) if built else layers.construct_foreign(frame, arguments, certain=False)
        )

    return Lazy(callee.name, compute)


def distinct(choice: Choice) -> list[Value]:
    """One option of each kind, as layers of one class behave alike."""
    found: dict[object, Value] = {}
    for option in choice.options:
        inner = option.value if type(option) is Stale else option
        if type(inner) is Module:
            found.setdefault((type(option), inner.cls, inner.layer, inner.children), option)
        elif type(inner) is not Plain:
            found[option] = option
    return list(found.values())[:_MAX_CALLEES]


def _call_unknown(frame: Frame, arguments: Arguments) -> Value:
    if not frame.run.in_replica:
        note_escapes(frame, arguments)
        return UNKNOWN
    callee = arguments.node.func
    while isinstance(callee, ast.Subscript):
        callee = callee.value
    if isinstance(callee, ast.Attribute) and getattr(callee.value, "id", "") == "self":
        return layers.call_unknown_module(frame, arguments, weights=False)
    return opaque(frame, [*arguments.all(), *arguments.spread])


def _construct(frame: Frame, cls: Class, arguments: Arguments) -> Value:
    lineage = frame.run.program.lineage(cls)
    if lineage.torch_layer == "DataParallel":
        note_escapes(frame, arguments)
        return UNKNOWN
    if lineage.is_module:
        note_escapes(frame, arguments)
        return layers.construct_module(frame, cls, arguments)
    if any(name.endswith("Function") for name in lineage.external):
        return UNKNOWN
    instance = Object(cls, frame.site(arguments.node), frame.run)
    if initialiser := lineage.method("__init__"):
        call_routine(frame, Routine(initialiser, instance), arguments)
    else:
        instance.arguments = [value for _, value in arguments.all()]
    return instance


def _call_stale(frame: Frame, callee: Stale, arguments: Arguments) -> Value:
    run, inner = frame.run, callee.value
    if type(inner) is Module:
        given = arguments.value()
        if type(given) is Tensor and any(origin.kind == "sent" for origin in given.origins):
            # A layer that is fed with `x.cpu()` is kept on the CPU on purpose.
            return given.derived()
        note_stale_use(frame, arguments.node.func, callee)
        return call_value(frame, inner, arguments)
    if type(inner) is Object:
        method = run.program.lineage(inner.cls).method("__call__")
        return call_routine(frame, Routine(method, callee), arguments) if method else UNKNOWN
    before = run.weight_uses
    result = call_value(frame, inner, arguments)
    bound = inner.arguments.all() if type(inner) is Partial else []
    if run.weight_uses > before or any(
        t.tag == "parameter" for _, v in bound for t in tensors_in(v)
    ):
        note_stale_use(frame, arguments.node.func, callee)
    return result


def call_wrapper(frame: Frame, wrapper: Wrapper, arguments: Arguments) -> Value:
    if frame.run.in_replica:
        # The wrapper moves its inputs, so they may arrive on the CPU.
        for _, value in arguments.all():
            for root in (root for tensor in tensors_in(value) for root in tensor.roots):
                root.stays_behind = True
        frame.run.facts.calls_a_wrapper = True
        return call_value(frame, wrapper.inner, arguments)
    site = frame.site(arguments.node)
    keyed: list[tuple[str | int, Operand]] = [
        *enumerate(arguments.positional),
        *arguments.named.items(),
    ]
    frame.run.facts.wrapped_calls.append(
        WrappedCall(site, wrapper, [(k, n, v) for k, (n, v) in keyed])
    )
    result = call_value(frame, wrapper.inner, arguments)
    for tensor in tensors_in(result):
        if tensor.rank == 0:
            tensor.rank, tensor.tag, tensor.made = 1, "gathered", site
    return result


def apply_function(frame: Frame, cls: Class, arguments: Arguments) -> Value:
    """An `autograd.Function`: both passes are static, and their first argument is `ctx`."""
    lineage = frame.run.program.lineage(cls)
    forward, backward = lineage.method("forward"), lineage.method("backward")
    if forward is None:
        return opaque(frame, arguments.all())
    if not frame.run.in_replica:
        return UNKNOWN
    context = None if lineage.declares("setup_context") else UNKNOWN
    result = call_routine(frame, Routine(forward, context), arguments)
    if backward and len(backward.positional) == 2:
        gradient = Arguments(arguments.node, [(arguments.node, Tensor(Place.MODEL))], {})
        call_routine(frame, Routine(backward, UNKNOWN), gradient)
    return result if result is not UNKNOWN else opaque(frame, arguments.all())
