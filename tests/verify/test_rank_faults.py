"""Faults of hand-written DistributedDataParallel: `verify` fails each, and names its cause."""

import json

import pytest

from tests.verify import forks

pytestmark = [forks.needs_torch, pytest.mark.usefixtures("forked")]

SETUP = """
import os, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

def train(rank, ranks):
    torch.cuda.set_device(rank)
    if ranks > 1:
        dist.init_process_group("nccl", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    kinds = sorted({"ant", "bee", "cod", "doe", "eel", "fox"})
    labels = torch.tensor([kinds.index(name) for name in ["ant", "eel", "fox", "cod"] * 10])
    data = TensorDataset(torch.randn(40, 4), labels)
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 6)).cuda()
    model = DDP(net) if ranks > 1 else net
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    seen, held_out = random_split(data, [32, 8], torch.Generator().manual_seed(1))
    torch.manual_seed(rank)
    sampler = DistributedSampler(seen, ranks, rank)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(seen, 16 // ranks, sampler=sampler):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.cuda()), y.cuda())
            loss.backward()
            optimizer.step()
    total, shard = torch.zeros(2).cuda(), DistributedSampler(held_out, ranks, rank, False)
    with torch.no_grad():
        for x, y in DataLoader(held_out, 2, sampler=shard):
            total[0] += F.cross_entropy(net.eval()(x.cuda()), y.cuda(), reduction="sum")
            total[1] += len(y)
    if ranks > 1:
        dist.all_reduce(total)
    if rank == 0:
        print(f"validation {total[0] / total[1]:.4f}")
        torch.save(net.state_dict(), "last.pt")
"""
TORCHRUN = 'train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))'
SPAWN = """
if __name__ == "__main__":
    ranks = torch.cuda.device_count()
    torch.multiprocessing.spawn(train, (ranks,), ranks)
"""
THROUGH_A_FILE = {'"nccl",': '"nccl", f"file://{os.getcwd()}/meeting",'}
ONLY_FOR_SEVERAL = {"torch.multiprocessing": "train(0, 1) if ranks == 1 else torch.multiprocessing"}
LAST_LINE = 'torch.save(net.state_dict(), "last.pt")'


@pytest.fixture
def verify_ranks(dpfix, write_script, monkeypatch):
    def run(replacements, *options, start=TORCHRUN, hash_seed="0"):
        """With a hash seed for all, the ranks are forked, which is faster."""
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        code = SETUP + start
        for old, new in replacements.items():
            assert old in code
            code = code.replace(old, new)
        done = dpfix("verify", "--to=ddp", "--output-format=json", write_script(code), *options)
        return json.loads(done.stdout)

    return run


def said(verdict):
    difference = (verdict["comparison"] or {}).get("first_difference") or {}
    parts = [verdict["reason"], verdict["after"]["error"], difference.get("cause")]
    return " ".join(filter(None, [*parts, difference.get("location")]))


