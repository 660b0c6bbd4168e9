"""Python's own functions."""

import ast
import re
from dataclasses import replace

from dpfix.analysis import syntax
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.semantics import containers
from dpfix.analysis.semantics.assignments import set_attribute
from dpfix.analysis.semantics.attributes import ANY_NAME, get_attribute
from dpfix.analysis.semantics.batch_dims import size_query
from dpfix.analysis.semantics.methods import note_text
from dpfix.analysis.semantics.mixing import combine, opaque
from dpfix.analysis.semantics.operations import is_lengths
from dpfix.analysis.semantics.texts import formatted
from dpfix.analysis.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    External,
    Items,
    Lazy,
    Module,
    Object,
    Partial,
    Plain,
    Stale,
    Tensor,
    Type,
    Value,
    Wrapper,
    force,
    leaves,
    options,
    tensors_in,
)

_NUMBERS = {"len", "bool", "hasattr", "callable", "any", "all", "id", "issubclass"}
_COPIES = {
    "list": "list",
    "sorted": "list",
    "tuple": "tuple",
    "set": "set",
    "reversed": "iterator",
    "iter": "iterator",
}
_NOT_TENSORS = {"ndarray", "int", "float", "str", "dict"}
_DICTS = {"builtins.dict", "collections.OrderedDict", "collections.defaultdict"}


def call_builtin(frame: Frame, dotted: str, arguments: Arguments) -> Value | None:
    """The result, or None if `dotted` names nothing that this module knows."""
    package, _, name = dotted.rpartition(".")
    call, first = arguments.node, arguments.value()
    if dotted in _DICTS:
        items = Items("dict", [])
        if arguments.positional and name != "defaultdict":
            containers.extend(frame, call, items, first)
        for keyword, (_, value) in arguments.named.items():
            containers.add(items, value, Plain("text", keyword))
        items.exact = not (arguments.positional or arguments.open_ended) and bool(items.members)
        return items
    if package == "copy":
        return _copy(frame, arguments)
    if dotted in ("functools.partial", "types.MethodType"):
        return _partial(first, arguments.rest())
    if dotted in ("typing.cast", "torch.jit.annotate"):
        return arguments.value(1)
    if package == "math":
        return NUMBER
    if package != "builtins":
        return None
    if name == "isinstance" and len(arguments.positional) == 2:
        return _is_instance(first, arguments.positional[1][0])
    if name == "ord":
        note_text(first)
        return NUMBER
    if name in _NUMBERS:
        return NUMBER
    if name in ("range", "xrange"):
        for _, value in arguments.positional:
            if type(value) is Tensor and value.subject:
                value.subject.is_number = True
        return Items("list", [NUMBER])
    if name in ("int", "float", "round"):
        longest = getattr(first, "role", "") == "longest" or getattr(first, "tag", "") == "longest"
        site = frame.site(call) if type(first) is Tensor else getattr(first, "site", None)
        return Plain("number", site=site, role="longest" if longest else "")
    if name in _COPIES:
        return _collect(frame, name, arguments)
    if name in ("zip", "enumerate"):
        members = [containers.element(frame, node, value) for node, value in arguments.positional]
        if name == "enumerate":
            members = [NUMBER, *members[:1]]
        return Items("iterator", [Items("tuple", members, exact=not arguments.open_ended)])
    if name == "next":
        if type(first) is Items and first.parameters_of and frame.run.in_replica:
            if len(arguments.positional) == 1:
                frame.run.facts.first_parameters.append((frame.snapshot(call), first.parameters_of))
        return containers.element(frame, call, first)
    if name in ("sum", "max", "min", "abs"):
        return _fold(frame, name, arguments)
    if name in ("getattr", "setattr") and len(arguments.positional) > 1:
        return _reflect(frame, name, arguments)
    if name == "type" and isinstance(first, Module | Object) and first.cls:
        return Type(first.cls)
    if name in ("str", "repr", "format", "print"):
        return formatted(frame, call, TEXT, [first])
    return None


