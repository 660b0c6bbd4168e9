"""Where a project uses DataParallel, and on which of its classes."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dpfix.analysis import syntax
from dpfix.analysis.facts import Facts, WrappedCall
from dpfix.analysis.program import Program
from dpfix.analysis.runs import Summary
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.values import Items, Module, Value, Wrapper, forced_leaves

_WRAPS = re.compile(r"DataParallel(?<!DistributedDataParallel)\b|data_parallel\(|parallel_apply\(")


@dataclass(slots=True)
class Wrapping:
    scripts: list[Facts] = field(default_factory=list)
    outermost: dict[Class, list[Wrapper]] = field(default_factory=dict)
    """The classes that receive a wrapper's calls."""
    replicated: dict[Class, Wrapper] = field(default_factory=dict)
    """Those, and the classes of their children."""


def wrapping(program: Program, file: File) -> Wrapping:
    """What a file and the files that depend on it do with DataParallel."""
    return program.remember(("wrapping", file), lambda: _survey(program, file), Wrapping())


def _survey(program: Program, file: File) -> Wrapping:
    result = Wrapping(_scripts(program, file))
    for wrapper in (wrapper for facts in result.scripts for wrapper in facts.wraps):
        for module in forced_leaves(wrapper.inner):
            if type(module) is Module and module.cls:
                result.outermost.setdefault(module.cls, []).append(wrapper)
        for value in contents(program, wrapper.inner):
            if type(value) is Module and value.cls:
                result.replicated.setdefault(value.cls, wrapper)
    return result


def contents(program: Program, value: Value) -> Iterator[Module | Wrapper]:
    """The modules and wrappers in a model, at any depth."""
    queue, seen = [value], set[object]()
    for item in queue:
        for leaf in forced_leaves(item):
            if leaf in seen or not isinstance(leaf, Module | Wrapper):
                continue
            seen.add(leaf)
            yield leaf
            if isinstance(leaf, Wrapper):
                queue.append(leaf.inner)
                continue
            queue += [leaf.children or Items("list", []), *leaf.wrapped_parts]
            if leaf.cls and leaf.cls not in seen:
                seen.add(leaf.cls)
                built = program.blueprint(leaf.cls).module
                queue.append(built.children or Items("list", []))
                queue += [
                    a.value
                    for name, a in (built.attributes or {}).items()
                    if _is_called(program, leaf.cls, name, a.value)
                ]


def _is_called(program: Program, cls: Class, name: str, value: Value) -> bool:
    """Spares the search for callers where a constructor argument is plainly no module."""
    if isinstance(value, Module | Wrapper | Items):
        return True
    return any(f"self.{name}(" in ancestor.text for ancestor in program.lineage(cls).classes)


def _scripts(program: Program, file: File) -> list[Facts]:
    scripts: dict[Facts, None] = {}
    for path in (file.path, *program.imports.dependents(file.path)):
        scripts.update(dict.fromkeys(_script_runs(program, path)))
    return list(scripts)


def _script_runs(program: Program, path: Path) -> list[Facts]:
    def find() -> list[Facts]:
        near = (path, *sorted(program.imports.imported_by(path)))
        helpers = [f for p in near if _mentions_wrapper(program, p) and (f := program.file(p))]
        script = program.file(path) if helpers else None
        return _runs_of(program, script, helpers) if script else []

    return program.remember(("scripts", path), find, [])


def _mentions_wrapper(program: Program, path: Path) -> bool:
    return program.remember(("wraps", path), lambda: bool(_WRAPS.search(program.text(path))))


def _runs_of(program: Program, script: File, helpers: list[File]) -> list[Facts]:
    """Runs the script's top level, then what it did not reach of the code that may wrap."""
    names = {"DataParallel", "data_parallel", "parallel_apply"}
    for file in [*helpers, script, script]:
        for statement in file.source.tree.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef) and _uses(
                file, statement, names
            ):
                names.add(statement.name)
            elif isinstance(statement, ast.ImportFrom):
                names.update(a.asname for a in statement.names if a.asname and a.name in names)
    runs = [program.setup(script, is_script=True)]
    starts: list[Function] = []
    for statement in reversed(script.source.tree.body):
        if isinstance(statement, ast.FunctionDef) and statement.name in names:
            starts.append(script.function_at(statement, None, None))
        elif isinstance(statement, ast.ClassDef) and statement.name in names:
            cls = script.class_at(statement, None)
            is_module = program.lineage(cls).is_module
            starts += [
                m for m in cls.methods.values() if not is_module or _uses(script, m.node, names)
            ]
    for function in starts:
        if not any(function in facts.entered for facts in runs):
            runs.append(program.setup(function, is_script=True))
    return runs


def _uses(file: File, node: syntax.Located, names: set[str]) -> bool:
    text = syntax.lines_text(file.source, node)
    return any(name in text and re.search(rf"\b{name}\b", text) for name in names)


def split_dim(wrapper: Wrapper) -> object:
    assert isinstance(wrapper.site.node, ast.Call)
    is_hidden = any(keyword.arg is None for keyword in wrapper.site.node.keywords)
    return syntax.literal(syntax.argument(wrapper.site.node, 3, "dim"), ... if is_hidden else 0)


def uses_one_gpu(wrapper: Wrapper) -> bool:
    ids = wrapper.device_ids[1] if wrapper.device_ids else None
    return type(ids) is Items and ids.exact and len(ids.members) == 1


def called_paths(program: Program, call: WrappedCall) -> list[Summary]:
    classes = (m.cls for m in forced_leaves(call.wrapper.inner) if type(m) is Module and m.cls)
    return [summary for cls in classes if (summary := program.forward(cls))]


def named_arguments(call: WrappedCall, summary: Summary) -> Iterator[tuple[str, ast.expr, Value]]:
    """A call's arguments, by the names that forward gives them."""
    parameters = [parameter.arg for parameter in summary.entry.positional[1:]]
    for key, node, value in call.arguments:
        if isinstance(key, str) or key < len(parameters):
            yield key if isinstance(key, str) else parameters[key], node, value
