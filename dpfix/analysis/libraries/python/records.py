"""Named tuples, dataclasses and namespaces, whose constructors only store what they are given."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Assignment,
    Attribute,
    Items,
    Object,
    Plain,
    Routine,
    Site,
    Value,
    constant_of,
)
from dpfix.analysis.interpreter.behaviours import CALL
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.functions import call_routine
from dpfix.analysis.libraries.registry import models
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class


@dataclass(slots=True, eq=False)
class TupleClass(Value):
    fields: list[str]


@models("collections.namedtuple", signature="typename field_names")
def _define(frame: Frame, call: Event) -> Value | None:
    given = call["field_names"]
    names = [constant_of(name) for name in (given.members if type(given) is Items else [given])]
    if not all(isinstance(name, str) for name in names) or not getattr(given, "exact", True):
        return None
    return TupleClass(" ".join(map(str, names)).replace(",", " ").split())


@CALL.of(TupleClass)
def _make_tuple(frame: Frame, cls: TupleClass, arguments: Arguments) -> Value:
    given = _by_field(cls.fields, arguments)
    members = [given.get(name, UNKNOWN) for name in cls.fields]
    return Items("tuple", members, True, [Plain("text", name) for name in cls.fields])


def construct_record(frame: Frame, cls: Class, arguments: Arguments) -> Value | None:
    """Build an instance of a `NamedTuple` or a dataclass. Return None for any other class."""
    lineage = frame.run.program.lineage(cls)
    is_a_tuple = "typing.NamedTuple" in lineage.external and not cls.methods
    decorators = (getattr(node, "func", node) for node in cls.node.decorator_list)
    is_a_dataclass = "dataclasses.dataclass" in map(cls.file.dotted, decorators)
    if not (is_a_tuple or (is_a_dataclass and not lineage.external)) or lineage.method("__init__"):
        return None
    declarations = {
        syntax.last_name(node.target): Site(ancestor.file, node)
        for ancestor in reversed(lineage.classes)
        for node in ancestor.node.body
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in syntax.identifiers(node.annotation)
    }
    if is_a_tuple:
        return _make_tuple(frame, TupleClass(list(declarations)), arguments)
    instance = Object(cls, frame.site(arguments.node), frame.run)
    for name, value in _by_field(list(declarations), arguments).items():
        if site := declarations.get(name):
            step = Assignment(site, value, True, False, 0)
            instance.attributes[name] = Attribute(name, value, cls, [step])
    if finish := lineage.method("__post_init__"):
        call_routine(frame, Routine(finish, instance), Arguments(arguments.node, [], {}))
    return instance


def _by_field(fields: list[str], arguments: Arguments) -> dict[str, Value]:
    given = dict(zip(fields, arguments.positional, strict=False)) | arguments.named
    return {name: value for name, (_, value) in given.items()}
