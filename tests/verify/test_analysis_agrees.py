"""The analysis reports a CPU tensor exactly where the virtual GPUs refuse it."""

import pytest

from tests.rules.snippets import codes, model
from tests.verify import forks

pytestmark = forks.needs_torch

CALLS = [
    "y + cpu",
    "y.clone().add_(cpu)",
    "torch.maximum(y, cpu)",
    "torch.max(y, cpu)",
    "torch.pow(y, cpu)",
    "y > cpu",
    "torch.where(y > 0, y, cpu)",
    "torch.clamp(y, max=cpu)",
    "y.clamp(cpu)",
    "y.clamp_min(cpu)",
    "torch.lerp(y, y, cpu)",
    "torch.addcmul(y, y, cpu)",
    "torch.atan2(y, cpu)",
    "F.binary_cross_entropy_with_logits(y, y, pos_weight=cpu)",
    "nn.BCEWithLogitsLoss(pos_weight=cpu)(y, y)",
]
CASES = [
    *((call, cpu) for call in CALLS for cpu in ("torch.tensor(0.5)", "torch.ones(4)")),
    ("y.masked_fill(y > 0, cpu)", "torch.tensor(0.5)"),
    ("y.masked_fill(cpu, 1.0)", "torch.ones(4).bool()"),
    ("y.clamp(0, cpu)", "torch.tensor(0.5)"),
    ("y[cpu]", "torch.tensor([0, 1])"),
    ("y.index_select(0, cpu)", "torch.tensor([0, 1])"),
    ("y.clone().copy_(cpu)", "torch.ones(4)"),
    ("torch.cat([y, cpu])", "torch.ones(2, 4)"),
    ("F.linear(y, self.fc.weight, cpu)", "torch.ones(4)"),
]


@pytest.mark.parametrize(("call", "cpu"), CASES)
def test_a_finding_means_a_crash(workbench, trial, call, cpu):
    source = model(
        f"y, cpu = self.fc(x), self.held\nreturn {call}",
        f"self.fc = nn.Linear(4, 4)\nself.held = {cpu}",
        after="Net().cuda()(torch.ones(2, 4).cuda())",
    )
    is_reported = codes(workbench, source, "model.py") == ["DPF301"]
    assert is_reported == bool(trial(source).error)
