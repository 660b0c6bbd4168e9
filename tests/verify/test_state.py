"""What forward leaves behind is compared, where something then reads it."""

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

BUFFER = "self.register_buffer('k', torch.zeros(4){})"

LOST_OR_CHANGED = {
    "a counter": ("self.k = 0", "self.k += 1", ""),
    "a count of samples": ("self.k = 0", "self.k += len(x)", ""),
    "a buffer that is rebound": (BUFFER.format(""), "self.k = self.k + 1", ""),
    "a buffer of one GPU's mean": (BUFFER.format(""), "self.k.data.add_(x.mean(0))", ""),
    "one that is not saved": (BUFFER.format(", False"), "self.k.copy_(x.mean(0))", ""),
    "a list that replicas share": ("self.k = []", "self.k.append(1)", ""),
    "a result for the caller": ("", "self.k = h.detach()", "print(getattr(model.module, 'k', 0))"),
}
HARMLESS = {
    "a local on self": ("", "self.k = h * 2; h = self.k"),
    "a cache": ("self.k = None", "self.k = x.new_ones(4) if self.k is None else self.k"),
    "a cache of the batch's size": (
        "self.k = []",
        "self.k = self.k if len(self.k) == len(x) else torch.ones_like(x)",
    ),
    "a cache for each GPU": (
        "self.k = dict()",
        "h = h * self.k.setdefault(x.device, x.new_ones(4))",
    ),
    "a buffer updated in place": (BUFFER.format(""), "self.k += 1"),
    "weight norm": ("self.k = nn.utils.weight_norm(nn.Linear(4, 4))", "h = self.k(h)"),
    "spectral norm": ("self.k = nn.utils.spectral_norm(nn.Linear(4, 4))", "h = self.k(h)"),
}


@pytest.mark.parametrize("kind", LOST_OR_CHANGED)
def test_state_that_differs(verify, kind):
    setup, statement, ending = LOST_OR_CHANGED[kind]
    verdict = verify(setup=setup, result=f"{statement}; return h", ending=ending)
    assert (verdict.status, list(verdict.comparison.differences)) == ("failed", ["state"])
    assert ": Net.k" in verdict.difference.text


@pytest.mark.parametrize("kind", HARMLESS)
def test_state_that_does_not_matter(verify, kind):
    setup, statement = HARMLESS[kind]
    verdict = verify(setup=setup, result=f"{statement}; return h", rows="8 - step")
    assert verdict.status == "passed", verdict.difference or verdict.reason


def test_one_class_is_called_twice_to_show_its_state(verify):
    verdict = verify(
        setup="self.k = 0",
        result="self.k += 1; return h",
        steps=0,
        model="Net()",
        inputs=["torch.rand(8, 4)"],
    )
    assert (
        verdict.difference.text == "after call 2 (Net): Net.k is set on a replica, and lost with it"
    )
