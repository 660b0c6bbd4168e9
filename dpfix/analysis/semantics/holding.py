"""What a replica sees when it reads something that was stored before the call."""

import ast

from dpfix.analysis import naming
from dpfix.analysis.facts import Origin
from dpfix.analysis.frame import Frame
from dpfix.analysis.joins import join_all
from dpfix.analysis.semantics.devices import stored_device
from dpfix.analysis.values import (
    UNKNOWN,
    Attribute,
    Choice,
    Device,
    Items,
    Lazy,
    Module,
    Object,
    Partial,
    Place,
    Plain,
    Routine,
    Site,
    Stale,
    Tensor,
    Value,
    force,
)

_MAX_DEPTH = 4


def read_stored(frame: Frame, node: ast.expr, attribute: Attribute, *, replicated: bool) -> Value:
    """`replicated` says that the attribute is a module's, whose registered values are copied."""
    value = attribute.value
    if type(value) is Module and replicated:
        return value
    if attribute.registered:
        if type(value) is not Tensor:
            return Tensor(Place.MODEL)
        return Tensor(Place.MODEL, rank=value.rank, tag="buffer" if value.tag == "buffer" else "")
    defined = attribute.assignments[0].site if attribute.assignments else None
    if naming.DEVICE.match(attribute.name):
        value = stored_device(value, defined)
    elif naming.BATCH_SIZE.match(attribute.name):
        return Plain("number", site=defined, role="batch size")
    if value is UNKNOWN and defined and isinstance(getattr(defined.node, "value", None), ast.BinOp):
        # Arithmetic on a constructor argument: a number or a plain tensor, never a Parameter.
        return Lazy(attribute.name, None, attribute)
    site = frame.snapshot(node) if type(value) is Tensor else frame.site(node)
    return _held(frame, site, attribute, value, replicated, 0)


def _held(
    frame: Frame, site: Site, attribute: Attribute, value: Value, direct: bool, depth: int
) -> Value:
    if type(value) is Plain:
        # Other code may assign the attribute, so its first value decides no branch.
        constant = value.constant if value.kind == "text" else ...
        defined = attribute.assignments[0].site if attribute.assignments else site
        return Plain(value.kind, constant, value.site or defined, value.role)
    if type(value) is Tensor:
        if direct and value.tag in ("parameter", "buffer"):
            return Tensor(Place.MODEL, rank=value.rank, otherwise=value.otherwise, tag=value.tag)
        return held_tensor(frame, site, attribute, value, whole=value is attribute.value)
    if type(value) is Module:
        return value if direct else Stale(value, attribute)
    if type(value) is Lazy:
        return Lazy(
            value.name,
            lambda: _held(frame, site, attribute, force(value), direct, depth),
            attribute,
        )
    if type(value) is Device:
        unknown = value.place in (Place.MODEL, Place.INPUT)
        return Device(Place.UNKNOWN if unknown else value.place, value.index, value.defined)
    if isinstance(value, Object | Partial) or (
        type(value) is Routine and (value.receiver or value.closure)
    ):
        return Stale(value, attribute)
    if depth == _MAX_DEPTH:
        return UNKNOWN
    if type(value) is Choice:
        return join_all(_held(frame, site, attribute, v, direct, depth + 1) for v in value.options)
    if type(value) is Items:
        members = [_held(frame, site, attribute, v, False, depth + 1) for v in value.members]
        return Items(value.kind, members, value.exact, list(value.keys))
    return value


def held_tensor(
    frame: Frame, site: Site, attribute: Attribute, stored: Tensor, *, whole: bool = False
) -> Tensor:
    place = Place.UNKNOWN if stored.place in (Place.MODEL, Place.INPUT) else stored.place
    if (
        stored.tag == "parameter"
        and attribute.owner
        and not frame.run.program.lineage(attribute.owner).is_module
    ):
        # A helper object shares it with the module, which takes it along to the first GPU.
        place = Place.FIXED
    end = site.node if whole and isinstance(site.node, ast.expr) else None
    origin = Origin("held", site, place, attribute, end)
    frame.run.facts.origins.append(origin)
    tag = stored.tag if stored.tag == "distribution" else ""
    return Tensor(
        place,
        origins=(origin,),
        rank=stored.rank,
        tag=tag,
        otherwise=stored.otherwise,
        made=stored.made,
    )


def presume_tensor(frame: Frame, node: ast.expr, value: Value) -> Tensor | None:
    """A constructor argument that no caller shows, used where only a tensor can stand."""
    if type(value) is Lazy and value.attribute and value.attribute.owner and frame.run.in_replica:
        if force(value) is UNKNOWN and isinstance(node, ast.Attribute):
            tensor = held_tensor(
                frame, frame.snapshot(node), value.attribute, Tensor(Place.UNKNOWN)
            )
            tensor.origins[0].certain = False
            return tensor
    return None
