"""After a fix, the scripts that wrap models are run again only if they can show something new."""

import pytest

from dpfix.analysis.program import Program

NET = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + torch.ones(4)
"""
SCRIPT = """\
import torch
from torch import nn
import net

model = nn.{wrapper}({model}.cuda())
"""


@pytest.mark.parametrize("wrapper", ["DataParallel", "parallel.DistributedDataParallel"])
@pytest.mark.parametrize(("model", "runs"), [("nn.Linear(4, 4)", 1), ("net.Net()", 2)])
def test_a_script_is_run_again_only_if_it_has_the_patched_model(
    workbench, monkeypatch, wrapper, model, runs
):
    programs, run_once = set(), Program._run_once

    def watch(program, start, kind, is_script):
        if is_script:
            programs.add(program)
        return run_once(program, start, kind, is_script)

    monkeypatch.setattr(Program, "_run_once", watch)
    workbench.write("net.py", NET)
    workbench.write("train.py", SCRIPT.format(wrapper=wrapper, model=model))
    assert workbench.dpfix("--fix", "net.py").status == 0
    assert len(programs) == runs
