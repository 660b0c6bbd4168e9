"""`dpfix verify --to` holds a migration to the original on one GPU."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.verify import forks

pytestmark = [forks.needs_torch, pytest.mark.usefixtures("forked")]

SCRIPT = """
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        h = self.fc(x)
        return h

data = TensorDataset(torch.randn(15, 4), torch.randn(15, 4))
loader = DataLoader(data, batch_size=8, shuffle=True)
model = Net().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.cuda()), y.cuda())
        loss.backward()
        optimizer.step()
torch.save(model.state_dict(), "last.pt")
"""

NOISY_GAN = """
import random
import numpy as np
from torch.utils.data import DataLoader

class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return torch.rand(4) * index + np.random.rand() * random.random()

generator = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 4)).cuda()
critic = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 1)).cuda()
for_generator = torch.optim.Adam(generator.parameters(), lr=0.01)
for_critic = torch.optim.Adam(critic.parameters(), lr=0.01)
loader = DataLoader(Augmented(), batch_size=7, shuffle=True, num_workers=1)
for epoch in range(10**9):
    for real in loader:
        real = real.cuda()
        real = real * torch.bernoulli(torch.full_like(real, 0.8)) * random.uniform(1, 2)
        real = real + torch.multinomial(real.softmax(1), 1)
        noise = torch.Tensor(np.random.normal(0, 1, (len(real), 3))).cuda()
        fake = generator(noise + torch.randn(len(real), 3, device="cuda"))
        for_critic.zero_grad()
        loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
        loss.backward()
        for_critic.step()
        for_generator.zero_grad()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        for_generator.step()
