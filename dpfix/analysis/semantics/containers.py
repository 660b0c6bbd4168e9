"""Iterating, indexing and changing containers and tensors."""

import ast
from functools import partial

from dpfix.analysis import naming, syntax
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import MAX_OPTIONS, join_all
from dpfix.analysis.semantics.devices import arrived, stored_device
from dpfix.analysis.semantics.methods import part_of
from dpfix.analysis.semantics.mixing import combine, meet, note_array_use, parts
from dpfix.analysis.values import (
    DATA,
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    Choice,
    Device,
    Items,
    Lazy,
    Module,
    Place,
    Plain,
    Stale,
    Tensor,
    Value,
    force,
    tensors_in,
)


def element(frame: Frame, node: ast.expr, value: Value) -> Value:
    """Any one of the things that iterating over a value gives."""
    if type(value) is Items:
        return join_all(value.keys if value.kind == "dict" else value.members)
    if type(value) is Plain:
        return {"size": NUMBER, "text": TEXT}.get(value.kind, DATA)
    if type(value) is Tensor:
        if value.subject:
            value.subject.iterated = value.subject.iterated or frame.site(node)
            return part_of(value)
        return value.derived(value.rank - 1 if value.rank else None)
    if type(value) is Module:
        return TEXT if value.layer.endswith("Dict") else child(value)
    if type(value) is Stale:
        inner = element(frame, node, value.value)
        return Stale(inner, value.attribute) if type(inner) is Module else inner
    if type(value) is Lazy:
        return Lazy(value.name, lambda: element(frame, node, force(value)), value.attribute)
    if type(value) is Choice:
        return join_all(element(frame, node, option) for option in value.options)
    return UNKNOWN


def loop_over(frame: Frame, node: ast.expr, value: Value) -> Value:
    """The variable of a `for` statement or a comprehension."""
    if type(value) is Items and value.parameters_of and frame.run.in_replica:
        if value.parameters_of.made_by is not frame.run:
            frame.run.facts.parameter_loops.append(frame.site(node))
    return element(frame, node, value)


def child(module: Module) -> Value:
    """Any one of a container module's members."""
    if module.layer.startswith("Parameter"):
        return Tensor(Place.MODEL, tag="parameter")
    members = module.children.members if module.children else []
    known = [member for member in members if type(force(member)) is not Plain]
    return join_all(known) if known else Module(module.site, within=module)


def unpack(frame: Frame, node: ast.expr, value: Value, names: list[str]) -> list[Value]:
    """The values of `a, b, ... = value`."""
    if type(value) is Items and value.exact and value.kind != "dict":
        if len(value.members) == len(names):
            return list(value.members)
    if type(value) is Choice:
        rows = [
            unpack(frame, node, option, names) for option in value.options if option is not NONE
        ]
        return [join_all(column) for column in zip(*rows, strict=True)] or [UNKNOWN] * len(names)
    if type(value) is Lazy:
        whole = Lazy(
            value.name, lambda: Items("tuple", unpack(frame, node, force(value), names), True)
        )
        return [
            Lazy(name, partial(_member, whole, position), value.attribute)
            for position, name in enumerate(names)
        ]
    if type(value) is Tensor and value.subject:
        found: list[Value] = [part_of(value, name) for name in names]
        for part in found:
            assert isinstance(part, Tensor)
            part.leading, part.roots = part.subject, part.roots[-1:]
        return found
    return [element(frame, node, value)] * len(names)


def _member(whole: Lazy, position: int) -> Value:
    items = force(whole)
    return items.members[position] if type(items) is Items else UNKNOWN


def index(frame: Frame, node: ast.Subscript, value: Value, key: Value) -> Value:
    is_slice = isinstance(node.slice, ast.Slice)
    constant = key.constant if type(key) is Plain else ...
    if type(value) is Tensor:
        return _index_tensor(frame, node, value, key)
    if type(value) is Plain:
        return value if is_slice or value.kind == "array" else element(frame, node, value)
    if type(value) is Items:
        if type(key) is Device and key.of:
            # One copy for each GPU.
            return arrived(join_all(value.members))
        if is_slice:
            return Items(value.kind, list(value.members))
        if value.kind == "dict":
            pairs = zip(value.keys, value.members, strict=True)
            matching = [v for k, v in pairs if getattr(k, "constant", ...) in (constant, ...)]
            return join_all(matching if constant is not ... else value.members)
        if value.parameters_of and frame.run.in_replica:
            frame.run.facts.first_parameters.append((frame.snapshot(node), value.parameters_of))
        if (
            value.exact
            and type(constant) is int
            and -len(value.members) <= constant < len(value.members)
        ):
            return value.members[constant]
        return join_all(value.members)
    if type(value) is Module:
        if (
            value.children
            and value.children.exact
            and type(constant) is int
            and not value.children.keys
        ):
            return index(frame, node, value.children, key)
        return value if is_slice else child(value)
    if type(value) is Stale and type(value.value) is Module:
        inner = index(frame, node, value.value, key)
        return Stale(inner, value.attribute) if type(inner) is Module else inner
    if type(value) is Choice:
        return join_all(index(frame, node, option, key) for option in value.options)
    if isinstance(constant, str) and naming.DEVICE.match(constant):
        if naming.SETTINGS.match(syntax.last_name(node.value)):
            if type(force(value)) is Items:
                return index(frame, node, force(value), key)
            return stored_device(frame.run.program.setting(frame.file, constant), frame.site(node))
    if type(value) is Lazy:
        if frame.run.in_replica and type(force(value)) is Tensor:
            return index(frame, node, force(value), key)
        return Lazy(value.name, lambda: index(frame, node, force(value), key), value.attribute)
    return UNKNOWN


