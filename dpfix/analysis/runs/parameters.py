"""The values of parameters where a run starts, and so has no caller."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.evidence import Subject
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Axis,
    Choice,
    External,
    Items,
    Lazy,
    Module,
    Place,
    Plain,
    Role,
    Site,
    Tensor,
    Type,
    Value,
    Wrapper,
    force,
    forced_leaves,
    shared,
)
from dpfix.analysis.interpreter.frame import Analysis, Names
from dpfix.analysis.libraries.modules.layers import is_layer_class
from dpfix.analysis.libraries.python.unknowns import or_guessed
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.runs.quick_run import QuickRun

MAX_CALLERS = 6
"""What further callers pass is unknown, which makes no fix safe."""
_SEQUENCES = {"list", "List", "Sequence", "tuple", "Tuple"}
_TAKE_ANY_KIND = ("isinstance", "type", "is_tensor", "hasattr", "zip", "enumerate")
_TENSORS = {"Tensor", "FloatTensor", "LongTensor", "BoolTensor"}


def _declared_types(annotation: ast.expr | None) -> set[str]:
    """Return the alternatives in an annotation, apart from None."""
    if isinstance(annotation, ast.BinOp):
        return _declared_types(annotation.left) | _declared_types(annotation.right)
    if isinstance(annotation, ast.Subscript) and syntax.last_name(annotation.value) == "Optional":
        return _declared_types(annotation.slice)
    return set() if syntax.literal(annotation) is None else {syntax.last_name(annotation)}


def _scalar(function: Function, parameter: ast.arg) -> Plain | None:
    """Return a number or a string, if a parameter's default or annotation shows it to be one."""
    default = function.defaults.get(parameter.arg)
    if default is None and parameter.annotation is None:
        return None
    constant = syntax.literal(default.operand if isinstance(default, ast.UnaryOp) else default)
    if type(constant) in (bool, int, float, str):
        return Plain("text" if isinstance(constant, str) else "number")
    declared = _declared_types(parameter.annotation)
    if len(declared) == 1 and declared <= {"int", "float", "bool", "str"}:
        return Plain("text" if "str" in declared else "number")
    return None


def _may_belie_its_annotation(function: Function, name: str) -> bool:
    """Tell whether a function tests a parameter's kind or loops over it, so takes non-tensors."""
    for use in function.mentions(name):
        callee = syntax.last_name(getattr(use.parent, "func", None))
        operators = getattr(use.parent, "ops", ())
        is_compared = any(isinstance(op, ast.Is | ast.IsNot) for op in operators)
        if is_compared or callee in _TAKE_ANY_KIND or use.node is getattr(use.parent, "iter", None):
            return True
    return False


def forward_arguments(function: Function, facts: Facts) -> dict[str, Value]:
    """Make a replica's arguments: values of unknown kind whose tensors are on its device."""
    names: dict[str, Value] = {}
    for position, parameter in enumerate(function.parameters[1:]):
        name = parameter.arg
        if scalar := _scalar(function, parameter):
            names[name] = scalar
            continue
        subject = facts.arguments[name] = Subject(name, position, from_caller=True)
        if syntax.last_name(parameter.annotation) in _TENSORS and name not in function.defaults:
            if not _may_belie_its_annotation(function, name):
                subject.tensor_on.add(())
        names[name] = Tensor(Place.INPUT, subject, (subject,), axis=Axis(subject, 0))
    for extra in (function.node.args.vararg, function.node.args.kwarg):
        if extra:
            names[extra.arg] = Tensor(Place.INPUT, Subject(extra.arg))
    return names


def supplied_arguments(program: Analysis, function: Function) -> Names:
    """Return what the project's callers pass, to be looked up only if it turns out to matter."""
    names: Names = {}
    for parameter in function.parameters:
        name = parameter.arg
        supplied = Lazy(name, partial(_supplied, program, function, parameter))
        scalar = None if hints.looks_like_device(name) else _scalar(function, parameter)
        if scalar:
            role: Role = "batch size" if hints.looks_like_batch_size(name) else ""
            names[name] = Plain(scalar.kind, role=role, source=supplied)
        else:
            names[name] = _default_factory(program, function, name) or supplied
    for extra in (function.node.args.vararg, function.node.args.kwarg):
        if extra:
            names[extra.arg] = Lazy(extra.arg, partial(_supplied, program, function, extra))
    return names


