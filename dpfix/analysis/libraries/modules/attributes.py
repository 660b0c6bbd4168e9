"""The attributes of modules: reading them, and assigning them."""

import ast
from dataclasses import replace
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import narrowed, value_on
from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.evidence import passes_through
from dpfix.analysis.domain.facts import Write
from dpfix.analysis.domain.joins import join
from dpfix.analysis.domain.values import (
    NUMBER,
    UNKNOWN,
    Attribute,
    Items,
    Lazy,
    Module,
    Partial,
    Place,
    Plain,
    Routine,
    Tensor,
    Value,
    Wrapper,
    constant_of,
    force,
    options,
    shared,
    tensors_in,
)
from dpfix.analysis.interpreter.behaviours import ATTRIBUTE, SET_ATTRIBUTE
from dpfix.analysis.interpreter.frame import Frame, Run
from dpfix.analysis.interpreter.objects import (
    ANY_NAME,
    class_attribute,
    is_property,
    record_assignment,
)
from dpfix.analysis.libraries.modules.layers import register
from dpfix.analysis.libraries.modules.stored import read_stored
from dpfix.analysis.libraries.python.unknowns import device_setting
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.project.syntax import Located

UNSET_READ = "unset read"
"""Forward read an attribute that starts as None, before assigning it. The result is its name."""


def attributes_of(run: Run, module: Module) -> dict[str, Attribute]:
    if module.attributes is not None or module.cls is None:
        return module.attributes or {}
    return run.program.attributes(module.cls)


@ATTRIBUTE.of(Module)
def _module_attribute(frame: Frame, node: ast.expr, module: Module, name: str) -> Value:
    run = frame.run
    if module.cls and module.attributes is None and not (run.in_replica or run.is_script):
        if not run.program.lineage(module.cls).declares(name):
            return Lazy(name, lambda: _stored_attribute(frame, node, module, name))
        return class_attribute(frame, node, module.cls, module, name) or UNKNOWN
    written = run.written.get((module, name)) if run.written else None
    if written and passes_through(frame.branch, written[0]):
        return written[1]
    value = _stored_attribute(frame, node, module, name)
    if written:
        return written[1] if value is UNKNOWN else join(value, written[1])
    if run.in_replica and type(value) is Plain and value.kind == "none":
        frame.note(UNSET_READ, node, module, Plain("text", name))
    return value


def _stored_attribute(frame: Frame, node: ast.expr, module: Module, name: str) -> Value:
    run = frame.run
    attribute = attributes_of(run, module).get(name)
    if attribute and not (module.cls and _class_comes_first(frame, module.cls, attribute)):
        if run.in_replica:
            value = read_stored(frame, node, attribute, replicated=True)
            run.facts.weight_uses += type(value) is Tensor and value.place is Place.MODEL
            return value
        if module.made_by is run and module.attributes is not None:
            return value_on(attribute, frame.branch, run.facts.tests)
        return narrowed(shared(attribute.value), frame.branch, run.facts.tests)
    if module.cls and (found := class_attribute(frame, node, module.cls, module, name)):
        return found
    if module.children:
        for key, member in zip(module.children.keys, module.children.members, strict=False):
            if constant_of(key) == name:
                return member
    return NUMBER if name == "training" else _guessed_attribute(frame, node, module, name)


def _class_comes_first(frame: Frame, cls: Class, attribute: Attribute) -> bool:
    """Tell whether a method hides an attribute. What a module registers is not in `__dict__`."""
    if type(attribute.value) is Module or attribute.registered:
        return frame.run.program.lineage(cls).method(attribute.name) is not None
    return is_property(frame, cls, attribute.name)


def _guessed_attribute(frame: Frame, node: ast.expr, module: Module, name: str) -> Value:
    run = frame.run
    if run.in_replica and module.cls and hints.looks_like_device(name):
        # With no library base to define it, `setattr` or a script has stored it.
        if set(run.program.lineage(module.cls).external) <= {"torch.nn.Module", "builtins.object"}:
            return device_setting(frame, node, name)
    if name == "forward" and not module.cls:
        return Partial(module, Arguments(ast.Call(node, [], []), [], {}))
    if hints.looks_like_weight(name):
        run.facts.weight_uses += 1
        weight = Tensor(
            Place.MODEL if run.in_replica else Place.UNKNOWN, tag="parameter", made=module.site
        )
        return weight if name == "weight" else replace(weight, otherwise="none")
    if not module.cls and hints.looks_like_layer(name):
        return Module(module.site, within=module)
    return UNKNOWN


