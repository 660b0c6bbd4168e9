"""Which classes of other files can bring a file's code onto their forward path."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from dpfix.analysis import syntax
from dpfix.analysis.scopes import Class, File

if TYPE_CHECKING:
    from dpfix.analysis.program import Program

# Code with none of this cannot put a tensor anywhere, whoever calls it.
_PLACES_TENSORS = re.compile(
    r"cuda|(?<!\w\.)(?<!\]\.)\bdevice\b(?!=)|self\.\w*(?i:device)|Tensor\(|numpy|parameters\(\)|pack_"
    r"|\b(?:zeros|ones|empty|full|eye|arange|linspace|tensor|rand\w*|\w+_window)\((?!.*device=)"
)
_BASES = re.compile(r"class \w+\(([^)]*)\)")
_WORD = re.compile(r"\w+")
_HOPS = 3


def outside_classes(program: Program, file: File) -> list[Class]:
    if not program.imports.dependents(file.path):
        return []
    found: dict[Class, None] = {}
    seeds = [(file, _callable_from_outside(program, file), {cls.name for cls in file.classes})]
    for _ in range(_HOPS):
        fresh = []
        for origin, called, extended in seeds:
            for path in program.imports.dependents(origin.path):
                words, bases = program.remember(("words", path), lambda: _words(program.text(path)))  # noqa: B023
                if (not called.isdisjoint(words) or not extended.isdisjoint(bases)) and (
                    user := program.file(path)
                ):
                    functions, classes = _users_in(user, called, extended)
                    classes = [cls for cls in classes if cls not in found]
                    found.update(dict.fromkeys(classes))
                    if user is not file and (functions or classes):
                        fresh.append((user, functions, {cls.name for cls in classes}))
        seeds = fresh
    return [cls for cls in found if cls.file is not file]


def _words(text: str) -> tuple[frozenset[str], frozenset[str]]:
    return frozenset(_WORD.findall(text)), frozenset(_WORD.findall(" ".join(_BASES.findall(text))))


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
        if facts and (facts.packings or any(origin.meetings for origin in facts.origins)):
            names.add(cls.name)
        elif not facts and _PLACES_TENSORS.search(cls.text):
            names.add(cls.name)
        else:
            names.update(
                m.name
                for m in others
                if _PLACES_TENSORS.search(m.text) and not m.name.startswith("__")
            )
    functions = [node for node in file.source.tree.body if isinstance(node, ast.FunctionDef)]
    names.update(
        f.name for f in functions if _PLACES_TENSORS.search(syntax.lines_text(file.source, f))
    )
    return names | _users_in(file, names, set())[0]


def _users_in(file: File, called: set[str], extended: set[str]) -> tuple[set[str], list[Class]]:
    """The functions and plain classes that use a name, and the classes that use or extend one."""
    called = called | {
        binding.alias.asname
        for bindings in file.bindings.values()
        for binding in bindings
        if binding.alias and binding.alias.asname and binding.alias.name in called
    }
    functions: set[str] = set()
    classes: list[Class] = []
    for node in file.source.tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            uses = not file.words_in(node).isdisjoint(called) or not file.words_in(node).isdisjoint(
                functions
            )
            if isinstance(node, ast.FunctionDef):
                functions.update([node.name] if uses else [])
            elif uses or any(syntax.last_name(base) in extended for base in node.bases):
                classes.append(file.class_at(node, None))
                extended = extended | {node.name}
    return functions, classes
