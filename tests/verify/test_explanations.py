"""What a failure on virtual GPUs tells the user."""

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

MODEL = """
class Batch:
    def __init__(self):
        self.features = torch.ones(4, 2).cuda()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        {setup}

    def forward(self, x, batch):
        return {result}

nn.DataParallel(Net().cuda(), {gpus})(torch.ones(4, 2), Batch())
"""

CASES = {
    "DPF101": ("pass", "x + torch.ones(2).to('cuda:0')", "torch.ones(2).to('cuda:0')"),
    "DPF103": ("pass", "x + torch.ones(2)", "created at script.py:16: return x + torch.ones(2)"),
    "DPF104": ("pass", "next(self.parameters())", "StopIteration"),
    "DPF201": ("self.all = [nn.Linear(2, 2)]", "self.all[0](x)", "held by Net.all[0]."),
    "DPF202": ("self.all = {'a': self.fc}", "self.all['a'](x)", "held by Net.all['a']."),
    "DPF203": ("self.step = lambda x: self.fc(x)", "self.step(x)", "held by Net.fc."),
    "DPF301": ("self.k = torch.Tensor([1, 2])", "x * self.k.exp()", "computed from Net.k\n"),
    "DPF302": ("self.k = nn.Parameter(torch.ones(2)).cuda()", "x * self.k", "held by Net.k\n"),
    "DPF401": ("self.fc = nn.DataParallel(self.fc)", "self.fc(x)", "wrapped in DataParallel twice"),
    "DPF501": ("pass", "self.fc(batch.features)", "held by inputs[1].features"),
    "DPF505": ("pass", "x.sum().item()", "not iterable"),
}


@pytest.mark.parametrize("code", CASES)
def test_names_the_rule_and_the_source(trial, code):
    setup, result, clue = CASES[code]
    report = trial(MODEL.format(setup=setup, result=result, gpus=None))
    assert f"dpfix explain {code}" in report.traceback
    assert clue in report.traceback


def test_bare_cuda_misses_a_model_on_the_second_gpu(trial):
    report = trial(MODEL.format(setup="pass", result="x + torch.ones(2).cuda()", gpus=[1]))
    assert "dpfix explain DPF102" in report.traceback


def test_names_both_tensors_and_hides_its_own_frames(trial):
    report = trial("""
        import numpy
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = torch.from_numpy(numpy.ones(3))
            def forward(self, signal):
                return signal * self.table
        nn.DataParallel(Net())(torch.ones(4, 3))
    """)
    assert report.location == "script.py:11"
    assert report.error.startswith("RuntimeError: Expected all tensors to be on the same device")
    assert "stray: float64 [3] on cpu" in report.traceback
    assert "created at script.py:9: self.table = torch.from_numpy(" in report.traceback
    assert "meets: signal, float32 [2, 3] on cuda:0" in report.traceback
    assert "verify" not in report.traceback
