"""Fills in, from what a run saw, the values that reading leaves unknown."""

import ast
from pathlib import Path

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    NUMBER,
    TEXT,
    UNKNOWN,
    Attribute,
    Choice,
    External,
    Items,
    Lazy,
    Module,
    Namespace,
    Object,
    Place,
    Plain,
    Routine,
    Tensor,
    Type,
    Value,
    Wrapper,
    force,
    options,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.names import external
from dpfix.analysis.interpreter.plain import FALSE
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.data.mappings import UserMapping
from dpfix.analysis.libraries.distributed.parallel import WRAP
from dpfix.analysis.libraries.modules.stored import held_tensor
from dpfix.analysis.libraries.tensors.devices import FOLLOWING, as_device
from dpfix.analysis.libraries.tensors.mixing import new_origin, prove
from dpfix.analysis.project.scopes import Class, Function
from dpfix.observations import OWN_DEVICE, Seen

_MAPPINGS = ("UserDict", "BatchEncoding", "BatchFeature")
_SIMPLE = {"number": NUMBER, "text": TEXT, "array": Plain("array")}


def as_seen(frame: Frame, node: ast.expr | ast.arg, value: Value) -> Value:
    """Fill in what is unknown about a value. Constants would decide branches, so are not used."""
    seen = frame.file.seen.get((node, frame.run.in_replica))
    if not seen or all(option.kind in ("none", "other") for option in seen):
        return value
    if type(value) is Lazy:
        is_plain = all(s.kind in ("number", "text", "none") and not s.device for s in seen)
        if is_plain or not any(map(_is_unknown, options(force(value)))):
            return value
        value = force(value)
    if frame.run.in_replica and type(value) is Tensor:
        if isinstance(node, ast.arg) and (_rank(seen) or 0) > 1:
            _note_if_time_major(frame, node, value)
        return _in_place_of_tensor(frame, node, value, seen)
    if type(value) is Tensor and value.rank is None and all(s.is_tensor for s in seen):
        value.rank = None if value.step else _rank(seen)
    if all(s.kind == "function" for s in seen) and _is_any_attribute(node, value):
        value = UNKNOWN
    if not any(map(_is_unknown, options(value))):
        return value
    found = _value_of(frame, node, seen)
    if found is UNKNOWN or (type(found) is Module and not found.cls and type(value) is Module):
        return value
    return join_all([*(option for option in options(value) if not _is_unknown(option)), found])


def _note_if_time_major(frame: Frame, parameter: ast.arg, argument: Tensor) -> None:
    root = frame.run.root
    if root and frame.caller is None and frame.run.program.is_time_major(root.cls):
        name = ast.copy_location(ast.Name(parameter.arg), parameter)
        frame.note(Happening.SEQUENCE, name, argument, FALSE)


def _is_any_attribute(node: ast.AST, value: Value) -> bool:
    """Tell whether a value is only the guess for a computed name: all that `setattr` stored."""
    is_computed = getattr(getattr(node, "func", None), "id", "") == "getattr"
    return is_computed and all(isinstance(option, Module | Tensor) for option in options(value))


def _is_unknown(value: Value) -> bool:
    is_a_guess = type(value) is Module and not (value.certain or value.cls)
    is_some_layer = type(value) is External and value.name == "torch.nn.Module"
    return value is UNKNOWN or is_a_guess or is_some_layer


def _in_place_of_tensor(
    frame: Frame, node: ast.expr | ast.arg, value: Tensor, seen: list[Seen]
) -> Value:
    """Settle whether a subject is a tensor on the replica's device, a stray, or no tensor."""
    if value.origins or value.moves:
        return value
    is_opaque = value.step is None and not (value.subject and value.subject.from_caller)
    if is_opaque and (value.subject or value.place is Place.UNKNOWN):
        if not all(option.device == OWN_DEVICE for option in seen if option.kind != "none"):
            found = _value_of(frame, node, seen) if not isinstance(node, ast.Name) else UNKNOWN
            return value if found is UNKNOWN else found
    if all(option.is_tensor for option in seen):
        prove(frame, value)
        if value.rank is None and not isinstance(node, ast.Name):
            value.rank = _rank(seen)
        if all(option.device == OWN_DEVICE for option in seen) and value.subject in value.roots:
            assert value.subject
            value.subject.on_device = True
    return value


