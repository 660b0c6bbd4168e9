"""Whether a model is wrapped, and the other values of a training script."""

from textwrap import dedent

import pytest

from dpfix.analysis.domain.values import (
    Checkpoint,
    Distributed,
    Loader,
    Module,
    Optimizer,
    Wrapper,
    options,
)
from dpfix.analysis.libraries.modules.checkpoints import has_new_keys

MAYBE_WRAPPED = """
net = nn.Linear(2, 2)
if flag:
    net = nn.DataParallel(net)
"""
HELD = """
class Trainer:
    def __init__(self):
        self.net = nn.DataParallel(nn.Linear(2, 2))
trainer = Trainer()
"""


@pytest.mark.parametrize(
    ("script", "kinds"),
    [
        (MAYBE_WRAPPED + "reveal(net)", {Module, Wrapper}),
        (MAYBE_WRAPPED + "if flag: reveal(net)", {Module, Wrapper}),
        (MAYBE_WRAPPED + "if not flag: reveal(net)", {Module}),
        (MAYBE_WRAPPED + "if isinstance(net, nn.DataParallel): reveal(net)", {Wrapper}),
        (MAYBE_WRAPPED + "if not isinstance(net, nn.DataParallel): reveal(net)", {Module}),
        (MAYBE_WRAPPED + "if hasattr(net, 'module'): net = net.module\nreveal(net)", {Module}),
        (MAYBE_WRAPPED + "reveal(getattr(net, 'module', net))", {Module}),
        (HELD + "reveal(trainer.net)", {Wrapper}),
        (HELD + "trainer.net = trainer.net.module\nreveal(trainer.net)", {Module}),
        (HELD + "trainer.net = nn.Linear(2, 2)\nreveal(trainer.net)", {Module}),
        (HELD + "print(f'{reveal(trainer.net)}')", {Wrapper}),
        ("reveal(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))", {Distributed}),
        ("reveal(torch.utils.data.DataLoader(data))", {Loader}),
        ("reveal(torch.load('net.pt')['model'])", {Checkpoint}),
    ],
)
def test_kind(reveal, script, kinds):
    assert {type(option) for option in options(reveal.in_script(script))} == kinds


def test_an_optimizer_knows_its_models(reveal):
    optimizer = reveal.in_script("""
        net = nn.DataParallel(nn.Linear(2, 2))
        reveal(torch.optim.SGD([{"params": net.parameters()}], lr=0.1))
    """)
    assert type(optimizer) is Optimizer
    assert [model.layer for model in optimizer.models] == ["Linear"]


def test_a_batch_has_the_loaders_size(reveal):
    batch = reveal.in_script("""
        data = torch.utils.data.TensorDataset(torch.ones(64, 3), torch.ones(64))
        for x, y in torch.utils.data.DataLoader(data, batch_size=8):
            reveal(x)
    """)
    assert (batch.rows, batch.rank) == (8, 2)


@pytest.mark.parametrize(
    ("state", "is_changed"),
    [
        ("saved", False),
        ("{key: value for key, value in saved.items()}", False),
        ("{key[7:]: value for key, value in saved.items()}", True),
        ("{key.split('.', 1)[1]: saved[key] for key in saved}", True),
    ],
)
def test_checkpoint_keys(reveal, state, is_changed):
    script = dedent(f"""
        saved = torch.load("net.pt")
        reveal({state})
    """)
    assert has_new_keys(reveal.in_script(script)) is is_changed


def test_a_call_with_no_model_leaves_an_event(reveal):
    program, file = reveal.load("from torch import manual_seed as seed\nseed(3)\n")
    (event,) = program.setup(file).of("torch.manual_seed")
    assert event.arguments.first.constant == 3
