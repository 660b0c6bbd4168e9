"""Assigning attributes."""

import ast
from dataclasses import replace

from dpfix.analysis import syntax, torch_api
from dpfix.analysis.evidence import Coverage
from dpfix.analysis.facts import Write
from dpfix.analysis.frame import Frame
from dpfix.analysis.joins import join, join_all
from dpfix.analysis.semantics.attributes import ANY_NAME, attributes_of
from dpfix.analysis.semantics.layers import register
from dpfix.analysis.semantics.mixing import opaque
from dpfix.analysis.values import (
    UNKNOWN,
    Assignment,
    Attribute,
    Items,
    Module,
    Object,
    Partial,
    Place,
    Plain,
    Routine,
    Tensor,
    Value,
    Wrapper,
    options,
    tensors_in,
)


def set_attribute(
    frame: Frame,
    node: syntax.Located,
    owner: Value,
    name: str,
    value: Value,
    *,
    registers: bool = False,
) -> None:
    run = frame.run
    for target in options(owner):
        if type(target) is Module and run.in_replica:
            _write_in_replica(frame, node, target, name, value)
        elif isinstance(target, Module | Object) and target.made_by is run:
            if target.attributes is not None:
                _assign(frame, node, target, name, value, registers)
            elif type(target) is Module:
                _change_from_outside(frame, node, target, name, value)
        elif type(target) is Wrapper and name not in torch_api.WRAPPER_ATTRIBUTES:
            run.facts.wrapper_writes.append((frame.site(node), owner, name))
        elif type(target) is Tensor and not run.in_replica:
            _set_tensor_attribute(frame, target, name, value)
        elif target is UNKNOWN and name == "forward" and type(value) is Partial:
            run.facts.patches.append((frame.site(node), None))
        elif name == "data" and _stores_input_in_a_weight(node, target, value):
            run.facts.buffer_stores.append(frame.site(node))
        elif (
            run.in_replica
            and isinstance(node, ast.stmt)
            and isinstance(source := getattr(node, "value", None), ast.expr)
        ):
            opaque(frame, [(source, value)])


def _stores_input_in_a_weight(node: syntax.Located, target: Value, value: Value) -> bool:
    """`self.bias.data = -x.mean(0)` rebinds only the replica's view of the Parameter."""
    stored = node.targets[0] if isinstance(node, ast.Assign) else None
    weight = stored.value if isinstance(stored, ast.Attribute) else None
    return (
        isinstance(weight, ast.Attribute)
        and type(target) is Tensor
        and target.place is Place.MODEL
        and target.tag != "buffer"
        and any(tensor.roots for tensor in tensors_in(value))
    )


def _change_from_outside(
    frame: Frame, node: syntax.Located, module: Module, name: str, value: Value
) -> None:
    if name == "forward" and isinstance(value, Routine | Partial):
        frame.run.facts.patches.append((frame.site(node), module))
    elif type(value) is Wrapper:
        module.wrapped_parts.append(value)
    elif type(value) is Module and value.weight and module.placed and not value.placed:
        if "device" not in frame.file.source.segment(node):
            module.added_after_move = frame.site(node)


def _write_in_replica(
    frame: Frame, node: syntax.Located, module: Module, name: str, value: Value
) -> None:
    run = frame.run
    earlier = run.written.get((module, name))
    if earlier and earlier[0][: len(frame.branch)] != frame.branch:
        covered = earlier[0][:-1] == frame.branch[:-1] and len(earlier[0]) == len(frame.branch)
        sibling = covered and earlier[0][-1][0] is frame.branch[-1][0]
        branch = frame.branch[:-1] if sibling else min(earlier[0], frame.branch, key=len)
        run.written[module, name] = (branch, join(earlier[1], value))
    else:
        run.written[module, name] = (frame.branch, value)
    if not earlier and frame.branch and (stored := attributes_of(run, module).get(name)):
        # `if self.w.device != x.device: self.w = self.w.to(x.device)` settles it for good.
        moves_it = any(o.attribute is stored for tensor in tensors_in(value) for o in tensor.left)
        if moves_it or _replaces_a_placeholder(frame, stored):
            run.written[module, name] = (frame.branch[:-1], value)
    run.facts.writes.append(Write(frame.site(node), module, name, value))


def _replaces_a_placeholder(frame: Frame, stored: Attribute) -> bool:
    """A cache that starts as a tensor of no real size is rebuilt by every replica."""
    is_tiny = type(stored.value) is Tensor and stored.value.leading in (0, 1) and stored.value.made
    test = ast.unparse(frame.branch[-1][0]) if is_tiny else ""
    made = getattr(getattr(stored.value, "made", None), "node", None)
    sizes = made.args if isinstance(made, ast.Call) else []
    return f".{stored.name}." in test and all(isinstance(size, ast.Constant) for size in sizes)


def _assign(
    frame: Frame,
    node: syntax.Located,
    owner: Module | Object,
    name: str,
    value: Value,
    registers: bool,
) -> None:
    run = frame.run
    assert owner.attributes is not None
    attribute = owner.attributes.setdefault(name, Attribute(name, value, owner.cls))
    if registers and name != ANY_NAME:
        attribute.registered_on.add(frame.branch)
    if type(value) is Tensor and value.tag != "parameter":
        if registers or attribute.registered_on.covers(frame.branch):
            value = replace(value, tag="buffer")
        elif (
            value.tag == "buffer"
            and not registers
            and "Buffer(" not in frame.file.source.segment(node)
        ):
            value = replace(value, tag="")
    attribute.value = _after_assignment(frame, attribute, value)
    run.assignments += 1
    attribute.assignments.append(
        Assignment(frame.site(node), value, run.initialised, run.late, run.assignments)
    )
    if not run.late:
        attribute.assigned_on.add(frame.branch)
    if type(owner) is Module:
        tags = {tensor.tag for tensor in options(attribute.value) if type(tensor) is Tensor}
        is_weight = bool(tags or attribute.registered_on) and tags <= {"parameter", "buffer"}
        attribute.registered = is_weight and name != ANY_NAME
        if type(value) is not Items:
            register(frame, value, direct=True)


def _after_assignment(frame: Frame, attribute: Attribute, value: Value) -> Value:
    """The value joined with those of the earlier assignments that it does not overwrite."""
    earlier, branch = attribute.assignments, frame.branch
    if not earlier:
        return value
    if frame.run.late:
        is_unset = all(type(v) is Plain and v.kind == "none" for v in options(attribute.value))
        return join(attribute.value, value) if is_unset else attribute.value
    if attribute.name == ANY_NAME:
        return join(attribute.value, value)
    live = Coverage()
    live.add(branch)
    values = [value]
    for assignment in reversed(earlier):
        if not live.covers(assignment.site.branch):
            values.append(assignment.value)
            live.add(assignment.site.branch)
    return join_all(reversed(values))


def _set_tensor_attribute(frame: Frame, tensor: Tensor, name: str, value: Value) -> None:
    if name == "requires_grad" and getattr(value, "constant", ...) is not False:
        tensor.tag = tensor.tag or "trainable"
    elif tensor.made and name in ("requires_grad", "data", "weight"):
        marks = frame.run.facts.frozen if name == "requires_grad" else frame.run.facts.preset
        marks.append(tensor.made)
