"""Reading attributes."""

import ast

from dpfix.analysis import naming, syntax, torch_api
from dpfix.analysis.facts import StaleUse
from dpfix.analysis.frame import Frame, Run
from dpfix.analysis.joins import join, join_all
from dpfix.analysis.scopes import Class
from dpfix.analysis.semantics import names
from dpfix.analysis.semantics.devices import stored_device
from dpfix.analysis.semantics.functions import read_property
from dpfix.analysis.semantics.holding import read_stored
from dpfix.analysis.semantics.methods import tensor_attribute
from dpfix.analysis.values import (
    DATA,
    NUMBER,
    SIZE,
    UNKNOWN,
    Assignment,
    Attribute,
    Choice,
    Device,
    External,
    Items,
    Lazy,
    Module,
    Namespace,
    Object,
    Place,
    Plain,
    Routine,
    Site,
    Stale,
    Tensor,
    Type,
    Value,
    Wrapper,
    force,
    options,
)

ANY_NAME = "*"
"""Stands for every attribute whose name is computed."""


def get_attribute(frame: Frame, node: ast.expr, owner: Value, name: str) -> Value:
    if type(owner) is Module:
        return _module_attribute(frame, node, owner, name)
    if type(owner) is Tensor:
        return tensor_attribute(frame, node, owner, name)
    if type(owner) is External and not owner.name.startswith("builtins."):
        setting = None if owner.name.startswith("torch") else _setting(frame, node, name)
        return setting or names.external(f"{owner.name}.{name}")
    if type(owner) is Namespace:
        value = names.member(frame.run, owner.path, name)
        return names.from_outside(frame, node, name, value, frame.run.program.file(owner.path))
    if type(owner) is Object:
        return _object_attribute(frame, node, owner, owner, name)
    if type(owner) is Stale:
        return _stale_attribute(frame, node, owner, name)
    if type(owner) is Type:
        found = _class_attribute(frame, node, owner.cls, None, name)
        return found or (Type(owner.cls, applied=True) if name == "apply" else UNKNOWN)
    if type(owner) is Wrapper:
        if name not in torch_api.WRAPPER_ATTRIBUTES:
            _note_wrapper_read(frame, node, owner, name)
        return (
            _unwrap(frame, node, owner)
            if name == "module"
            else get_attribute(frame, node, owner.inner, name)
        )
    if type(owner) is Choice:
        return _choice_attribute(frame, node, owner, name)
    if type(owner) is Device:
        return owner if name == "index" else DATA
    if type(owner) is Plain and owner.kind != "none":
        if name in ("min", "max", "eps", "tiny"):
            return NUMBER
        return SIZE if name == "shape" else owner if name == "T" else UNKNOWN
    if type(owner) is Items and name in ("values", "indices"):
        return join_all(owner.members)
    if type(owner) is Lazy:
        if name in torch_api.PROPERTIES:
            return SIZE if name == "shape" else UNKNOWN
        if naming.COUNT.match(name) and not naming.BATCH_SIZE.match(name):
            return NUMBER
        return _setting(frame, node, name, owner) or Lazy(
            name, lambda: get_attribute(frame, node, force(owner), name)
        )
    return _setting(frame, node, name) or UNKNOWN


def _note_wrapper_read(frame: Frame, node: ast.expr, owner: Value, name: str) -> None:
    facts = frame.run.facts
    if all(written != name for _, _, written in facts.wrapper_writes):
        facts.wrapper_reads.append((frame.site(node), owner))


def _unwrap(frame: Frame, node: ast.expr, wrapper: Wrapper) -> Value:
    if wrapper.exposed:
        frame.run.facts.double_unwraps.append(frame.site(node))
    for inner in options(wrapper.inner):
        if type(inner) is Wrapper and wrapper in frame.run.facts.wraps:
            inner.exposed = True
    return wrapper.inner


def _choice_attribute(frame: Frame, node: ast.expr, owner: Choice, name: str) -> Value:
    live = [v for v in owner.options if not (type(v) is Plain and v.kind == "none")]
    wrappers = [option for option in live if type(option) is Wrapper]
    if wrappers and name == "module":
        return join_all(_unwrap(frame, node, wrapper) for wrapper in wrappers)
    if wrappers and name not in torch_api.WRAPPER_ATTRIBUTES:
        _note_wrapper_read(frame, node, owner, name)
        live = [option.inner if type(option) is Wrapper else option for option in live]
    return join_all(get_attribute(frame, node, option, name) for option in live)


def _setting(frame: Frame, node: ast.expr, name: str, owner: Lazy | None = None) -> Value | None:
    """`args.device` or `config.batch_size`, where the object itself cannot be read."""
    if not isinstance(node, ast.Attribute):
        return None
    is_device = naming.DEVICE.match(name)
    if not (is_device or naming.BATCH_SIZE.match(name)):
        return None
    if not naming.SETTINGS.match(syntax.last_name(node.value)):
        return None
    if not is_device:
        return Plain("number", site=frame.site(node), role="batch size")
    if owner and isinstance(force(owner), Object | Stale | Namespace | Type):
        return get_attribute(frame, node, force(owner), name)
    return stored_device(frame.run.program.setting(frame.file, name), frame.site(node))


