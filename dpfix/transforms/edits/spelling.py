"""Spells torch's names, and strings, the way the file does."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.project.packages import canonical
from dpfix.analysis.project.scopes import Binding, File
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite


def spell(site: Site, dotted: str) -> tuple[str, list[Edit]]:
    """Return the code that names a part of torch at `site`, and any import that it needs."""
    file = site.file
    taken: set[str] = set()
    function = site.function
    while function:
        taken |= function.local_names
        function = function.outer
    prefixes = {target: name for name, target in _imported(file, site).items() if name not in taken}
    parts = dotted.split(".")
    for length in range(len(parts), 0, -1):
        if name := prefixes.get(".".join(parts[:length])):
            return ".".join([name, *parts[length:]]), []
    if "torch" not in taken and "torch" not in file.bindings:
        return dotted, add_import(file, "import torch")
    return ".".join(["torch_", *parts[1:]]), add_import(file, "import torch as torch_")


def _imported(file: File, site: Site) -> dict[str, str]:
    """Map the top-level names that certainly mean a part of torch to their dotted names."""
    found = {}
    for name, bindings in file.bindings.items():
        targets = {_import_target(name, binding) for binding in bindings}
        is_early = site.function or bindings[0].statement.lineno < site.node.lineno
        if len(targets) == 1 and is_early and (target := targets.pop()).startswith("torch"):
            found[name] = canonical(target)
    return found


def _import_target(name: str, binding: Binding) -> str:
    match binding.statement, binding.alias:
        case ast.ImportFrom(module, level=0), ast.alias(imported):
            return f"{module}.{imported}"
        case ast.Import(), ast.alias(imported, asname):
            return imported if asname else name
    return ""


def standard_import(site: Site, name: str) -> list[Edit] | None:
    """Import a module such as `os` for a site, if need be. Return None if its name is taken."""
    bindings = site.file.bindings.get(name, [])
    if site.function and name in site.function.local_names:
        return None
    if not all(b.alias and b.statement.lineno < site.node.lineno for b in bindings):
        return None
    return [] if bindings else add_import(site.file, f"import {name}")


def add_import(file: File, line: str) -> list[Edit]:
    """Add an import after the file's docstring and its first run of imports."""
    body, source = file.source.tree.body, file.source
    has_docstring = ast.get_docstring(source.tree, clean=False) is not None
    last = body[0] if has_docstring else None
    for statement in body[has_docstring:]:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            break
        last = statement
    if last is not None:
        return rewrite.insert_after(source, last, [line])
    start = source.line_starts[syntax.first_line(body[0]) - 1]
    return [Edit(start, start, f"{line}\n")]


def string(site: Site, text: str) -> str:
    """Quote text as the file usually does, or inside an f-string, with the other quotes."""
    source, quote = site.file.source, site.file.quote
    if around := syntax.f_string_around(source, site.node):
        quote = "'" if source.segment(around).endswith('"') else '"'
    return f"{quote}{text}{quote}"
