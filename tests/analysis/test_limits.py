"""Ordinary code reaches no limit, and a limit that is reached is reported."""

from dpfix.analysis.interpreter import functions
from dpfix.analysis.interpreter.functions import MAX_DEPTH
from tests.rules.snippets import codes, model

FAULT = "def fault(x):\n    return x + torch.ones(4).to('cuda:0')\n"


def chain(depth):
    helpers = (f"def step{n}(x):\n    return step{n + 1}(x)\n" for n in range(depth))
    before = FAULT + f"step{depth} = fault\n" + "".join(helpers)
    return model("return step0(self.fc(x))", before=before)


def test_a_fault_many_helpers_deep_is_found(workbench):
    assert codes(workbench, chain(40)) == ["DPF101"]


def test_a_fault_after_many_calls_is_found(workbench):
    tree = "".join(f"def f{n}(x):\n    return {f'f{n + 1}(' * 10}x{')' * 10}\n" for n in range(6))
    before = FAULT + "def f6(x):\n    return x.relu()\n" + tree
    assert codes(workbench, model("return fault(f0(self.fc(x)))", before=before)) == ["DPF101"]


def test_too_deep_a_call_is_named(workbench):
    workbench.write("model.py", chain(MAX_DEPTH + 5))
    (finding,) = workbench.findings()
    assert (finding["code"], finding["severity"]) == ("DPF001", "warning")
    assert f"`step{MAX_DEPTH - 1}(x)` was not followed" in finding["message"]


def test_too_many_calls_are_reported(workbench, monkeypatch):
    monkeypatch.setattr(functions, "MAX_REPEATS", 3)
    source = model("return f(f(f(f(f(f(x))))))", before="def f(x):\n    return x.relu()")
    assert codes(workbench, source, "--jobs", "1") == ["DPF001"]


def test_a_fault_many_files_away_is_found(workbench):
    workbench.write("m6.py", "import torch\n" + FAULT.replace("fault", "f6"))
    for n in range(6):
        code = f"from m{n + 1} import f{n + 1}\ndef f{n}(x):\n    return f{n + 1}(x)\n"
        workbench.write(f"m{n}.py", code)
    workbench.write("model.py", model("return f0(self.fc(x))", before="from m0 import f0"))
    assert workbench.codes("m6.py") == ["DPF101"]


def test_an_argument_that_leads_back_to_itself_ends(workbench):
    source = """
import torch
class Net(torch.nn.Module):
    def __init__(self, moves=False):
        super().__init__()
        self.moves = moves
    def copy(self):
        return Net(self.moves)
    def forward(self, x):
        return x.to("cuda:0") if self.moves else x
"""
    assert codes(workbench, source) == ["DPF101"]
