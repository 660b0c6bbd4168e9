"""What happens when tensors meet in one operation."""

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Literal

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Arguments, Happening, Operand
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.joins import union
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Choice,
    Items,
    Lazy,
    Meeting,
    Module,
    Need,
    Origin,
    Place,
    Plain,
    Tensor,
    Value,
    Wrapper,
    force,
    forced_leaves,
    leaves,
    options,
    tensors_in,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project.syntax import Located

Part = tuple[ast.expr, Value, Tensor]
"""A tensor, with the smallest expression that holds it and that expression's value."""


CLASH = "clash"
"""Outside a replica, this CPU tensor met one on a GPU."""

_GPUS = (Place.FIXED, Place.CURRENT)
_FOLLOWING = (Place.MODEL, Place.INPUT)


def prove(frame: Frame, tensor: Tensor) -> None:
    if tensor.subject:
        tensor.subject.tensor_on.add(frame.branch)


def is_known_tensor(tensor: Tensor) -> bool:
    return not tensor.subject or tensor.subject.is_tensor_somewhere()


def note_array_use(frame: Frame, subject: Subject, *, arithmetic: bool) -> None:
    """Note one of two uses that together prove a tensor: as an array, and in arithmetic."""
    if arithmetic:
        subject.in_arithmetic = True
    else:
        subject.array_like = True
    if subject.in_arithmetic and subject.array_like:
        subject.tensor_on.add(frame.branch)


def use_on_host(frame: Frame, node: ast.expr, value: Value) -> None:
    for tensor in tensors_in(value):
        for origin in tensor.origins:
            origin.host_uses.append(frame.site(node))
        for root in tensor.roots:
            root.stays_behind = True
        if tensor.freed_from and not frame.run.in_replica:
            frame.note(Happening.HOST_USE, node, tensor)


def convert_to_numpy(frame: Frame, node: ast.expr, value: Value) -> None:
    if frame.run.in_replica and type(value) is Tensor and not value.origins:
        if value.place is not Place.UNKNOWN and not isinstance(node, ast.Starred):
            frame.note(Happening.HOST_USE, node, value)


def new_origin(
    frame: Frame, kind: Literal["factory", "created", "sent", "layer"], node: ast.expr
) -> Origin:
    origin = Origin(kind, frame.snapshot(node), Place.CPU, end=node)
    frame.run.facts.origins.append(origin)
    return origin


def opaque(frame: Frame, operands: Sequence[Operand]) -> Value:
    """Return the result of code that cannot be read, presumed to be on its arguments' device."""
    follows = False
    for _, value in operands:
        for tensor in tensors_in(value):
            follows = follows or (tensor.place in _FOLLOWING and not tensor.origins)
            for origin in tensor.origins:
                origin.prefers_cpu = True
            for move in tensor.moves:
                move.used_in.append(None)
    subject = Subject()
    return Tensor(Place.INPUT, subject, (subject,)) if follows else UNKNOWN


def parts(node: ast.expr, value: Value) -> Iterator[Part]:
    value = force(value)
    if type(value) is Tensor:
        yield node, value, value
    elif type(value) is Items and (elements := _elements(node, value)):
        for element, member in zip(elements, value.members, strict=True):
            yield from parts(element, member)
    elif isinstance(value, Items | Choice):
        yield from ((node, value, leaf) for leaf in forced_leaves(value) if type(leaf) is Tensor)


def _elements(node: ast.expr, items: Items) -> list[ast.expr] | None:
    if not (items.exact and isinstance(node, ast.Tuple | ast.List | ast.Dict)):
        return None
    elements = node.values if isinstance(node, ast.Dict) else node.elts
    return elements if len(elements) == len(items.members) else None


def combine(
    frame: Frame,
    node: Located,
    operands: Sequence[Operand],
    *,
    required: Sequence[ast.expr] = (),
    pointwise: bool = False,
    written: ast.expr | None = None,
    weights: bool = False,
    cpu_scalars: Collection[ast.expr] | None = None,
) -> Tensor | None:
    """Let an operation's tensors, and any `weights`, meet on one device, and return its result.

    `cpu_scalars` are the operands that may be on the CPU if they have no dims. By default that is
    all those of a `pointwise` operation.
    """
    found: list[Part] = []
    for operand, value in operands:
        if type(value) is Tensor:
            found.append((operand, value, value))
        elif isinstance(value, Items | Choice | Lazy):
            found += parts(operand, value)
    if pointwise and len(found) > 1:
        found = [part for part in found if not _is_probably_a_number(part[2])] or found
    if not weights and len(found) < 2:
        only = found[0][2] if found else None
        return only and only.derived(only.rank if pointwise else None, pointwise)
    if frame.run.in_replica:
        if cpu_scalars is None:
            cpu_scalars = [part[0] for part in found] if pointwise else ()
        need = partial(_need, required, pointwise, written)
        result = _combine_in_replica(frame, node, found, need, cpu_scalars, written, weights)
    else:
        result = _combine_in_setup(frame, node, found)
    if pointwise:
        ranks = [tensor.rank for _, _, tensor in found]
        result.rank = None if None in ranks else max(rank or 0 for rank in ranks)
        result.axis, result.rows = found[0][2].axis, found[0][2].rows
        _settle_kind(frame, found, result)
    return result


def _need(
    required: Sequence[ast.expr], pointwise: bool, written: ast.expr | None, operand: ast.expr
) -> Need:
    if operand is written:
        return "written"
    if pointwise:
        return "required"
    is_listed = any(operand is node or operand in getattr(node, "elts", ()) for node in required)
    return "tensor" if is_listed else "optional"