"""

BY_HAND = {
    "data = ": (
        "torch.distributed.init_process_group('nccl')\n"
        "torch.cuda.set_device(torch.distributed.get_rank())\n"
        "torch.manual_seed(0)\n"
        "data = "
    ),
    "batch_size=8, shuffle=True": "4, sampler=torch.utils.data.DistributedSampler(data)",
    "Net().cuda()": (
        "nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(Net().cuda()))"
    ),
    "    for x, y in": "    loader.sampler.set_epoch(epoch)\n    for x, y in",
    "torch.save(model": "if torch.distributed.get_rank() == 0: torch.save(model.module",
}


def edit(replacements):
    text = Path("script.py").read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    Path("script.py").write_text(text)


@pytest.fixture
def verify_to(dpfix, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # Then the ranks are forked, which is faster.

    def run(destination, *options):
        done = dpfix("verify", "--to", destination, "--output-format=json", "script.py", *options)
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.fixture
def spoil(dpfix, write_script, verify_to):
    """Migrates the script, edits the result, and verifies that."""

    def run(replacements):
        dpfix("--to", "ddp", "--fix", write_script(SCRIPT))
        edit(replacements)
        return verify_to("ddp")

    return run


def test_a_migration_is_verified_by_the_setting_and_nothing_is_written(dpfix, write_script):
    source = Path(write_script(SCRIPT)).read_text()
    Path("pyproject.toml").write_text('[tool.dpfix]\nto = "ddp"\n')
    done = dpfix("verify", "script.py")
    assert "patched      multi_gpu.py, script.py\n" in done.stdout
    assert "after        runs (4 steps on each rank)\n" in done.stdout
    assert "rows on each GPU: 4 + 4 (2 calls), 4 + 3 (2 calls)\n" in done.stdout
    assert "warning" not in done.stdout
    assert done.stdout.endswith("Verified: the patched code runs and matches\n")
    assert done.returncode == 0
    assert {path.name for path in Path().iterdir()} == {"script.py", "pyproject.toml"}
    assert Path("script.py").read_text() == source


def test_a_patch_must_not_put_batch_norm_on_each_gpu(write_script, verify_to):
    layers = "nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))"
    write_script(SCRIPT.replace("nn.Linear(4, 4)", layers))
    status, verdict = verify_to("ddp")
    assert verdict["reason"].endswith("make Net.fc.1 a SyncBatchNorm")
    assert (status, verdict["comparison"]["batch_norm"]["layers"]) == (1, ["Net.fc.1"])


def test_random_numbers_and_batch_norm_are_named(dpfix, write_script, verify_to):
    dpfix("--to", "ddp", "--fix", write_script(NOISY_GAN))
    status, verdict = verify_to("ddp", "--steps", 6, "--gpus", 3)
    assert (status, verdict["ranks"]) == (0, 3), verdict["reason"]
    comparison = verdict["comparison"]
    assert [step["matches"] for step in comparison["steps"]] == [True] * 6
    assert comparison["gradients_match"] and comparison["random_numbers"]
    assert comparison["batch_norm"]["layers"] == ["Sequential.1"]
    assert comparison["batch_norm"]["gap"] > 0
    assert verdict["stopped_after"] == 6


@pytest.mark.parametrize(
    ("replacements", "reason"),
    [
        (
            {"multi_gpu.shard(loader)": "loader", "model(x.": "model(F.dropout(x)."},
            "the ranks see the same data",
        ),
        (
            {"multi_gpu.synced(loss)": "loss"},
            "the weights of ranks 0 and 1 drift apart after step 1: Net.fc.weight",
        ),
        ({"multi_gpu.save": "torch.save"}, "ranks 0 and 1 save the same file: last.pt"),
        (
            {"range(2)": "range(1 if multi_gpu.ACTIVE else 2)"},
            "takes 2 steps where the original takes 4",
        ),
    ],
    ids=["no sharing", "not synced", "every rank saves", "fewer steps"],
)
def test_ranks_that_do_not_work_together_fail(spoil, replacements, reason):
    status, verdict = spoil(replacements)
    assert reason in verdict["reason"]
    assert status == 1


def test_an_old_optimizer_that_one_rank_still_holds_does_no_harm(spoil):
    old = "old = torch.optim.SGD([model.fc.bias], lr=1)\nif multi_gpu.RANK: del old\n"
    status, verdict = spoil({"optimizer = ": old + "optimizer = "})
    assert status == 0, verdict["reason"]


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("open('missing')", "FileNotFoundError"),
        ("torch.distributed.barrier()", "the ranks hang: rank 0 has ended; rank 1 waits at script"),
    ],
    ids=["crash", "hang"],
)
def test_one_rank_that_cannot_end_fails(spoil, ending, error):
    status, verdict = spoil({'"last.pt")': f'"last.pt")\nif multi_gpu.RANK: {ending}'})
    assert verdict["after"]["error"].startswith(error)
    assert status == 1


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        (
            {"y.cuda())": "y.cuda(), reduction='sum')"},
            {
                "kind": "loss",
                "cause": "the ranks' losses add up to the original's, but gradients are averaged",
            },
        ),
        ({"return h": "return F.dropout(h - h.mean(0))"}, {"kind": "loss", "layer": "Net (mean)"}),
        ({"return h": "self.level += x.mean()\n        return h"}, {"kind": "state"}),
    ],
    ids=["summed loss", "samples combined", "state"],
)
def test_the_first_difference_is_shown(spoil, replacements, expected):
    status, verdict = spoil(replacements)
    assert verdict["comparison"]["first_difference"].items() >= {"step": 1, **expected}.items()
    assert status == 1


def test_a_draw_that_cannot_be_shared_decides_nothing(spoil):
    status, verdict = spoil({"return h": "return h + h[torch.randperm(len(h))]"})
    assert "each rank draws on its own: randperm at script.py" in verdict["reason"]
    assert (status, verdict["comparison"]) == (2, None)


def test_mixup_and_instance_norm_leave_the_rest_compared(write_script, verify_to):
    write_script(SCRIPT)
    norm = "self.norm = nn.InstanceNorm1d(1, track_running_stats=True)"
    mixup = "index = torch.randperm(x.size(0))\n        x, y = x + x[index], y + y[index]"
    edit(
        {
            "self.register_buffer": f"{norm}\n        self.register_buffer",
            "return h": "return h + self.norm(h.view(-1, 1, 4)).view(-1, 4)",
            "optimizer.zero_grad()": f"{mixup}\n        optimizer.zero_grad()",
        }
    )
    status, verdict = verify_to("ddp")
    assert "except that instance norm keeps running statistics on each GPU" in verdict["reason"]
    assert verdict["comparison"]["instance_norms"] == ["Net.norm"]
    assert (status, len(verdict["comparison"]["steps"])) == (0, 4)


def test_a_migration_by_hand_is_held_to_a_revision(write_script, verify_to):
    write_script(SCRIPT)
    layers = "nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))"
    edit({"15": "16", "nn.Linear(4, 4)": layers, "return h": "return h + torch.randn_like(h)"})
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "One GPU"]):
        subprocess.run([*git, *command], check=True)
    edit(BY_HAND)
    status, verdict = verify_to("ddp", "--against", "HEAD")
    assert status == 1 and "draw the same noise, in randn at script.py" in verdict["reason"]
    edit({"optimizer = ": "torch.manual_seed(torch.distributed.get_rank())\noptimizer = "})
    status, verdict = verify_to("ddp", "--against", "HEAD")
    assert (status, len(verdict["comparison"]["steps"])) == (0, 4), verdict["reason"]
    assert verdict["comparison"]["batch_norm"] is None  # SyncBatchNorm leaves no difference.


def test_a_refusal_gives_its_reason_and_an_unsafe_fix_is_put_to_the_test(write_script, verify_to):
    write_script(SCRIPT.replace("y.cuda())", "y.cuda(), reduction='sum')"))
    status, verdict = verify_to("ddp")
    assert "sums over the batch" in verdict["reason"] and "--unsafe-fixes" in verdict["reason"]
    assert (status, verdict["before"]) == (2, None)
    assert verify_to("ddp", "--unsafe-fixes")[0] == 0


def test_a_script_that_does_not_train_is_not_verified(write_script, verify_to):
    write_script("nn.Linear(4, 4).cuda()(torch.ones(8, 4).cuda())")
    status, verdict = verify_to("ddp")
    assert (status, verdict["reason"]) == (2, "the script runs no backward pass")


def test_the_torch_version_decides_the_patch(write_script, verify_to):
    write_script(SCRIPT)
    status, verdict = verify_to("ddp", "--torch-version", "1.4")
    assert (status, "torchrun" in verdict["reason"]) == (2, True)


def test_to_dataparallel(write_script, verify_to):
    write_script(SCRIPT)
    status, verdict = verify_to("dataparallel")
    assert (status, verdict["ranks"], verdict["split"]["split_calls"]) == (0, None, 4)
    assert verdict["comparison"]["gradients_match"]
    assert not verdict["state_dict"]["renamed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--repair"], "--repair does not migrate"),
        (["--model", "Net()", "--input", "1"], "--model does not migrate"),
        (["--gpus", 1], "--to ddp needs at least 2 GPUs"),
    ],
)
def test_bad_usage(dpfix, write_script, options, message):
    done = dpfix("verify", "--to", "ddp", write_script(SCRIPT), *options)
    assert done.stderr.startswith(f"dpfix: {message}")
    assert done.returncode == 2