def _is_instance(value: Value, classes: ast.expr) -> Value:
    """A helper that takes tensors or arrays follows only the side that this caller needs."""
    if type(value) is Tensor and not (value.subject or value.otherwise or value.tag):
        asked = {syntax.last_name(node) for node in getattr(classes, "elts", [classes])}
        if "Tensor" in asked or asked <= _NOT_TENSORS:
            return Plain("number", "Tensor" in asked)
    return NUMBER


def _partial(function: Value, bound: Arguments) -> Value:
    # A layer's options are read from the call that builds it, which would not show these.
    if type(function) is External and re.match(r"torch\.nn\.[A-Z]", function.name):
        return External("torch.nn.Module")
    return function if type(function) is Type else Partial(function, bound)


def _copy(frame: Frame, arguments: Arguments) -> Value:
    value = force(arguments.value())
    site = frame.site(arguments.node)
    if type(value) is Module:
        return replace(
            value,
            made_by=frame.run,
            registered=False,
            attributes=None,
            placed=list(value.placed),
            wrapped_parts=list(value.wrapped_parts),
        )
    if value is UNKNOWN and not frame.run.in_replica:
        return Module(site, certain=False, made_by=frame.run)
    return value


def _collect(frame: Frame, name: str, arguments: Arguments) -> Value:
    items = Items(_COPIES[name], [])  # type: ignore[arg-type]
    source = arguments.value()
    if type(source) is Plain and source.kind != "text":
        return source
    if arguments.positional:
        containers.extend(frame, arguments.node, items, source)
    if type(source) is Items:
        items.parameters_of = source.parameters_of
        if name in ("list", "tuple") and source.exact and source.kind != "dict":
            items.members, items.exact = list(source.members), True
    return items


def _fold(frame: Frame, name: str, arguments: Arguments) -> Value:
    call = arguments.node
    if name == "max" and (is_lengths(arguments.positional) or _measures_samples(frame, call)):
        return Plain("number", site=frame.site(call), role="longest")
    operands = arguments.positional
    if len(operands) == 1 and name != "abs":
        node, value = operands[0]
        if type(value) is not Items:
            return containers.element(frame, node, value)
    if any(type(leaf) is Tensor for _, value in operands for leaf in leaves(value)):
        tensors = [tensor for _, value in operands for tensor in tensors_in(value)]
        if all(tensor.tag == "gathered" for tensor in tensors) and name == "sum":
            return tensors[0]
        return combine(frame, call, operands, pointwise=True) or UNKNOWN
    known = all(type(leaf) is Plain for _, value in operands for leaf in leaves(value))
    return NUMBER if known else opaque(frame, operands)


def _measures_samples(frame: Frame, call: ast.Call) -> bool:
    """`max(len(row) for row in rows)`, over rows of this call's input."""
    lengths = call.args[0] if len(call.args) == 1 else None
    if not isinstance(lengths, ast.GeneratorExp | ast.ListComp) or size_query(lengths.elt)[1] != 0:
        return False
    rows = frame.names.get(syntax.last_name(lengths.generators[0].iter), UNKNOWN)
    return any(row.roots for row in tensors_in(rows))


def _reflect(frame: Frame, function: str, arguments: Arguments) -> Value:
    call, owner = arguments.node, arguments.value()
    constant = getattr(arguments.value(1), "constant", ...)
    name = constant if isinstance(constant, str) else ANY_NAME
    if function == "setattr":
        set_attribute(frame, call, owner, name, arguments.value(2))
        return NONE
    if any(type(option) is Wrapper for option in options(owner)):
        if len(arguments.positional) > 2 and name != "module":
            return UNKNOWN
        known = [getattr(option, "constant", ...) for option in options(arguments.value(1))]
        name = known[0] if isinstance(known[0], str) else name
    if name == ANY_NAME and not isinstance(owner, Module | Stale):
        is_nn = type(owner) is External and owner.name == "torch.nn"
        return External("torch.nn.Module") if is_nn else UNKNOWN
    value = get_attribute(frame, call, owner, name)
    if name == ANY_NAME and any(isinstance(leaf, Items | Lazy) for leaf in leaves(value)):
        return UNKNOWN
    return value
