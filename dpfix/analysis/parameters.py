"""The values of parameters where a run starts, and so has no caller."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from dpfix.analysis import naming, syntax
from dpfix.analysis.evidence import Subject
from dpfix.analysis.facts import Facts
from dpfix.analysis.frame import Frame, Run
from dpfix.analysis.joins import join_all
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.semantics.names import shared
from dpfix.analysis.values import (
    NUMBER,
    UNKNOWN,
    External,
    Items,
    Lazy,
    Module,
    Place,
    Plain,
    Site,
    Tensor,
    Type,
    Value,
    force,
)

if TYPE_CHECKING:
    from dpfix.analysis.program import Program

_MAX_CALLERS = 6
_SCALAR = re.compile(r"(?:(?:typing\.)?Optional\[)?(int|float|bool|str)\]?(?: \| None)?")
_TENSOR = re.compile(r"(?:torch\.)?(?:Float|Long|Bool)?Tensor")
_MODULES = re.compile(r"(?i)(?:typing\.)?(?:list|sequence|tuple)\[(?:torch\.)?(?:nn\.)?Module\b.*")


def _annotation(function: Function, parameter: ast.arg) -> str:
    return function.file.source.segment(parameter.annotation) if parameter.annotation else ""


def _scalar(function: Function, parameter: ast.arg) -> Plain | None:
    """A parameter that its default or annotation shows to be a number or a string."""
    default = function.defaults.get(parameter.arg)
    constant = syntax.literal(default.operand if isinstance(default, ast.UnaryOp) else default)
    if isinstance(constant, int | float | str):
        return Plain("text" if isinstance(constant, str) else "number")
    if parameter.annotation and (match := _SCALAR.fullmatch(_annotation(function, parameter))):
        return Plain("text" if match[1] == "str" else "number")
    return None


def forward_arguments(function: Function, facts: Facts) -> dict[str, Value]:
    """What a replica is called with: things of unknown kind whose tensors are on its device."""
    names: dict[str, Value] = {}
    for position, parameter in enumerate(function.parameters[1:]):
        name = parameter.arg
        if scalar := _scalar(function, parameter):
            names[name] = scalar
            continue
        subject = facts.arguments[name] = Subject(name, position)
        if _TENSOR.fullmatch(_annotation(function, parameter)) and name not in function.defaults:
            subject.tensor_on.add(())
        names[name] = Tensor(Place.INPUT, subject, (subject,), leading=subject)
    for extra in (function.node.args.vararg, function.node.args.kwarg):
        if extra:
            names[extra.arg] = Tensor(Place.INPUT, Subject(extra.arg))
    return names


def supplied_arguments(program: Program, function: Function) -> dict[str, Value]:
    """What the project's own callers pass, looked up only if it turns out to matter."""
    names: dict[str, Value] = {}
    for parameter in function.parameters:
        name = parameter.arg
        if naming.BATCH_SIZE.match(name):
            names[name] = Plain("number", role="batch size")
        elif naming.COUNT.match(name) and name not in function.defaults:
            names[name] = NUMBER
        else:
            scalar = None if naming.DEVICE.match(name) else _scalar(function, parameter)
            names[name] = (
                scalar
                or _default_factory(program, function, name)
                or _supplied(program, function, parameter)
            )
    for extra in (function.node.args.vararg, function.node.args.kwarg):
        if extra:
            names[extra.arg] = UNKNOWN
    return names


def _default_factory(program: Program, function: Function, name: str) -> Value | None:
    """`norm=nn.BatchNorm2d`: callers pass other layers, but layers all the same."""
    default = function.defaults.get(name)
    if not isinstance(default, ast.Name | ast.Attribute):
        return None
    value = Frame(Run(program, in_replica=False), function.file).eval(default)
    is_torch_layer = (
        type(value) is External and value.name.startswith("torch.nn.") and value.name[9].isupper()
    )
    if is_torch_layer or (type(value) is Type and program.lineage(value.cls).is_module):
        return External("torch.nn.Module")
    return None


def _supplied(program: Program, function: Function, parameter: ast.arg) -> Lazy:
    def compute() -> Value:
        values = [shared(force(call[name])) for call in program.calls_to(function) if name in call]
        if not values:
            default = function.defaults.get(name)
            scope = Frame(Run(program, in_replica=False), function.file)
            values = [shared(scope.eval(default))] if default else []
            values.append(_annotated(function, parameter))
        return join_all(values)

    name = parameter.arg
    return Lazy(name, compute)


def _annotated(function: Function, parameter: ast.arg) -> Value:
    annotation = _annotation(function, parameter)
    site = Site(function.file, function.node, function)
    if _MODULES.fullmatch(annotation):
        return Items("list", [Module(site)])
    return Module(site) if annotation.endswith("nn.Module") else UNKNOWN


def calls_to(program: Program, function: Function) -> list[dict[str, Value]]:
    """The arguments of every call to a function that a run outside the forward path makes."""
    owner = function.owner
    is_constructor = owner is not None and function.name == "__init__"
    found = (
        _constructing_runs(program, owner, 4)
        if owner and is_constructor
        else (
            _run_around(program, file, mention)
            for file, mention in program.each_mention(function.file, function.name)
            if mention.call
        )
    )
    runs = dict.fromkeys(islice(found, _MAX_CALLERS))
    return [call for facts in runs for call in facts.calls.get(function, ())]


def _constructing_runs(program: Program, cls: Class, depth: int) -> Iterator[Facts]:
    for file, mention in program.each_mention(cls.file, cls.name):
        parent = mention.parent
        if isinstance(parent, ast.ClassDef) and mention.node in parent.bases and depth:
            subclass = file.class_at(parent, file.enclosing(mention.parents[:-1]))
            if "__init__" in subclass.methods:
                yield program.setup(subclass.methods["__init__"])
            elif subclass is not cls:
                yield from _constructing_runs(program, subclass, depth - 1)
        elif isinstance(parent, ast.Call) and syntax.last_name(parent.func) not in (
            "super",
            "isinstance",
        ):
            yield _run_around(program, file, mention)


def _run_around(program: Program, file: File, mention: syntax.Mention) -> Facts:
    return program.setup(file.enclosing(mention.parents) or file)