@SET_ATTRIBUTE.of(Module)
def set_on_module(
    frame: Frame, node: Located, module: Module, name: str, value: Value, *, registers: bool = False
) -> None:
    if frame.run.in_replica:
        _write_in_replica(frame, node, module, name, value)
    elif module.made_by is frame.run and module.attributes is not None:
        attribute = module.attributes.setdefault(name, Attribute(name, value, module.cls))
        _assign(frame, node, attribute, value, registers)
    elif module.made_by is frame.run:
        _change_from_outside(frame, node, module, name, value)
    elif name == "forward" and type(value) is Partial:  # A layer that a constructor has made.
        frame.note(Happening.REPLACE_FORWARD, node, module, value)


def _assign(
    frame: Frame, node: Located, attribute: Attribute, value: Value, registers: bool
) -> None:
    is_named = attribute.name != ANY_NAME
    if registers and is_named:
        attribute.registered_on.add(frame.branch)
    if type(value) is Tensor and value.tag != "parameter":
        given = getattr(node, "args", None) or [getattr(node, "value", None)]  # as for `setattr`
        is_new_buffer = value.made is not None and value.made.node is given[-1]
        if registers or attribute.registered_on.covers(frame.branch):
            value = replace(value, tag="buffer")
        elif value.tag == "buffer" and not is_new_buffer:
            value = replace(value, tag="")
    elif type(value) is Items and value.kind == "list" and value.exact:
        if len(value.members) == 1 and type(given := value.members[0]) is Lazy:
            value.members[0] = Lazy(given.name, partial(_hidden_module, given))
    record_assignment(frame, node, attribute, value)
    tags = {tensor.tag for tensor in options(attribute.value) if type(tensor) is Tensor}
    is_weight = bool(tags or attribute.registered_on) and tags <= {"parameter", "buffer"}
    is_ever_a_container = any(type(option) is Items for option in options(attribute.value))
    attribute.registered = is_weight and is_named and not is_ever_a_container
    if type(value) is not Items:
        register(frame, node, value, direct=True)


def _hidden_module(given: Lazy) -> Value:
    """Resolve `net` in `self.net = [net]`, which keeps it from being registered twice."""
    is_hinted = force(given) is UNKNOWN and hints.looks_like_model(given.name)
    return Module(None, certain=False, registered=True) if is_hinted else force(given)


def _change_from_outside(
    frame: Frame, node: Located, module: Module, name: str, value: Value
) -> None:
    if name == "forward" and isinstance(value, Routine | Partial):
        frame.note(Happening.REPLACE_FORWARD, node, module, value)
    elif type(value) is Wrapper:
        module.wrapped_parts.append(value)
    elif type(value) is Module and value.weight and module.placed and not value.placed:
        if not (value.built and value.built.operand("device")):
            module.added_after_move = frame.site(node)


def _write_in_replica(
    frame: Frame, node: syntax.Located, module: Module, name: str, value: Value
) -> None:
    run = frame.run
    earlier = run.written.get((module, name))
    if earlier and not passes_through(earlier[0], frame.branch):
        covered = earlier[0][:-1] == frame.branch[:-1] and len(earlier[0]) == len(frame.branch)
        sibling = covered and earlier[0][-1][0] is frame.branch[-1][0]
        branch = frame.branch[:-1] if sibling else min(earlier[0], frame.branch, key=len)
        run.written[module, name] = (branch, join(earlier[1], value))
    else:
        run.written[module, name] = (frame.branch, value)
    if not earlier and frame.branch and (stored := attributes_of(run, module).get(name)):
        # `if self.w.device != x.device: self.w = self.w.to(x.device)` settles it for good.
        moves_it = any(
            o.attribute is stored for tensor in tensors_in(value) for o in tensor.freed_from
        )
        if moves_it or _replaces_a_placeholder(frame, stored):
            run.written[module, name] = (frame.branch[:-1], value)
    run.facts.writes.append(Write(frame.site(node), module, name, value))


def _replaces_a_placeholder(frame: Frame, stored: Attribute) -> bool:
    """Recognise a cache that starts as a tensor of no real size. Every replica rebuilds it."""
    tensor = stored.value
    if type(tensor) is not Tensor or tensor.rows not in (0, 1) or tensor.made is None:
        return False
    sizes = getattr(tensor.made.node, "args", [])
    return all(isinstance(size, ast.Constant) for size in sizes) and any(
        isinstance(node, ast.Attribute) and syntax.last_name(node.value) == stored.name
        for node in ast.walk(frame.branch[-1][0])
    )