def _index_tensor(frame: Frame, node: ast.Subscript, tensor: Tensor, key: Value) -> Value:
    subject, multiple = tensor.subject, isinstance(node.slice, ast.Tuple)
    if subject and not multiple and not isinstance(node.slice, ast.Slice):
        name = getattr(key, "constant", ...)
        if type(key) is not Tensor or key.subject:
            is_field = isinstance(name, str)
            return part_of(
                tensor, name if isinstance(name, str) else "", inherits_kind=not is_field
            )
    if subject and multiple:
        note_array_use(frame, subject, arithmetic=False)
    if _meets_index(frame, node, tensor, key, written=False):
        return Tensor(Place.INPUT)
    keys = key.members if multiple and type(key) is Items else [key]
    return tensor.derived(_indexed_rank(node, tensor.rank, keys))


def _indexed_rank(node: ast.Subscript, rank: int | None, keys: list[Value]) -> int | None:
    written = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if rank is None or len(written) != len(keys):
        return None
    for part, key in zip(written, keys, strict=True):
        if isinstance(part, ast.Constant) and part.value in (None, ...):
            rank += part.value is None
        elif isinstance(key, Items) or (isinstance(key, Tensor) and not key.subject):
            return None
        elif not isinstance(part, ast.Slice):
            rank -= 1
    return rank if rank >= 0 else None


def _meets_index(
    frame: Frame, node: ast.Subscript, tensor: Tensor, key: Value, written: bool
) -> bool:
    """An index may be on the CPU, or on the device of what it indexes."""
    if not frame.run.in_replica or not isinstance(key, Tensor | Items):
        return False
    indices = [
        p for p in parts(node.slice, key) if not p[2].subject or p[2].subject.is_tensor_somewhere()
    ]
    on_device = [(n, t) for n, _, t in indices if not t.origins and t.place is not Place.UNKNOWN]
    for part in indices:
        for move in part[2].moves:
            move.used_in.append(frame.function)
        if tensor.origins:
            for origin in part[2].origins:
                origin.peers += [o for o in tensor.origins if o not in origin.peers]
        elif part[2].origins and part[2].place in (Place.FIXED, Place.CURRENT):
            meet(frame, node, part, [(node.value, tensor)], "required")
    if tensor.origins and any(t.rank != 0 for _, t in on_device):
        meet(
            frame,
            node,
            (node.value, tensor, tensor),
            on_device,
            "written" if written else "required",
        )
        return True
    return False


def store_item(frame: Frame, node: ast.Subscript, source: ast.expr | None, value: Value) -> None:
    """`container[key] = value`."""
    container, key = frame.eval(node.value), frame.eval(node.slice)
    if type(container) is Module and container.children and container.made_by is frame.run:
        container.has_state = True
        frame.run.facts.registered.append((value, False))
        container = container.children
    for target in container.options if type(container) is Choice else (container,):
        if type(target) is Items:
            is_range = isinstance(node.slice, ast.Slice)
            add(target, element(frame, node, value) if is_range else value, key)
        elif type(target) is Tensor:
            for origin in target.origins:
                origin.writes.append(frame.site(node))
            if target.tag == "buffer" and frame.run.in_replica and target.place is Place.MODEL:
                frame.run.facts.buffer_stores.append(frame.site(node))
            met = _meets_index(frame, node, target, key, written=True)
            # With a tensor as the index this is `index_put_`, which copies nothing across.
            if (
                source
                and (met or not target.origins)
                and any(not t.subject and t.rank != 0 for t in tensors_in(key))
            ) and any(tensor.origins for tensor in tensors_in(value)):
                operands = [
                    (node.value, Tensor(Place.INPUT) if met else target),
                    (source, value),
                ]
                combine(frame, node, operands, pointwise=True)


def add(items: Items, member: Value, key: Value = UNKNOWN) -> None:
    items.exact = False
    if len(items.members) < MAX_OPTIONS and (items.kind == "dict" or member not in items.members):
        items.members.append(member)
        if items.kind == "dict":
            items.keys.append(key)


def items_method(frame: Frame, items: Items, name: str, arguments: Arguments) -> Value:
    node = arguments.node
    if name in ("append", "add", "appendleft"):
        add(items, arguments.value())
    elif name in ("insert", "setdefault"):
        add(items, arguments.value(1), arguments.value())
    elif name == "extend":
        extend(frame, node, items, arguments.value())
    elif name == "update":
        extend(frame, node, items, arguments.value())
        for keyword, (_, value) in arguments.named.items():
            add(items, value, Plain("text", keyword))
    elif name in ("reverse", "sort", "remove", "pop", "clear"):
        items.exact = False
    if name in ("pop", "get", "setdefault"):
        return join_all(items.members)
    if name == "copy":
        return Items(items.kind, list(items.members), items.exact, list(items.keys))
    if name in ("values", "itervalues"):
        return Items("iterator", list(items.members))
    if name in ("items", "iteritems"):
        pair = Items("tuple", [join_all(items.keys), join_all(items.members)], exact=True)
        return Items("iterator", [pair])
    return Items("iterator", list(items.keys)) if name == "keys" else DATA


def extend(frame: Frame, node: ast.expr, items: Items, source: Value) -> None:
    if type(source) is not Items:
        add(items, element(frame, node, source))
    elif items.kind != "dict":
        for member in list(source.keys if source.kind == "dict" else source.members):
            add(items, member)
    elif source.kind == "dict":
        for key, member in list(zip(source.keys, source.members, strict=True)):
            add(items, member, key)
    else:
        for pair in list(source.members):
            key, member = unpack(frame, node, pair, ["", ""])
            add(items, member, key)
