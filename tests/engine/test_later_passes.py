"""Later passes skip what had nothing of interest, and must lose no finding by that."""

from dpfix import transforms
from tests.toy_rules import make_rule

MODELS = """\
import torch
from torch import nn

class Mended(nn.Module):
    def forward(self, x):
        return x.relu() + torch.ones(4)

class Left(nn.Module):
    def forward(self, x):
        return torch.tanh(x)
"""


def tanh(target):
    for path in target.forward_paths:
        for site in target.sites(path.facts, "torch.tanh"):
            yield target.report("DPF199", site, "a tanh", advice="Remove it.")


def test_a_finding_of_a_new_rule_outlasts_a_fix_in_another_class(workbench, monkeypatch):
    rules = {**transforms.all_rules(), "DPF199": make_rule("DPF199", tanh)}
    monkeypatch.setattr(transforms, "all_rules", lambda: rules)
    workbench.write("model.py", MODELS)
    run = workbench.dpfix("--fix", "model.py")
    assert b"device=x.device" in workbench.read("model.py")
    assert (run.status, "DPF199" in run.out) == (1, True)
