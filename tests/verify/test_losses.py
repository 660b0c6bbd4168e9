"""`verify` compares what reaches `backward`, step by step, and says where two runs part."""

import pytest

from tests.verify import forks
from tests.verify.scripts import REPAIR, SCRIPT

pytestmark = forks.needs_torch

LAST_BATCH_IS_SHORT = "8 if step < 24 else 3"


def test_the_losses_are_those_of_real_training(verify):
    import torch

    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    expected = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = (layer(torch.randn(8, 4)) + 1).pow(2).mean()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    losses = verify(gpus=4).comparison.losses
    assert [loss.whole for loss in losses] == pytest.approx(expected)
    assert [loss.split for loss in losses] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("result", "loss", "rows"),
    [
        ("h.pow(2).mean()", "out.mean()", 8),
        ("h.pow(2).sum()[None]", "out.sum()", 7),
        ("h.pow(2).mean(), h.new_tensor(len(h))", "(out[0] * out[1]).sum() / 7", 7),
        ("F.layer_norm(h, [4]) + 0 * h", "out.sum() + out[:, 0].mean()", 8),
    ],
)
def test_a_loss_that_is_merged_rightly(verify, result, loss, rows):
    verdict = verify(result=result, loss=loss, rows=rows)
    assert verdict.status == "passed", verdict.difference


@pytest.mark.parametrize(
    ("result", "rows", "step", "cause"),
    [
        ("h.pow(2).sum()", 8, 1, "and their sum is the whole batch's"),
        ("h[h > 1].pow(2).mean()", 32, 1, "neither their mean nor their sum"),
        ("h.pow(2).mean()", LAST_BATCH_IS_SHORT, 25, "neither their mean nor their sum"),
    ],
)
def test_a_mean_of_losses_that_do_not_weigh_the_same(verify, result, rows, step, cause):
    verdict = verify(result=result, loss="out.mean()", rows=rows, steps=25)
    difference = verdict.difference
    assert (verdict.status, difference.kind, difference.step) == ("failed", "loss", step)
    assert difference.location == "script.py:13"
    assert cause in difference.cause


def test_a_loss_that_is_only_printed(verify):
    ending = "with torch.no_grad(): print(model(torch.randn(3, 4)).mean().item())"
    verdict = verify(result="h.pow(2).mean()", loss="out.mean()", ending=ending)
    assert verdict.status == "failed"
    assert "the script then reads" in verdict.difference.text


def test_values_from_each_gpu_that_nothing_merges(verify):
    verdict = verify(result="h.max()", rows=8, steps=0, ending="model(torch.randn(7, 4))")
    assert verdict.status == "untested"
    assert "once from each GPU" in verdict.reason


def test_the_first_layer_that_differs_is_named(verify):
    verdict = verify(setup="self.rnn = nn.GRU(4, 4)", result="self.rnn(h[:, None])[0].tanh()")
    assert (verdict.difference.layer, verdict.difference.location) == (
        "Net.rnn (gru)",
        "script.py:13",
    )


def test_a_fault_behind_a_gate_that_starts_closed(verify):
    verdict = verify(
        setup="self.gate = nn.Linear(4, 4); nn.init.zeros_(self.gate.weight)",
        result="h + self.gate(h) * (self.gate.weight.detach().norm() * h.mean(0) + 1)",
    )
    assert (verdict.status, verdict.difference.step) == ("failed", 2)


def test_one_wrong_element_of_a_large_output(verify):
    verdict = verify(result="h = h.repeat(1, 999); h[0, 1234] += 1; return h")
    assert (verdict.status, verdict.difference.kind) == ("failed", "output")


def test_a_head_that_only_some_steps_use(verify):
    verdict = verify(setup="self.head = nn.Linear(4, 4)", result="h if step == 1 else self.head(h)")
    assert (verdict.status, verdict.difference.step) == ("failed", 3)


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        ({"lr=0.1": "lr=0.2"}, "Net.fc.weight is updated with lr=0.2, not lr=0.1"),
        ({"model.parameters()": "[model.module.fc.bias]"}, "does not hold Net.fc.weight"),
    ],
)
def test_a_patch_that_changes_the_optimizer(verify, edit, text):
    verdict = verify({**REPAIR, **edit})
    assert verdict.status == "failed"
    assert text in verdict.difference.text


