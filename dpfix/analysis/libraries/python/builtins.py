"""Python's own functions, and the methods of its containers."""

import ast
from dataclasses import replace

from dpfix.analysis.domain.events import Arguments, Event, Happening
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    NUMBER,
    TEXT,
    UNKNOWN,
    Checkpoint,
    Device,
    External,
    Gathered,
    Items,
    Kind,
    Lazy,
    Module,
    Partial,
    Place,
    Plain,
    Routine,
    Stale,
    Tensor,
    Type,
    Value,
    constant_of,
    force,
    leaves,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    ITEM,
    LOOP,
    METHOD,
    call_value,
    element,
    get_attribute,
)
from dpfix.analysis.interpreter.containers import add_member, extend, item_of, items_method
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.plain import formatted, size_along
from dpfix.analysis.libraries.modules.layers import is_layer_class
from dpfix.analysis.libraries.registry import models, within
from dpfix.analysis.libraries.tensors.attributes import note_text
from dpfix.analysis.libraries.tensors.devices import arrived, legacy_type_place
from dpfix.analysis.libraries.tensors.factories import made_on_cpu
from dpfix.analysis.libraries.tensors.mixing import combine, opaque
from dpfix.analysis.libraries.tensors.sizes import holds_lengths, is_longest
from dpfix.analysis.project import syntax

_COPIES: dict[str, Kind] = {
    "list": "list",
    "sorted": "list",
    "tuple": "tuple",
    "set": "set",
    "reversed": "iterator",
    "iter": "iterator",
}


@models(*within("builtins", "len bool callable any all id issubclass"), "math.*")
def _number(frame: Frame, call: Event) -> Value:
    measured = call.arguments.first
    if call.function == "len" and type(measured) is Tensor:
        return size_along(Plain("size", source=measured), 0)
    return NUMBER


@models("builtins.ord")
def _code_point(frame: Frame, call: Event) -> Value:
    note_text(call.arguments.first)
    return NUMBER


@models("builtins.range", "builtins.xrange")
def _range(frame: Frame, call: Event) -> Value:
    for _, value in call.arguments.positional:
        if type(value) is Tensor and value.subject:
            value.subject.is_number = True
    return Items("list", [NUMBER])


@models(*within("builtins", "int float round"), signature="number")
def _as_number(frame: Frame, call: Event) -> Value:
    given = call["number"]
    site = call.site if type(given) is Tensor else getattr(given, "site", None)
    return Plain("number", site=site, role="longest" if is_longest(given) else "")


@models(*within("builtins", "str repr format print"))
def _as_text(frame: Frame, call: Event) -> Value:
    return formatted(frame, call.node, TEXT, [call.arguments.first])


@models("builtins.dict", "collections.OrderedDict", "collections.defaultdict")
def _dictionary(frame: Frame, call: Event) -> Value:
    given, items = call.arguments, Items("dict", [])
    if type(given.first) is Checkpoint:
        return given.first
    if given.positional and call.function != "defaultdict":
        extend(frame, call.node, items, given.first)
    for keyword, (_, value) in given.named.items():
        add_member(items, value, Plain("text", keyword))
    items.exact = not (given.positional or given.open_ended) and bool(items.members)
    return items


@models(*within("builtins", _COPIES), signature="iterable")
def _collect(frame: Frame, call: Event) -> Value:
    items, source = Items(_COPIES[call.function], []), call["iterable"]
    if type(source) is Plain and source.kind != "text":
        return source
    if call.arguments.positional:
        extend(frame, call.node, items, source)
    if type(source) is Items:
        items.parameters_of = source.parameters_of
        if call.function in ("list", "tuple") and source.exact and source.kind != "dict":
            items.members, items.exact = list(source.members), True
    return items


@models("builtins.zip", "builtins.enumerate")
def _zip(frame: Frame, call: Event) -> Value:
    members = [element(frame, node, value) for node, value in call.arguments.positional]
    if call.function == "enumerate":
        members = [NUMBER, *members[:1]]
    return Items("iterator", [Items("tuple", members, exact=not call.arguments.open_ended)])


@models("builtins.next", signature="iterator default")
def _next(frame: Frame, call: Event) -> Value:
    if not call.operand("default"):
        _note_first_parameter(frame, call.node, call["iterator"])
    return element(frame, call.node, call["iterator"])


@models("builtins.map", signature="function")
def _map(frame: Frame, call: Event) -> Value | None:
    function, sources = call["function"], call.arguments.positional[1:]
    members = [(syntax.untouchable(node), element(frame, node, value)) for node, value in sources]
    if legacy_type_place(function) or getattr(function, "name", "") == "torch.from_numpy":
        tensor = made_on_cpu(frame, call.node, Tensor(Place.CPU))
        for origin in tensor.origins:
            origin.end = None  # No expression here stands for one tensor.
        return Items("iterator", [tensor])
    if not isinstance(function, Routine | Module | Stale):
        return None
    return Items("iterator", [call_value(frame, function, Arguments(call.node, list(members), {}))])


