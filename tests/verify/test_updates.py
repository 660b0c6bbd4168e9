"""Training loops that are not one optimizer step after each backward pass."""

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

MODEL = """
layers = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
model = nn.DataParallel(layers).cuda()
x = torch.linspace(0, 3, 20).cuda()[:, None] + 1

def closure():
    model.zero_grad()
    loss = F.mse_loss(model(x), x.sin())
    loss.backward()
    return loss
"""
BY_HAND = """
for _ in range(60):
    closure()
    for weight in model.parameters():
        weight.data -= 3 * weight.grad / (1 + weight.grad.norm())
"""
LOOPS = {
    "by hand, too fast to be stable": BY_HAND,
    "a line search": """
optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
for _ in range(2):
    optimizer.step(closure)
""",
    "until the loss is low": """
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
while closure() > 0.04:
    optimizer.step()
""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_right_loop_passes(verify, loop):
    verdict = verify(code=MODEL + LOOPS[loop])
    assert verdict.status == "passed", verdict.difference or verdict.reason


def test_a_changed_update_by_hand_fails(verify):
    verdict = verify({"-= 3 *": "-= 2.99 *"}, code=MODEL + BY_HAND)
    assert (verdict.status, verdict.difference.step) == ("failed", 2)


def test_weights_are_held_still_once_their_gradients_fill_the_store(verify):
    limit = "from dpfix.verify.child.recording import shared_gradients as s\n"
    verdict = verify(code=f"{limit}s._MOST_STORED_BYTES = 2000\n{MODEL}{BY_HAND}")
    assert verdict.status == "passed", verdict.difference or verdict.reason
    assert verdict.comparison.losses[-1] == verdict.comparison.losses[-2]


def test_an_edit_may_not_drop_most_of_the_steps(verify):
    verdict = verify({"range(60)": "range(3)"}, code=MODEL + BY_HAND)
    assert verdict.reason.endswith("takes 3 steps where the original takes at least 26")