def test_a_patch_that_changes_the_number_of_steps(verify):
    verdict = verify({**REPAIR, "range(3)": "range(2)"})
    assert verdict.status == "failed"
    assert "takes 2 steps where the original takes 3" in verdict.reason


def test_a_newly_registered_layer_does_not_change_clipping(verify):
    clip = "    nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n    optimizer.step()"
    verdict = verify(
        {**REPAIR, "[nn.Linear(4, 2)]": "nn.ModuleList([nn.Linear(4, 2)])"},
        code=SCRIPT.replace("    optimizer.step()", clip),
        setup="self.heads = [nn.Linear(4, 2)]",
        result="self.heads[0](h)",
    )
    assert verdict.status == "passed", verdict.difference
    assert "the original does not train Net.heads.0.weight" in verdict.notes[0]


def test_a_second_model_that_is_not_wrapped(verify):
    setup = (
        "critic = nn.Linear(4, 1).cuda()\nsecond = torch.optim.Adam(critic.parameters())\nfor step"
    )
    code = SCRIPT.replace("for step", setup).replace("{ending}", "    second.step()")
    verdict = verify(code=code, loss="critic(out).pow(2).mean()", steps=25)
    assert (verdict.status, len(verdict.comparison.losses)) == ("passed", 25)


def test_gradients_that_are_asked_for_by_hand(verify):
    code = SCRIPT.replace(
        "({loss}).backward()", "torch.autograd.grad({loss}, [*model.parameters()])"
    )
    verdict = verify(code=code, result="h.sum()", loss="out.mean()")
    assert (verdict.status, verdict.difference.kind) == ("failed", "loss")


@pytest.mark.parametrize(("rows", "status"), [(64, "passed"), (65, "failed")])
def test_mixed_precision_hides_no_small_fault(verify, rows, status):
    code = SCRIPT.replace("    out = ", "    with torch.autocast('cuda'): out = ")
    loss = "torch.amp.GradScaler().scale(out.mean())"
    verdict = verify(code=code, result="h.pow(2).mean()", loss=loss, rows=rows)
    assert verdict.status == status
    assert verdict.comparison.losses[0].whole < 10


def test_code_that_runs_only_under_autocast(verify):
    code = SCRIPT.replace("    out = ", "    with torch.autocast('cuda'): out = ")
    assert verify(code=code, result="self.fc(h.half()).float()").status == "passed"


def test_a_loss_that_is_not_a_number_proves_nothing(verify):
    verdict = verify(loss="out.mean() * float('nan')")
    assert (verdict.status, verdict.reason) == ("untested", "the loss is nan on one GPU too")


@pytest.mark.parametrize("how", ["mean", "sum"])
def test_one_class_that_returns_its_loss(verify, how):
    verdict = verify(
        result=f"h.pow(2).{how}()", steps=0, model="Net()", inputs=["torch.rand(8, 4)"]
    )
    assert verdict.status == "passed"
    assert verdict.notes == [f"output comes from each GPU: its caller must take the {how}"]


def test_a_large_output_buys_a_small_loss_no_room(verify):
    result = "(h * 1e-3).pow(2).mean() * 1e3, h.repeat(1, 999)"
    verdict = verify(result=result, loss="out[0].mean()", rows="7 if step == 2 else 8")
    assert (verdict.status, verdict.difference.kind) == ("failed", "loss")


def test_a_term_that_mixes_rows_shows_under_a_large_loss(verify):
    result = "100 * (h + 3).pow(2).mean() + 0.1 * h.mean(0).pow(2).sum()"
    verdict = verify(result=result, loss="out.mean()")
    assert (verdict.status, verdict.difference.layer) == ("failed", "Net (mean)")
    assert not verdict.comparison.losses[verdict.difference.step - 1].matches


def test_the_cause_tells_a_sum_from_a_mean(verify):
    verdict = verify(result="h.pow(2).mean(), h.abs().sum()", loss="out[0].mean() + out[1].mean()")
    assert verdict.difference.cause.endswith("the mean of output[0], but the sum of output[1]")