def _rank(seen: list[Seen]) -> int | None:
    ranks = {len(option.shape) for option in seen if option.is_tensor}
    return ranks.pop() if len(ranks) == 1 else None


def _value_of(frame: Frame, node: ast.expr | ast.arg, seen: list[Seen]) -> Value:
    tensors = [option for option in seen if option.is_tensor]
    others = [option for option in seen if not option.is_tensor]
    found = [_tensor(frame, node, tensors)] if tensors else []
    for kind in dict.fromkeys(option.kind for option in others):
        alike = [option for option in others if option.kind == kind]
        if kind in ("list", "tuple", "dict"):
            found.append(_container(frame, node, alike))
        else:
            distinct = {(s.definition, s.device, *s.members[: kind != "object"]): s for s in alike}
            found += (_single(frame, node, option) for option in distinct.values())
    value = join_all(found)
    return UNKNOWN if type(value) is Choice and UNKNOWN in value.options else value


def _tensor(frame: Frame, node: ast.expr | ast.arg, seen: list[Seen]) -> Value:
    devices = {option.device for option in seen} - {OWN_DEVICE}
    place = Place.MODEL if not devices else Place.CPU if devices == {"cpu"} else Place.FIXED
    tensor = Tensor(place, rank=_rank(seen))
    if devices and _may_depend_on_options(frame, node):
        tensor.otherwise = "other"
    if not frame.run.in_replica:
        rows = {option.shape[0] if option.shape else None for option in seen}
        tensor.rows = rows.pop() if len(rows) == 1 else None
        tensor.made = frame.site(node) if isinstance(node, ast.expr) else None
        tensor.tag = "parameter" if all(option.kind == "parameter" for option in seen) else ""
    elif devices:
        return _stray(frame, node, tensor)
    return tensor


def _may_depend_on_options(frame: Frame, node: ast.expr | ast.arg) -> bool:
    """Tell whether another run may have None or a number here, as with a model's settings."""
    if frame.run.in_replica:
        return isinstance(node, ast.Attribute)
    return not frame.run.is_script


def _stray(frame: Frame, node: ast.expr | ast.arg, tensor: Tensor) -> Value:
    """Make a stray that enters the forward path here, unless it is made from another one."""
    parts = (part for part in ast.walk(node) if part is not node)
    given = (seen for part in parts for seen in frame.file.seen.get((part, True), ()))
    if any(seen.is_tensor and seen.device != OWN_DEVICE for seen in given):
        return UNKNOWN
    if isinstance(node, ast.Attribute):
        return held_tensor(
            frame, frame.snapshot(node), Attribute(node.attr, tensor), tensor, whole=True
        )
    if isinstance(node, ast.Call) and tensor.place is Place.CPU:
        return Tensor(Place.CPU, origins=(new_origin(frame, "created", node),), rank=tensor.rank)
    return UNKNOWN


def _container(frame: Frame, node: ast.expr | ast.arg, seen: list[Seen]) -> Value:
    kind, keys = seen[0].kind, [key for key, _ in seen[0].members]
    members = [member for option in seen for _, member in option.members]
    # No move could be put on a stray in a container.
    if frame.run.in_replica and any(m.is_tensor and m.device != OWN_DEVICE for m in members):
        return UNKNOWN
    is_regular = all([key for key, _ in option.members] == keys for option in seen)
    if is_regular and (kind == "tuple" or (kind == "dict" and keys and all(keys))):
        columns = zip(*(option.members for option in seen), strict=True)
        values = [_value_of(frame, node, [member for _, member in column]) for column in columns]
        names: list[Value] = [Plain("text", key) for key in keys if key]
        return Items("dict" if names else "tuple", values, exact=True, keys=names)
    if not members:
        return UNKNOWN
    member = _value_of(frame, node, members)
    return Items("dict", [member], keys=[UNKNOWN]) if kind == "dict" else Items("list", [member])


