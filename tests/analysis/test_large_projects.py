"""What a check reads where a file has very many users, and on code that would blow up."""

import pytest

from dpfix.analysis.program import Program
from dpfix.analysis.project import imports
from dpfix.engine.projects.workspace import Project

HEADER = "import torch\nfrom torch import nn\n\n\n"
NET = f"""{HEADER}class Net(nn.Module):
    def forward(self, x):
        return x.relu() + torch.ones(4)
"""


@pytest.fixture
def crowd(workbench, monkeypatch):
    """A package in which every file leads to the model, through the base that they all import."""
    monkeypatch.setattr(imports, "MAX_DEPENDENTS", 10)
    monkeypatch.setattr(imports, "FEW_DEPENDENTS", 4)
    workbench.write("lib/__init__.py", "from .net import *\n")
    workbench.write("lib/net.py", NET)
    workbench.write("lib/base.py", "from .net import Net\n")
    for number in range(20):
        workbench.write(f"lib/other_{number}.py", "from . import base\n")
    workbench.write("train.py", "from lib import Net\n")
    return imports.Imports(Project(workbench.root))


def names(paths):
    return {path.name for path in paths}


def test_in_a_crowd_the_users_are_those_that_name_the_file(workbench, crowd):
    net = workbench.root / "lib/net.py"
    assert crowd.is_crowded(net)
    assert names(crowd.dependents(net)) == {"__init__.py", "base.py", "train.py"}
    assert crowd.is_framework(workbench.root / "lib/base.py")
    assert not crowd.is_framework(net)


def test_the_answers_do_not_depend_on_the_order_of_the_questions(workbench, crowd):
    paths = sorted(workbench.root.rglob("*.py"))
    forwards = {path: crowd.dependents(path) for path in paths}
    other = imports.Imports(Project(workbench.root))
    assert {path: other.dependents(path) for path in reversed(paths)} == forwards


def test_a_fault_in_a_crowd_is_found_whichever_files_are_named(workbench, crowd):
    assert workbench.codes("lib/net.py") == workbench.codes("-j", "1", ".") == ["DPF103"]


def test_a_star_import_is_opened_only_for_a_name_that_it_may_bind(workbench):
    a = workbench.write("a.py", "from b import *\nprint(size)\n")
    workbench.write("b.py", "from a import *\nfrom c import Net as Model\nx, scale = 1, 2\n")
    graph = imports.Imports(Project(workbench.root))
    bound = [name for name in ("print", "size", "scale", "Model") if graph.may_bind(a, name, False)]
    assert bound == ["scale", "Model"]
    assert graph.may_bind(a, "Model", True)
    assert not graph.may_bind(a, "scale", True)


def test_a_list_that_doubles_again_and_again_is_still_checked(workbench):
    doubled = "        t = [x]\n" + "        t = t + t\n" * 60 + "        return"
    workbench.write("net.py", NET.replace("        return", doubled))
    assert workbench.codes() == ["DPF103"]


def test_stacked_diamonds_are_still_checked(workbench):
    diamond = "class A{0}(M{0}): pass\nclass B{0}(M{0}): pass\nclass M{1}(A{0}, B{0}): pass\n"
    stack = "".join(diamond.format(number, number + 1) for number in range(60))
    workbench.write("net.py", NET.replace("Net", "M0") + stack)
    assert workbench.codes() == ["DPF103"]


USES = """{imports}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.size = find({given})
"""


@pytest.mark.parametrize(
    ("helper_imports", "given", "is_followed"),
    [("os", "'name'", False), ("torch", "'name'", True), ("os", "self", True)],
)
def test_a_crowds_helper_is_skipped_if_it_has_no_torch_and_gets_only_data(
    workbench, crowd, helper_imports, given, is_followed
):
    workbench.write("lib/hub.py", f"import {helper_imports}\ndef find(name): return 7\n")
    net = workbench.write(
        "lib/net.py", USES.format(imports=f"{HEADER}from .hub import find", given=given)
    )
    program = Program(Project(workbench.root))
    entered = program.blueprint(program.file(net).classes[0]).facts.entered
    assert ("find" in {function.name for function in entered}) == is_followed


def test_an_example_in_a_docstring_binds_no_name(workbench):
    a = workbench.write("a.py", '"""\n    >>> from b import Net\n"""\n')
    assert not imports.Imports(Project(workbench.root)).may_bind(a, "Net", False)
