"""The attributes of the project's classes, of their instances and of its Python modules."""

import ast

from dpfix.analysis.domain.conditions import narrowed, value_on
from dpfix.analysis.domain.evidence import Coverage
from dpfix.analysis.domain.joins import join, join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Assignment,
    Attribute,
    Choice,
    Namespace,
    Object,
    Routine,
    Site,
    Type,
    Value,
    is_none,
    options,
    shared,
)
from dpfix.analysis.interpreter.behaviours import (
    ATTRIBUTE,
    SET_ATTRIBUTE,
    get_attribute,
    set_attribute,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.functions import read_property
from dpfix.analysis.interpreter.names import from_outside, module_member
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.project.syntax import Located

ANY_NAME = "*"
"""Stands for every attribute whose name is computed."""


@ATTRIBUTE.of(Namespace)
def _of_namespace(frame: Frame, node: ast.expr, owner: Namespace, name: str) -> Value:
    value = module_member(frame.run, owner.path, name)
    return from_outside(frame, node, name, value, frame.run.program.file(owner.path))


@ATTRIBUTE.of(Type)
def _of_class(frame: Frame, node: ast.expr, owner: Type, name: str) -> Value:
    found = class_attribute(frame, node, owner.cls, None, name)
    return found or (Type(owner.cls, applied=True) if name == "apply" else UNKNOWN)


@ATTRIBUTE.of(Object)
def _of_object(frame: Frame, node: ast.expr, owner: Object, name: str) -> Value:
    attribute = owner.attributes.get(name)
    if attribute is None or is_property(frame, owner.cls, name):
        found = class_attribute(frame, node, owner.cls, owner, name)
        return found or get_attribute(frame, node, UNKNOWN, name)
    if owner.made_by is frame.run:
        return value_on(attribute, frame.branch, frame.run.facts.tests)
    return narrowed(shared(attribute.value), frame.branch, frame.run.facts.tests)


@ATTRIBUTE.of(Choice)
def _of_choice(frame: Frame, node: ast.expr, owner: Choice, name: str) -> Value:
    return ATTRIBUTE.as_one(owner, frame, node, owner, name) or join_all(
        get_attribute(frame, node, option, name) for option in owner.options if not is_none(option)
    )


def is_property(frame: Frame, cls: Class, name: str) -> bool:
    """Tell whether a name is a property, which hides the instance's own attribute."""
    method = frame.run.program.lineage(cls).method(name)
    return method is not None and method.is_property


def class_attribute(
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
            scope = frame.run.program.top_level(ancestor.file)
            scope.names.update((key, Routine(method)) for key, method in ancestor.methods.items())
            scope.execute([statement])
            value = scope.names.get(name, UNKNOWN)
            if type(value) is Routine and receiver and value.function.owner:
                return Routine(value.function, receiver)
            if not frame.run.in_replica:
                return shared(value)
            assignment = Assignment(Site(ancestor.file, statement), value, False, False, 0)
            attribute = Attribute(name, value, assignments=[assignment])
            return frame.run.read_shared(frame, node, attribute)
    return None


@SET_ATTRIBUTE.of(Object)
def _set_on_object(frame: Frame, node: Located, owner: Object, name: str, value: Value) -> None:
    if owner.made_by is frame.run:
        attribute = owner.attributes.setdefault(name, Attribute(name, value, owner.cls))
        record_assignment(frame, node, attribute, value)
    else:
        set_attribute(frame, node, UNKNOWN, name, value)


@SET_ATTRIBUTE.of(Choice)
def _set_on_choice(frame: Frame, node: Located, owner: Choice, name: str, value: Value) -> None:
    if SET_ATTRIBUTE.as_one(owner, frame, node, owner, name, value) is None:
        for option in owner.options:
            set_attribute(frame, node, option, name, value)


def record_assignment(frame: Frame, node: Located, attribute: Attribute, value: Value) -> None:
    run = frame.run
    attribute.value = _after_assignment(frame, attribute, value)
    run.assignments += 1
    attribute.assignments.append(
        Assignment(frame.site(node), value, run.initialised, run.late, run.assignments)
    )
    if not run.late:
        attribute.assigned_on.add(frame.branch)


def _after_assignment(frame: Frame, attribute: Attribute, value: Value) -> Value:
    """Join a value with those of the earlier assignments that it does not overwrite."""
    earlier, branch = attribute.assignments, frame.branch
    if not earlier:
        return value
    if frame.run.late:
        is_unset = all(map(is_none, options(attribute.value)))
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