@models(*within("builtins", "sum max min abs"))
def _fold(frame: Frame, call: Event) -> Value:
    name, operands = call.function, call.arguments.positional
    if name == "max" and len(operands) == 1:
        if holds_lengths(operands[0][0]) or _measures_samples(frame, operands[0][0]):
            return Plain("number", site=call.site, role="longest")
    if len(operands) == 1 and name != "abs" and type(operands[0][1]) is not Items:
        folded = element(frame, *operands[0])
        return replace(folded, step=call) if type(folded) is Tensor else folded
    members = [leaf for _, value in operands for leaf in leaves(value)]
    if any(isinstance(member, Tensor | Gathered) for member in members):
        result = combine(frame, call.node, operands, pointwise=True) or Tensor(Place.UNKNOWN)
        result.step = call
        return result
    is_compared = name in ("max", "min") and len(operands) > 1
    if is_compared and any(getattr(value, "kind", "") == "number" for _, value in operands):
        return NUMBER
    if not all(isinstance(member, Plain | Lazy) for member in members):
        return opaque(frame, operands)
    if all(type(member) is Plain for member in members):
        return NUMBER
    return Lazy("", lambda: NUMBER if all(type(force(m)) is Plain for m in members) else UNKNOWN)


def _measures_samples(frame: Frame, lengths: ast.expr) -> bool:
    """Recognise `len(row) for row in rows`, over rows of this call's input."""
    if not isinstance(lengths, ast.GeneratorExp | ast.ListComp):
        return False
    rows = frame.names.get(syntax.last_name(lengths.generators[0].iter), UNKNOWN)
    return syntax.size_query(lengths.elt)[1] == 0 and any(row.roots for row in tensors_in(rows))


@models("functools.partial", "types.MethodType", signature="function")
def _partial(frame: Frame, call: Event) -> Value:
    function = call["function"]
    # A layer's options are read from the call that builds it, which would not show these.
    if is_layer_class(function):
        return External("torch.nn.Module")
    return function if type(function) is Type else Partial(function, call.arguments.rest())


@models("typing.cast", "torch.jit.annotate", signature="type value")
def _cast(frame: Frame, call: Event) -> Value:
    return call["value"]


@models("copy.*", signature="x")
def _copy(frame: Frame, call: Event) -> Value:
    value = force(call["x"])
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
        return Module(call.site, certain=False, made_by=frame.run)
    return value


@ATTRIBUTE.of(Items)
def _field(frame: Frame, node: ast.expr, items: Items, name: str) -> Value:
    if items.kind == "tuple" and name in (fields := [constant_of(key) for key in items.keys]):
        return items.members[fields.index(name)]
    if name in ("values", "indices"):  # Of what `sort` or `max` returns.
        return join_all(items.members)
    return get_attribute(frame, node, UNKNOWN, name)


@METHOD.of(Items)
def _method(frame: Frame, node: ast.Attribute, items: Items, arguments: Arguments) -> Value:
    if node.attr == "append" and frame.run.in_replica and _is_shared_list(frame, node.value):
        if any(not tensor.made for tensor in tensors_in(arguments.first)):
            frame.note(Happening.SHARED_APPEND, node.value, items)
    return items_method(frame, items, node.attr, arguments)


def _is_shared_list(frame: Frame, node: ast.expr) -> bool:
    """Tell whether all replicas share a list: an attribute that this call has not replaced."""
    owner = frame.names.get("self")
    if not (isinstance(node, ast.Attribute) and syntax.is_self(node.value)):
        return False
    return type(owner) is Module and (owner, node.attr) not in frame.run.written


@ITEM.of(Items)
def _item(frame: Frame, node: ast.Subscript, items: Items, key: Value) -> Value:
    if type(key) is Device and key.of:  # One copy for each GPU.
        return arrived(join_all(items.members))
    if not isinstance(node.slice, ast.Slice):
        _note_first_parameter(frame, node, items)
    return item_of(node, items, key)


@LOOP.of(Items)
def _loop(frame: Frame, node: ast.expr, items: Items) -> None:
    module = items.parameters_of
    if module and frame.run.in_replica and module.made_by is not frame.run:
        frame.note(Happening.PARAMETER_LOOP, node, module)


def _note_first_parameter(frame: Frame, node: ast.expr, source: Value) -> None:
    if type(source) is Items and source.parameters_of and frame.run.in_replica:
        site = frame.snapshot(node)
        frame.run.facts.add(Event(Happening.FIRST_PARAMETER, site, source.parameters_of))
