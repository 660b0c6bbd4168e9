"""No module of dpfix imports itself, however indirectly."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import dpfix


def modules_of(package):
    paths = {path.relative_to(package.parent): path for path in package.rglob("*.py")}
    return {
        ".".join(relative.with_suffix("").parts).removesuffix(".__init__"): path
        for relative, path in sorted(paths.items())
    }


def executed_nodes(node):
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from executed_nodes(child)


def imported_names(module, path, modules):
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    nodes = list(executed_nodes(ast.parse(path.read_bytes())))
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{origin}.{alias.name}" for alias in node.names)
            yield from (member if member in modules else origin for member in members)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from possible_names(node.args[0], module, nodes, modules)


def possible_names(argument, module, nodes, modules):
    """What `import_module` may be given: a match of its f-string, or any name the file spells."""

    def pattern(part):
        if isinstance(part, ast.Constant):
            return re.escape(part.value)
        return re.escape(module) if ast.unparse(part.value) == "__name__" else r"\w+"

    if isinstance(argument, ast.JoinedStr):
        return filter(re.compile("".join(map(pattern, argument.values))).fullmatch, modules)
    spelled = [argument] if isinstance(argument, ast.Constant) else nodes
    return (node.value for node in spelled if isinstance(node, ast.Constant))


def packages_above(module):
    return {module[: dot.start()] for dot in re.finditer(r"\.", module)}


def find_cycle(modules):
    graph = {}
    for module, path in modules.items():
        named = modules.keys() & imported_names(module, path, modules)
        # An import also runs the packages above its module, unless the importer is inside them.
        entered = {package for name in named for package in packages_above(name)}
        graph[module] = sorted(named | (entered - packages_above(module) - {module}))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_dpfix_has_no_import_cycle():
    modules = modules_of(Path(dpfix.__file__).parent)
    assert "dpfix.cli" in modules
    assert " imports ".join(find_cycle(modules)) == ""


@pytest.mark.parametrize(
    ("code", "is_cycle"),
    [
        ("import pkg.b", True),
        ("from . import b", True),
        ("from pkg.b import name", True),
        ("def f():\n    from .b import name", True),
        ("import_module('pkg.b')", True),
        ("importlib.import_module(f'pkg.{name}')", True),
        ("TABLE = ['pkg.b']\nimport_module(TABLE[0])", True),
        ("import pkg.inner.c", True),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    import pkg.b", True),
        ("if TYPE_CHECKING:\n    import pkg.b", False),
        ("import os\nfrom pkg import version", False),
    ],
)
def test_each_way_to_import_is_seen(workbench, code, is_cycle):
    for name in ("__init__.py", "inner/c.py"):
        workbench.write(f"pkg/{name}")
    for name in ("b.py", "inner/__init__.py"):
        workbench.write(f"pkg/{name}", "import pkg.a")
    workbench.write("pkg/a.py", code)
    assert bool(find_cycle(modules_of(workbench.root / "pkg"))) == is_cycle
