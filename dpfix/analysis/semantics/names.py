"""Resolves names: locals, closures, globals and imports."""

import ast
from pathlib import Path

from dpfix.analysis import naming, torch_api
from dpfix.analysis.frame import Frame, Run
from dpfix.analysis.joins import join
from dpfix.analysis.scopes import Binding, File
from dpfix.analysis.semantics.holding import read_stored
from dpfix.analysis.values import (
    DTYPE,
    NUMBER,
    UNKNOWN,
    Assignment,
    Attribute,
    External,
    Items,
    Lazy,
    Namespace,
    Plain,
    Routine,
    Site,
    Type,
    Value,
)

_DECLARED = {External, Type, Routine, Namespace}


def look_up(frame: Frame, node: ast.Name) -> Value:
    """A name that is not one of the frame's own."""
    name, run, scope = node.id, frame.run, frame.closure
    while scope:
        if name in scope.names:
            value = scope.names[name]
            is_own = scope.run is run or name == "self"
            return value if is_own else from_outside(frame, node, name, value, None)
        scope = scope.closure
    outer = frame.function and frame.function.outer
    while outer and not frame.closure:
        if name in outer.local_names:
            value = run.program.setup(outer).names.get(name, UNKNOWN)
            return from_outside(frame, node, name, value, None)
        outer = outer.outer
    if run.top and run.top.file is frame.file and name in run.top.names:
        return run.top.names[name]
    value = frame.file.values.get(name) or global_value(run, frame.file, name)
    return from_outside(frame, node, name, value, frame.file)


def from_outside(frame: Frame, node: ast.expr, name: str, value: Value, file: File | None) -> Value:
    """A global or enclosing variable, which every replica shares."""
    if type(value) in _DECLARED and not (type(value) is External and value.may_be_a_device):
        return value
    if not frame.run.in_replica:
        return shared(value)
    attribute = Attribute(name, value)
    for binding in file.bindings.get(name, []) if file else []:
        assert file
        site = Site(file, binding.statement)
        attribute.assignments.append(Assignment(site, value, True, False, 0))
    return read_stored(frame, node, attribute, replicated=False)


def shared(value: Value) -> Value:
    """A value of another run's, safe to change and to branch on."""
    if type(value) is Items:
        return Items(value.kind, list(value.members), value.exact, list(value.keys))
    if type(value) is Plain and value.kind == "none":
        return Plain("none")
    return value


def global_value(run: Run, file: File, name: str, before: int | None = None) -> Value:
    """The value of a top-level name, once the file has run or just `before` a line."""
    bindings = file.bindings.get(name, [])
    if before is not None and bindings and bindings[-1].statement.lineno >= before:
        earlier = [binding for binding in bindings if binding.statement.lineno < before]
        return _evaluate(run, file, name, earlier)
    if name not in file.values:
        file.values[name] = UNKNOWN
        file.values[name] = _evaluate(run, file, name, bindings)
    return file.values[name]


def _evaluate(run: Run, file: File, name: str, bindings: list[Binding]) -> Value:
    if not bindings:
        return _unbound(run, file, name)
    later_stars = [s for s in file.star_imports if s.lineno > bindings[-1].statement.lineno]
    if (
        later_stars
        and (starred := _from_stars(run, file, name, later_stars))
        and type(starred) in (Type, Routine)
    ):
        return starred
    last = max((i for i, binding in enumerate(bindings) if not binding.conditional), default=0)
    value: Value | None = None
    for binding in bindings[last:][-6:]:
        bound = _bound_value(run, file, name, binding)
        if binding.alias or isinstance(bound, Type | Routine):
            value = bound
        elif not isinstance(value, Type | Namespace):
            value = bound if value is None else join(value, bound)
    return value or UNKNOWN


def _bound_value(run: Run, file: File, name: str, binding: Binding) -> Value:
    statement = binding.statement
    if binding.alias and isinstance(statement, ast.Import | ast.ImportFrom):
        return imported(run, file, statement, binding.alias)
    if isinstance(statement, ast.ClassDef):
        return Type(file.class_at(statement, None))
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return Routine(file.function_at(statement, None, None))
    assert isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
    if file.source.segment(statement.value) == "sys.modules[__name__]":
        return Namespace(file.path)
    frame = Frame(Run(run.program, in_replica=False), file)
    if any(isinstance(n, ast.Name) and n.id == name for n in ast.walk(statement.value)):
        frame.names[name] = global_value(run, file, name, before=statement.lineno)
    frame.execute([statement])
    return frame.names.get(name, UNKNOWN)


def _from_stars(run: Run, file: File, name: str, stars: list[ast.ImportFrom]) -> Value | None:
    for statement in reversed(stars):
        path = run.program.imports.resolve(file.path, statement.module or "", statement.level)
        if path and (origin := run.program.file(path)):
            value = global_value(run, origin, name)
            if value is not UNKNOWN and not getattr(value, "name", "").startswith("builtins."):
                return value
        elif statement.module == "torch.nn" and name[0].isupper() and name != "F":
            return external(f"torch.nn.{name}")
    return None


def _unbound(run: Run, file: File, name: str) -> Value:
    if starred := _from_stars(run, file, name, file.star_imports):
        return starred
    if naming.DEVICE.match(name):
        return Lazy(name, lambda: run.program.assigned_globally(file, name))
    return External(torch_api.CONVENTIONAL_NAMES.get(name) or f"builtins.{name}")


def imported(
    run: Run, file: File, statement: ast.Import | ast.ImportFrom, alias: ast.alias
) -> Value:
    resolve = run.program.imports.resolve
    if isinstance(statement, ast.Import):
        name = alias.name if alias.asname else alias.name.partition(".")[0]
        path = resolve(file.path, name)
        return Namespace(path) if path else external(name)
    module = statement.module or ""
    if path := resolve(file.path, module, statement.level):
        submodule = run.program.imports.member(path, alias.name) if path == file.path else None
        return Namespace(submodule) if submodule else member(run, path, alias.name)
    return external(f"{module}.{alias.name}")


def member(run: Run, path: Path, name: str) -> Value:
    """`module.name`, for a module of the project."""
    file = run.program.file(path)
    submodule = run.program.imports.member(path, name)
    if file and (name in file.bindings or not submodule):
        value = global_value(run, file, name)
        if value is not UNKNOWN and not (
            type(value) is External and value.name.startswith("builtins.")
        ):
            return value
    return Namespace(submodule) if submodule else UNKNOWN


_EXTERNALS: dict[str, Value] = {}


def external(name: str) -> Value:
    if name not in _EXTERNALS:
        package, _, last = name.rpartition(".")
        if package == "torch" and last in torch_api.DTYPES:
            _EXTERNALS[name] = DTYPE
        elif package in ("torch", "math", "numpy") and last in torch_api.CONSTANTS:
            _EXTERNALS[name] = NUMBER
        else:
            _EXTERNALS[name] = External(
                torch_api.canonical(name), package != "torch" and bool(naming.DEVICE.match(last))
            )
    return _EXTERNALS[name]
