"""Random draws and batch norm pass by name, and never switch off the rest of the comparison."""

import pytest

from tests.verify import forks
from tests.verify.scripts import REPAIR, SCRIPT

pytestmark = forks.needs_torch

CODE = "import random\nimport numpy as np\nfrom torch.utils.checkpoint import checkpoint\n" + SCRIPT

DRAWS = {
    "dropout": ("", "F.dropout(h)"),
    "like a tensor": ("", "h * torch.randn_like(h) + h.new_empty(h.shape).uniform_()"),
    "of a size": ("", "h * torch.rand(len(h), 1).cuda() + torch.randint(9, [len(h), 4]).cuda()"),
    "time-major": ("", "h + torch.randn(3, len(h), 4, device=h.device).mean(0)"),
    "rows merged with heads": ("", "F.dropout(h.view(-1, 2)).view(-1, 4)"),
    "inside an RNN": (
        "self.rnn = nn.GRU(2, 4, 2, dropout=0.5, batch_first=True)",
        "self.rnn(h.view(-1, 2, 2))[0]",
    ),
    "inside attention": (
        "self.block = nn.TransformerEncoderLayer(2, 2, 4)",
        "self.block(h.view(-1, 2, 2).transpose(0, 1)).transpose(0, 1) * h[:, None, :2]",
    ),
    "from each row's distribution": (
        "",
        "h * torch.multinomial(h.softmax(1), 1) + torch.bernoulli(h.sigmoid())"
        " + torch.normal(h, 1.0)"
        " + torch.distributions.Beta(h.exp(), 1).rsample() + F.gumbel_softmax(h)",
    ),
    "negative samples": ("", "h * torch.multinomial(torch.ones(9), len(h), True).cuda()[:, None]"),
    "checkpointed": ("", "checkpoint(lambda h: F.dropout(h) ** 2, h, use_reentrant=False)"),
    "a coin": ("", "h * random.random()"),
    "a coin for each sample": ("", "torch.stack([row * random.uniform(1, 2) for row in h])"),
    "NumPy": ("", "h * h.new_tensor(np.random.normal(0, 1, h.shape)) * np.random.beta(1, 1)"),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_pass_by_name(verify, draw):
    setup, result = DRAWS[draw]
    verdict = verify(code=CODE, setup=setup, result=result, rows=7)
    assert verdict.status == "passed", verdict.difference or verdict.reason
    assert verdict.reason.endswith("except that each GPU draws its own random numbers")


@pytest.mark.parametrize("draw", ["dropout", "time-major", "a coin", "a coin for each sample"])
def test_draws_hide_no_fault(verify, draw):
    verdict = verify(code=CODE, result=f"({DRAWS[draw][1]}).cumsum(0)")
    assert (verdict.status, verdict.difference.layer) == ("failed", "Net (cumsum)")


MIXED_DRAWS = {
    "mean": "z = h.new_tensor(np.random.rand(len(h), 4)); return h + z - z.mean(0)",
    "mse_loss": "keep = torch.rand_like(h) < 0.7; return F.mse_loss(h[keep], x[keep])",
}


@pytest.mark.parametrize("operation", MIXED_DRAWS)
def test_rows_that_differ_only_by_their_draws_may_not_be_mixed(verify, operation):
    verdict = verify(code=CODE, result=MIXED_DRAWS[operation], loss="out.mean() + out.mean() ** 2")
    assert (verdict.status, verdict.difference.layer) == ("failed", f"Net ({operation})")


def test_rows_may_be_sorted_before_they_get_noise(verify):
    result = "order = x[:, 0].argsort(); return (h[order] * torch.rand_like(h))[order.argsort()]"
    verdict = verify(result=result)
    assert verdict.status == "passed", verdict.difference or verdict.reason


def test_the_gap_of_batch_norm_is_measured_with_unequal_noise(verify):
    result = "self.n(torch.randn_like(h))"
    verdict = verify(setup="self.n = nn.BatchNorm1d(4)", result=result, loss="out.exp().mean()")
    assert verdict.batch_norm.share > 1e-3


def test_a_generator_of_the_models_own(verify):
    verdict = verify(
        code=CODE, setup="self.rng = np.random.default_rng()", result="h * self.rng.random()"
    )
    assert verdict.status == "passed", verdict.difference or verdict.reason


def test_a_draw_may_move_to_the_gpu_but_not_change(verify):
    moved = {**REPAIR, "torch.rand(4, 4)": "torch.rand(4, 4, device=x.device)"}
    assert verify(moved, result="h @ torch.rand(4, 4)").status == "passed"
    assert verify({**REPAIR, "h, 0.5": "h, 0.1"}, result="F.dropout(h, 0.5)").status == "failed"


def test_a_permutation_of_the_batch_cannot_be_compared(verify):
    verdict = verify(result="h + h[torch.randperm(len(h))]")
    assert verdict.status == "untested"
    assert verdict.reason.endswith("randperm at script.py:13")


def test_a_layer_built_in_forward_is_no_noise(verify):
    verdict = verify(result="nn.Linear(4, 2).cuda()(h)")
    assert (verdict.status, verdict.difference.location) == ("failed", "script.py:13")


NORMS = {
    "a layer": ("self.norm = nn.BatchNorm1d(4)", "self.norm(h) + self.norm(h * h)"),
    "no running statistics": ("self.n = nn.BatchNorm1d(4, track_running_stats=False)", "self.n(h)"),
    "the function": ("", "F.batch_norm(h, None, None, training=True) * h"),
    "checkpointed": (
        "self.norm = nn.BatchNorm1d(4)",
        "checkpoint(self.norm, h, use_reentrant=True)",
    ),
}


@pytest.mark.parametrize("norm", NORMS)
def test_batch_norm_passes_by_name(verify, norm):
    setup, result = NORMS[norm]
    evaluation = "model.eval()(torch.randn(6, 4))"
    verdict = verify(
        code=CODE, setup=setup, result=result, loss="out.exp().mean()", ending=evaluation
    )
    assert verdict.status == "passed", verdict.difference or verdict.reason
    assert "batch norm takes its statistics on each GPU (which moves the loss by" in verdict.reason


def test_the_gap_of_batch_norm_is_the_real_one(verify):
    import torch

    torch.manual_seed(0)
    layer, norm = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
    h = layer(torch.randn(8, 4))
    expected = [out.exp().mean().item() for out in (norm(h), torch.cat([*map(norm, h.chunk(2))]))]

    verdict = verify(
        setup="self.n = nn.BatchNorm1d(4)", result="self.n(h)", loss="out.exp().mean()"
    )
    assert verdict.batch_norm.losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("result", ["F.dropout(self.norm(h)).cumsum(0)", "h - h.mean(0)"])
def test_batch_norm_excuses_nothing_else(verify, result):
    verdict = verify(setup="self.norm = nn.BatchNorm1d(4)", result=result)
    assert (verdict.after.status, verdict.status) == ("passed", "failed")


def test_batch_norm_fails_on_a_last_batch_that_leaves_one_sample(verify):
    verdict = verify(
        setup="self.n = nn.BatchNorm1d(4)", result="self.n(h)", rows="3 if step else 8"
    )
    assert verdict.status == "failed"
    assert "more than 1 value per channel" in verdict.after.error


@pytest.mark.parametrize(("rest", "status"), [("", "passed"), (" - h.mean(0)", "failed")])
def test_the_running_statistics_of_instance_norm_excuse_nothing_else(verify, rest, status):
    verdict = verify(
        setup="self.n = nn.InstanceNorm1d(1, track_running_stats=True)",
        result=f"h * self.n(h[:, None])[:, 0]{rest}",
        ending="model.eval()(torch.randn(6, 4))",
    )
    assert verdict.status == status, verdict.difference or verdict.reason
    assert verdict.reason.endswith("keeps running statistics on each GPU") == (status == "passed")


def test_instance_norm_written_as_batch_norm_is_exact(verify):
    result = "F.batch_norm(h.view(1, -1, 4), None, None, training=True).view(-1, 4) * h"
    assert verify(result=result).reason == "the patched code runs and matches"
