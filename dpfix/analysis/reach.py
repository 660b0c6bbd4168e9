"""Which classes of other files can bring a file's code onto their forward path."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from dpfix.analysis import syntax
from dpfix.analysis.scopes import Class, File

if TYPE_CHECKING:
    from dpfix.analysis.program import Program
    from dpfix.analysis.runs import Summary

# Code with none of this cannot put a tensor anywhere, whoever calls it.
_PLACES_TENSORS = re.compile(
    r"cuda|(?<!\w\.)(?<!\]\.)\bdevice\b(?!=)|self\.\w*(?i:device)|Tensor\(|numpy|parameters\(\)|pack[_(]"
    r"|\b(?:zeros|ones|empty|full|eye|arange|linspace|tensor|rand\w*|\w+_window)\((?!.*device=)"
)
_HOPS = 3


def outside_classes(program: Program, file: File) -> list[Class]:
    dependents = program.imports.dependents(file.path)
    if not dependents:
        return []
    found: dict[Class, None] = {}
    called, extended = _callable_from_outside(program, file), {cls.name for cls in file.classes}
    for _ in range(_HOPS):
        functions: set[str] = set()
        known = len(found)
        for path in dependents:
            uses = not called.isdisjoint(program.imports.words(path))
            if (uses or not extended.isdisjoint(program.imports.bases(path))) and (
                user := program.file(path)
            ):
                more_functions, classes = _users_in(user, called, extended)
                functions |= {name for name in more_functions if name not in called}
                found.update(dict.fromkeys(classes))
        called, extended = functions, {cls.name for cls in list(found)[known:]}
    return list(found)


def visiting_children(program: Program, file: File, paths: list[Summary]) -> list[Summary]:
    """Children that run the file's code without importing it, as their parent hands it over."""
    queue = [path for path in paths if path.cls.file is not file]
    seen, found = {path.cls for path in paths}, []
    for parent in queue:
        for cls in (child.cls for child in parent.facts.children):
            if cls and cls not in seen and cls.file is not file and (path := program.forward(cls)):
                seen.add(cls)
                queue.append(path)
                if any(function.file is file for function in path.facts.entered):
                    found.append(path)
    return found


def _callable_from_outside(program: Program, file: File) -> set[str]:
    """The definitions about which the file's own forward paths do not tell everything."""
    names = set()
    for cls in file.classes:
        summary = program.forward(cls)
        facts = summary.facts if summary else None
        entered = {
            **(facts.entered if facts else {}),
            **(program.blueprint(cls).facts.entered if facts else {}),
        }
        others = [m for m in cls.methods.values() if m not in entered and m.name != "__init__"]
        strays = facts and (facts.packings or any(origin.meetings for origin in facts.origins))
        if strays or (not facts and _PLACES_TENSORS.search(cls.text)):
            names.add(cls.name)
        else:
            placing = {
                m.name
                for m in others
                if _PLACES_TENSORS.search(m.text) and not m.name.startswith("__")
            }
            # Whoever builds an instance may hand it to the code that calls these.
            names |= placing | ({cls.name} if placing else set())
    functions = [node for node in file.source.tree.body if isinstance(node, ast.FunctionDef)]
    names.update(
        f.name for f in functions if _PLACES_TENSORS.search(syntax.lines_text(file.source, f))
    )
    return names | _users_in(file, names, set())[0]


def _users_in(file: File, called: set[str], extended: set[str]) -> tuple[set[str], list[Class]]:
    """The functions and plain classes that use a name, and the classes that use or extend one."""
    called = called | {alias for alias, name in file.aliases.items() if name in called}
    functions: set[str] = set()
    classes: list[Class] = []
    for node in file.source.tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            words = file.words_in(node)
            uses = not (words.isdisjoint(called) and words.isdisjoint(functions))
            if isinstance(node, ast.FunctionDef):
                functions.update([node.name] if uses else [])
            elif uses or any(syntax.last_name(base) in extended for base in node.bases):
                classes.append(file.class_at(node, None))
                extended = extended | {node.name}
    return functions, classes
