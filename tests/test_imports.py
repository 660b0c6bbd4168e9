"""The layers of the package. Imports that are only for types count too."""

import ast
import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import dpfix

PACKAGE = Path(dpfix.__file__).parent
MOST_FILES = 25
# From the top down. A part imports only from its own layer and from those below it.
LAYERS = {
    "dpfix": [
        "__main__ cli check_command explain_command",
        "batch bot verify",
        "report options",
        "engine",
        "transforms",
        "analysis",
        "source observations",
    ],
    "dpfix.analysis": [
        "queries",
        "graph",
        "program",
        "runs",
        "libraries",
        "interpreter",
        "domain",
        "project hints",
    ],
}


def modules_of(package):
    paths = {path.relative_to(package.parent): path for path in package.rglob("*.py")}
    return {
        ".".join(relative.with_suffix("").parts).removesuffix(".__init__"): path
        for relative, path in sorted(paths.items())
    }


def imported_names(module, path, modules):
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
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


def import_graph(modules):
    graph = {}
    for module, path in modules.items():
        named = modules.keys() & imported_names(module, path, modules)
        # An import also runs the packages above its module, unless the importer is inside them.
        entered = {package for name in named for package in packages_above(name)}
        graph[module] = sorted(named | (entered - packages_above(module) - {module}))
    return graph


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.fixture(scope="module")
def graph():
    # The package itself only exports its API lazily, so importing it imports nothing.
    return import_graph(modules_of(PACKAGE)) | {"dpfix": []}


def test_dpfix_has_no_import_cycle(graph):
    assert "dpfix.analysis.program" in graph["dpfix.transforms.target"]
    assert " imports ".join(find_cycle(graph)) == ""


@pytest.mark.parametrize("package", LAYERS)
def test_no_module_imports_from_a_higher_layer(graph, package):
    depths = {part: depth for depth, layer in enumerate(LAYERS[package]) for part in layer.split()}
    depth_of = {
        module: depths[module.removeprefix(f"{package}.").partition(".")[0]]
        for module in graph
        if module.startswith(f"{package}.")
    }
    upward = [
        f"{module} imports {imported}"
        for module, depth in depth_of.items()
        for imported in graph[module]
        if depth_of.get(imported, depth) < depth
    ]
    assert upward == []


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > MOST_FILES} == {}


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
        ("if TYPE_CHECKING:\n    import pkg.b", True),
        ("import os\nfrom pkg import version", False),
    ],
)
def test_each_way_to_import_is_seen(workbench, code, is_cycle):
    for name in ("__init__.py", "inner/c.py"):
        workbench.write(f"pkg/{name}")
    for name in ("b.py", "inner/__init__.py"):
        workbench.write(f"pkg/{name}", "import pkg.a")
    workbench.write("pkg/a.py", code)
    assert bool(find_cycle(import_graph(modules_of(workbench.root / "pkg")))) == is_cycle