def _single(frame: Frame, node: ast.expr | ast.arg, seen: Seen) -> Value:
    site = frame.site(node) if isinstance(node, ast.expr) else None
    if seen.kind in ("device", "text") and seen.device:
        named = Plain("text", seen.device, site)
        if seen.device == OWN_DEVICE:
            return FOLLOWING
        return named if seen.kind == "text" else as_device(named, certain=True) or UNKNOWN
    if seen.kind == "none":
        return Plain("none")
    if seen.kind in ("module", "wrapper", "object"):
        if isinstance(node, ast.Call) or not frame.run.is_script:
            return _instance(frame, node, seen)
        # A script that reads a model again gets the same one, so that what it does adds up.
        key = ("seen", frame.run, seen.definition, seen.members)
        return frame.run.program.remember(key, lambda: _instance(frame, node, seen), UNKNOWN)
    path, name = seen.definition
    if not path:
        return external(name) if name and not seen.members else _SIMPLE.get(seen.kind, UNKNOWN)
    if seen.kind == "namespace":
        return Namespace(Path(path))
    found = frame.run.program.definition(seen.definition)
    if isinstance(found, Function):
        return _routine(frame, node, found, seen)
    return Type(found) if found else UNKNOWN


def _routine(frame: Frame, node: ast.expr | ast.arg, function: Function, seen: Seen) -> Value:
    if function.outer:
        return UNKNOWN  # What its closure holds was not seen.
    if not seen.members:
        return Routine(function)
    owner = seen.members[0][1]
    cls = frame.run.program.definition(owner.definition)
    parameters = frame.function.positional if frame.function else []
    own = frame.names.get(parameters[0].arg) if parameters else None
    held = getattr(own, "cls", None)
    # A base class's code is also run on an instance of the base class itself.
    if held and isinstance(cls, Class) and held in frame.run.program.lineage(cls).classes:
        return Routine(function, own)
    receiver = _single(frame, node, owner)
    return UNKNOWN if receiver is UNKNOWN else Routine(function, receiver)


def _instance(frame: Frame, node: ast.expr | ast.arg, seen: Seen) -> Value:
    run, name = frame.run, seen.definition.name
    site = frame.site(node) if isinstance(node, ast.expr) else None
    cls = run.program.definition(seen.definition)
    if seen.kind == "wrapper":
        if run.in_replica or not isinstance(node, ast.Call):
            return UNKNOWN
        run.has_choices = True
        wrapper = Wrapper(frame.site(node), _single(frame, node, seen.members[0][1]))
        frame.note(WRAP, node, UNKNOWN, wrapper)
        return wrapper
    if seen.kind == "module":
        is_moved = seen.device.startswith("cuda")
        module = Module(site, made_by=run, escaped=is_moved, has_state=bool(seen.device))
        if isinstance(cls, Class):
            module.cls = cls
        elif (layer := name.removeprefix("torch.nn.")) in torch_api.WEIGHTS:
            module.layer, module.weight = layer, torch_api.WEIGHTS[layer]
        return module
    if run.in_replica:
        return UNKNOWN
    if isinstance(cls, Class):
        fields = {key: _value_of(frame, node, [field]) for key, field in seen.members}
        return Object(cls, site, run, {k: Attribute(k, value, cls) for k, value in fields.items()})
    short = name.rpartition(".")[2]
    return UserMapping(short) if short in _MAPPINGS else UNKNOWN