SOUND = {
    "as it is": {},
    "a scaled loss": {
        "loss.backward()": "(loss * ranks).backward()\n"
        "            for weight in net.parameters(): weight.grad /= ranks"
    },
    "only under torchrun": {'.get("RANK", 0)': '["RANK"]', "if ranks > 1:": "if True:"},
}
FAULTY = {
    "one shard's score": (
        {"dist.all_reduce(total)": "pass"},
        "each rank has one shard, at script.py:32 script.py:38",
    ),
    "padded evaluation": (
        {"[32, 8]": "[32, 7, 1]", "seen, held_out =": "seen, held_out, _ ="},
        "the shards are padded: 1 sample of the 7",
    ),
    "no checkpoint": ({LAST_LINE: f"if ranks == 1: {LAST_LINE}"}, "it does not leave last.pt"),
    "wrapped checkpoint": ({"net.state_dict()": "model.state_dict()"}, "is named module.0.weight"),
    "a write on each rank": (
        {"    if rank == 0:": "    open('done', 'w').close()\n    if rank == 0:"},
        "ranks 0 and 1 write the same file: done, at script.py:37",
    ),
    "a native write on each rank": (
        {"    if rank == 0:": "    os.system('echo 1 > done')\n    if rank == 0:"},
        "ranks 0 and 1 write the same file: done",
    ),
    "overlapping shards": (
        {"(seen, ranks, rank)": "(seen, ranks, rank, seed=rank)"},
        "the ranks' shards overlap",
    ),
    "overlapping batches by hand": (
        {
            "DataLoader(seen, 16 // ranks, sampler=sampler)": (
                "(data[rows[rank::ranks]] for rows in torch.randperm(40).split(8))"
            )
        },
        "the ranks' shards overlap: in 5 steps",
    ),
    "other data": (
        {"    torch.manual_seed(0)\n": ""},
        "ranks 0 and 1 build other data: TensorDataset.tensors[0] differs",
    ),
    "other buffers": (
        {
            "    model = DDP(net)": "    net.register_buffer('b', rank * net[0].bias.data)\n"
            "    model = DDP(net, broadcast_buffers=False)"
        },
        "ranks 0 and 1 start with other values in Sequential.b",
    ),
    "the same dropout": (
        {"manual_seed(rank)": "manual_seed(5)"},
        "ranks 0 and 1 draw the same noise, in dropout at script.py:27",
    ),
    "one order in every epoch": (
        {"sampler.set_epoch(epoch)": "sampler.set_epoch(epoch * (ranks == 1))"},
        "every epoch has the same batches, at script.py:25",
    ),
    "a doubled batch": ({"16 // ranks": "8"}, "the whole batch has doubled"),
    "a weight outside": (
        {"DDP(net)": "nn.Sequential(DDP(net[:2]), net[2])"},
        "that is outside the DistributedDataParallel of script.py:18",
    ),
    "a weight that was frozen": (
        {
            "    model = DDP": "    net[0].requires_grad_(False)\n    model = DDP",
            "    optimizer = ": "    net.requires_grad_()\n    optimizer = ",
        },
        "that was frozen when the DistributedDataParallel",
    ),
    "a model that is moved": (
        {"    optimizer = ": "    net.cpu().cuda()\n    optimizer = "},
        "drift apart after step 1",
    ),
    "other rates": (
        {"lr=0.1": "lr=0.1 * (1 + rank)"},
        "the learning rates differ in step 1, 0.1 on rank 0 and 0.2 on rank 1, at script.py:29",
    ),
    "an unused weight": (
        {"    model = DDP": "    net[0].spare = nn.Linear(1, 1, False).cuda()\n    model = DDP"},
        "waits for the gradients of Sequential.0.spare.weight, which the loss does not use",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_ranks_are_verified(verify_ranks, name):
    verdict = verify_ranks(SOUND[name])
    assert (verdict["status"], verdict["warnings"]) == ("passed", []), said(verdict)
    assert (verdict["results"]["lines"], verdict["results"]["files"]) == (1, ["last.pt"])


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named(verify_ranks, name):
    replacements, cause = FAULTY[name]
    verdict = verify_ranks(replacements)
    assert cause in said(verdict)
    assert verdict["status"] == "failed"


def test_each_rank_has_its_own_hash_seed(verify_ranks):
    verdict = verify_ranks(
        {"sorted({": "list({", ", labels)": ", labels)\n    data = list(data)"}, hash_seed=""
    )
    assert "each rank has its own hash seed" in said(verdict)
    assert verdict["status"] == "failed"


def test_a_short_run_still_sees_the_whole_order_of_the_shards(verify_ranks):
    verdict = verify_ranks({"[32, 8]": "[31, 9]"}, "--steps=1")
    assert "the shards are padded: 1 sample of the 31" in verdict["reason"]


def test_no_sync_after_forward_is_a_warning(verify_ranks):
    late = "with model.no_sync() if ranks > 1 else torch.enable_grad(): loss.backward()"
    verdict = verify_ranks({"loss.backward()": late})
    assert "no_sync() at script.py:28 comes after forward" in verdict["warnings"][0]
    assert verdict["status"] == "passed"


@pytest.mark.parametrize(
    ("replacements", "status"),
    [({}, "passed"), ({"dist.all_reduce(total)": "pass"}, "failed")],
    ids=["sound", "one shard's score"],
)
def test_a_script_may_spawn_its_own_ranks(verify_ranks, replacements, status):
    verdict = verify_ranks({**THROUGH_A_FILE, **replacements}, start=SPAWN, hash_seed="")
    assert (verdict["status"], len(verdict["comparison"]["steps"])) == (status, 4), said(verdict)


def test_spawned_ranks_stop_at_the_limit(verify_ranks):
    endless = {**THROUGH_A_FILE, **ONLY_FOR_SEVERAL, "range(2)": "range(10**9)"}
    verdict = verify_ranks(endless, "--steps=3", start=SPAWN)
    assert (verdict["status"], verdict["stopped_after"]) == ("passed", 3), said(verdict)