def _is_probably_a_number(tensor: Tensor) -> bool:
    subject = tensor.subject
    if subject is None or tensor.origins or subject.array_like or subject.is_tensor_somewhere():
        return False
    is_a_dim = len(subject.any_of) == 1 and hints.looks_like_shape(subject.any_of[0].name)
    return subject.is_number or is_a_dim or hints.looks_like_number(subject.name)


def _settle_kind(frame: Frame, found: list[Part], result: Tensor) -> None:
    """Decide whether arithmetic gives a tensor, which it does if any operand is one."""
    subjects = tuple(tensor.subject for _, _, tensor in found if tensor.subject)
    if any(not tensor.subject and tensor.otherwise != "other" for _, _, tensor in found):
        for subject in subjects:
            note_array_use(frame, subject, arithmetic=True)
    elif subjects:
        result.subject = subjects[0] if len(set(subjects)) == 1 else Subject(any_of=subjects)


def _combine_in_setup(frame: Frame, node: Located, found: list[Part]) -> Tensor:
    tensors = [tensor for _, _, tensor in found]
    places = [tensor.place for tensor in tensors]
    if any(t.place is Place.CPU and t.rank != 0 and not t.freed_from for t in tensors):
        for tensor in (tensor for tensor in tensors if tensor.freed_from):
            frame.note(Happening.HOST_USE, node, tensor)
    if not set(places).isdisjoint(_GPUS):
        for tensor in (t for t in tensors if t.place is Place.CPU and t.rank != 0):
            frame.note(CLASH, node, tensor)
    place = next((p for p in (*_GPUS, Place.UNKNOWN, Place.CPU) if p in places), Place.UNKNOWN)
    return Tensor(place, made=next((tensor.made for tensor in tensors if tensor.made), None))


def _combine_in_replica(
    frame: Frame,
    node: Located,
    found: list[Part],
    need: Callable[[ast.expr], Need],
    cpu_scalars: Collection[ast.expr],
    written: ast.expr | None,
    weights: bool,
) -> Tensor:
    strays: list[Part] = []
    scalars: list[Part] = []
    partners: list[tuple[ast.expr, Tensor]] = []
    settled = weights
    roots: tuple[Subject, ...] = ()
    for part in found:
        operand, _, tensor = part
        for move in tensor.moves:
            move.used_in.append(frame.function)
        if tensor.origins:
            is_scalar = tensor.rank == 0 and tensor.place is Place.CPU and operand is not written
            (scalars if is_scalar and operand in cpu_scalars else strays).append(part)
        elif tensor.place in _FOLLOWING:
            partners.append((operand, tensor))
        settled = settled or tensor.place is Place.MODEL or tensor.place in _GPUS
        roots = union(roots, tensor.roots)
    if settled:
        for root in roots:
            root.on_device = True
    if weights:
        frame.run.facts.weight_uses += 1

    places = {tensor.place for _, _, tensor in strays}
    clash = Place.CPU in places and not places.isdisjoint((*_GPUS, Place.MODEL))
    carried: tuple[Origin, ...] = ()
    if not (weights or partners or clash):
        if not {Place.CPU, Place.INPUT} <= places:
            return _combine_strays(found, strays or scalars, roots)
        # An argument with a CPU default, as after `if h is None: h = zeros(...)`, leads the others.
        partners = [(operand, t) for operand, _, t in strays if t.place is Place.INPUT]
        carried = tuple(origin for _, tensor in partners for origin in tensor.origins)
        strays = [part for part in strays if part[2].place is not Place.INPUT]
    elif not (weights or partners):
        # Only the CPU side fails here. The result stays on the other side's GPU.
        on_a_gpu = [part for part in strays if part[2].place is not Place.CPU]
        for part in strays:
            if part not in on_a_gpu:
                meet(frame, node, part, [(n, t) for n, _, t in on_a_gpu], need(part[0]))
        return _combine_strays(on_a_gpu, on_a_gpu, roots)
    for part in strays:
        meet(frame, node, part, partners, need(part[0]), weights)
    made = None if weights or not all(tensor.made for _, _, tensor in found) else found[0][2].made
    if settled:
        return Tensor(Place.MODEL, made=made)
    return Tensor(Place.INPUT, roots=roots, origins=carried, made=made)


def _combine_strays(found: list[Part], strays: list[Part], roots: tuple[Subject, ...]) -> Tensor:
    origins: tuple[Origin, ...] = ()
    for _, _, tensor in strays:
        origins = union(origins, tensor.origins)
    has_unknown = any(not tensor.origins for _, _, tensor in found)
    for _, _, tensor in found:
        own = set(tensor.origins)
        others = dict.fromkeys(origin for origin in origins if origin not in own)
        for origin in tensor.origins:
            origin.peers |= others
            origin.prefers_cpu |= has_unknown
    places = [tensor.place for _, _, tensor in strays]
    place = next((p for p in places if p is not Place.CPU), Place.CPU) if places else Place.UNKNOWN
    return Tensor(place, roots=roots, origins=origins)


def meet(
    frame: Frame,
    node: Located,
    part: Part,
    partners: list[tuple[ast.expr, Tensor]],
    kind: Need,
    weights: bool = False,
) -> None:
    operand, value, tensor = part
    site = frame.snapshot(node)
    for origin in tensor.origins:
        entry = frame.received.get(origin)
        origin.meetings.append(
            Meeting(site, site.at(operand), value, partners, kind, weights, entry)
        )


def note_escapes(frame: Frame, arguments: Arguments) -> None:
    """Mark the modules among the arguments as handed to code that cannot be read."""
    for _, value in arguments.all():
        for leaf in () if type(value) in (Plain, Lazy) else leaves(value):
            for module in options(leaf.inner) if type(leaf) is Wrapper else (leaf,):
                if type(module) is Module and module.made_by is frame.run:
                    module.escaped = True