def _default_factory(program: Analysis, function: Function, name: str) -> Value | None:
    """Return "some layer class" for `norm=nn.BatchNorm2d`, as callers pass other layers."""
    default = function.defaults.get(name)
    if default is None or not isinstance(default, ast.Name | ast.Attribute):
        return None
    value = program.top_level(function.file).eval(default)
    if is_layer_class(value) or (type(value) is Type and program.lineage(value.cls).is_module):
        return External("torch.nn.Module")
    return None


def _supplied(program: Analysis, function: Function, parameter: ast.arg) -> Value:
    name = parameter.arg
    callers = program.remember(("callers", function), partial(_callers, program, function))
    values = [
        value
        for start in callers[:MAX_CALLERS]
        for value in _passed(program, start, function, name)
    ]
    is_crowded = program.imports.is_crowded(function.file.path)
    if values and (len(callers) > MAX_CALLERS or is_crowded):
        values.append(UNKNOWN)
    if not values:
        default = function.defaults.get(name)
        values = [shared(program.top_level(function.file).eval(default))] if default else []
        values.append(_annotated(function, parameter.annotation))
    return or_guessed(join_all(values), name)


def _passed(
    program: Analysis, caller: Function | File, function: Function, name: str
) -> list[Value]:
    def within(facts: Facts) -> list[Value]:
        calls = tuple(facts.calls.get(function, ()))
        return [shared(_looked_up(call[name])) for call in calls if name in call]

    values = within(program.quick_setup(caller))
    return within(program.setup(caller)) if any(map(_is_unfinished, values)) else values


def _is_unfinished(value: Value) -> bool:
    """Tell whether a call that was put off may have frozen, moved or changed something in it."""
    return any(
        type(leaf) is Wrapper or type(getattr(leaf, "made_by", None)) is QuickRun
        for leaf in forced_leaves(value)
    )


def _looked_up(value: Value) -> Value:
    """Force a value and its sources. A class that copies itself would else be its own source."""
    value = force(value)
    if type(value) is Plain and value.source and value.kind in ("number", "text"):
        return replace(value, source=_looked_up(value.source))
    if type(value) is Choice and any(type(v) is Plain and v.source for v in value.options):
        return Choice(tuple(map(_looked_up, value.options)))
    return value


def _annotated(function: Function, annotation: ast.expr | None) -> Value:
    module = Module(Site(function.file, function.node, function))
    if isinstance(annotation, ast.Subscript) and syntax.last_name(annotation.value) in _SEQUENCES:
        member = getattr(annotation.slice, "elts", [annotation.slice])[:1]
        return Items("list", [module]) if "Module" in map(syntax.last_name, member) else UNKNOWN
    return (
        module if annotation and function.file.dotted(annotation) == "torch.nn.Module" else UNKNOWN
    )


def _callers(program: Analysis, function: Function) -> list[Function | File]:
    """Find the code that may call a function, up to the first that is one too many."""
    if function.owner and function.name == "__init__":
        found = _constructing(program, function.owner, 4)
    else:
        uses = _uses(program, function.file, function.name)
        found = (file.enclosing(use.parents) or file for file, use in uses if use.call)
    callers: dict[Function | File, None] = {}
    for caller in found:
        callers[caller] = None
        if len(callers) > MAX_CALLERS:
            break
    return list(callers)


def _uses(program: Analysis, file: File, name: str) -> Iterator[tuple[File, syntax.Mention]]:
    """Find a name's uses. In a crowd only the file's own count, or the search would never end."""
    if program.imports.is_crowded(file.path):
        return ((file, mention) for mention in file.references(name))
    return program.references(file, name)


def _constructing(program: Analysis, cls: Class, depth: int) -> Iterator[Function | File]:
    for file, mention in _uses(program, cls.file, cls.name):
        parent = mention.parent
        if isinstance(parent, ast.ClassDef) and mention.node in parent.bases and depth:
            subclass = file.class_at(parent, file.enclosing(mention.parents[:-1]))
            if "__init__" in subclass.methods:
                yield subclass.methods["__init__"]
            elif subclass is not cls:
                yield from _constructing(program, subclass, depth - 1)
        elif isinstance(parent, ast.Call):
            if syntax.last_name(parent.func) not in ("super", "isinstance"):
                yield file.enclosing(mention.parents) or file