def attributes_of(run: Run, module: Module) -> dict[str, Attribute]:
    if module.attributes is not None or module.cls is None:
        return module.attributes or {}
    return run.program.attributes(module.cls)


def _module_attribute(frame: Frame, node: ast.expr, module: Module, name: str) -> Value:
    run = frame.run
    if module.cls and module.attributes is None and not (run.in_replica or run.is_script):
        if not run.program.lineage(module.cls).declares(name):
            return Lazy(name, lambda: _stored_attribute(frame, node, module, name))
        return _class_attribute(frame, node, module.cls, module, name) or UNKNOWN
    written = run.written.get((module, name)) if run.written else None
    if written and frame.branch[: len(written[0])] == written[0]:
        return written[1]
    value = _stored_attribute(frame, node, module, name)
    if written:
        return written[1] if value is UNKNOWN else join(value, written[1])
    return value


def _stored_attribute(frame: Frame, node: ast.expr, module: Module, name: str) -> Value:
    run = frame.run
    attribute = attributes_of(run, module).get(name)
    if attribute and module.cls and type(attribute.value) is not Module:
        method = run.program.lineage(module.cls).method(name)
        attribute = None if method and method.is_property else attribute
    if attribute:
        if not run.in_replica:
            return (
                attribute.value
                if module.made_by is run and module.attributes is not None
                else names.shared(attribute.value)
            )
        value = read_stored(frame, node, attribute, replicated=True)
        run.weight_uses += type(value) is Tensor and value.place is Place.MODEL
        return value
    if module.cls and (found := _class_attribute(frame, node, module.cls, module, name)):
        return found
    if module.children:
        for key, member in zip(module.children.keys, module.children.members, strict=False):
            if getattr(key, "constant", None) == name:
                return member
    if name == "training":
        return NUMBER
    if run.in_replica and module.cls and naming.DEVICE.match(name):
        # With no library base to define it, `setattr` or a script has stored it.
        if set(run.program.lineage(module.cls).external) <= {"torch.nn.Module", "builtins.object"}:
            return stored_device(run.program.setting(frame.file, name), frame.site(node))
    if name.startswith(("weight", "bias", "running_", "in_proj_")):
        run.weight_uses += 1
        place = Place.MODEL if run.in_replica else Place.UNKNOWN
        otherwise = "" if name == "weight" else "none"
        return Tensor(place, tag="parameter", otherwise=otherwise, made=module.site)  # type: ignore[arg-type]
    if not module.cls and naming.LAYER.match(name):
        return Module(module.site, within=module)
    return UNKNOWN


def _class_attribute(
    frame: Frame, node: ast.expr, cls: Class, receiver: Value | None, name: str
) -> Value | None:
    for ancestor in frame.run.program.lineage(cls).classes:
        if method := ancestor.methods.get(name):
            if method.is_property and receiver:
                return read_property(frame, node, method, receiver)
            if "classmethod" in method.decorators:
                return Routine(method, Type(cls))
            return Routine(method, receiver if method.is_method else None)
        if statement := ancestor.constants.get(name):
            scope = Frame(Run(frame.run.program, in_replica=False), ancestor.file)
            scope.names.update((key, Routine(method)) for key, method in ancestor.methods.items())
            scope.execute([statement])
            value = scope.names.get(name, UNKNOWN)
            if type(value) is Routine and receiver and value.function.owner:
                return Routine(value.function, receiver)
            if not frame.run.in_replica:
                return names.shared(value)
            assignment = Assignment(Site(ancestor.file, statement), value, False, False, 0)
            attribute = Attribute(name, value, assignments=[assignment])
            return read_stored(frame, node, attribute, replicated=False)
    return None


def _object_attribute(
    frame: Frame, node: ast.expr, owner: Object, receiver: Value, name: str
) -> Value:
    attribute = owner.attributes.get(name)
    if attribute is None:
        found = _class_attribute(frame, node, owner.cls, receiver, name)
        return found or _setting(frame, node, name) or UNKNOWN
    if type(receiver) is not Stale:
        return attribute.value if owner.made_by is frame.run else names.shared(attribute.value)
    value = read_stored(frame, node, attribute, replicated=False)
    return Stale(value.value, receiver.attribute) if type(value) is Stale else value


def _stale_attribute(frame: Frame, node: ast.expr, owner: Stale, name: str) -> Value:
    if type(owner.value) is Object:
        return _object_attribute(frame, node, owner.value, owner, name)
    value = get_attribute(frame, node, owner.value, name)
    if type(value) is Module:
        return Stale(value, owner.attribute)
    if type(value) is Tensor or name == ANY_NAME:
        note_stale_use(frame, node.value if isinstance(node, ast.Attribute) else node, owner)
    return value


def note_stale_use(frame: Frame, node: ast.expr, stale: Stale) -> None:
    value = stale.value
    if type(value) is Module and not (value.certain or stale.attribute.owner):
        return
    if type(value) is not Module or frame.run.program.has_state(value):
        frame.run.facts.stale_uses.append(
            StaleUse(frame.snapshot(node), stale.attribute, stale.value)
        )
