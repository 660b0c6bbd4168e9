"""What `--to ddp` writes, what it doubts, and what it refuses."""

import subprocess
import sys
import textwrap

import pytest

TO = ("--to", "ddp")
HEAD = "import os, time\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"
LOADER = "loader = torch.utils.data.DataLoader(torch.load('data.pt'), batch_size=8)"


def script(step="loss = F.cross_entropy(model(x), y)", *, ahead="", then="", after="", **parts):
    """A training loop with the given parts."""
    body = ["x, y = x.cuda(), y.cuda()", step, "loss.backward()", "optimizer.step()", then]
    lines = [
        ahead,
        f"model = {parts.get('model', 'nn.Linear(4, 2)')}.cuda()",
        f"optimizer = torch.optim.{parts.get('optimizer', 'SGD')}(model.parameters(), lr=0.1)",
        parts.get("loader", LOADER),
        parts.get("loop", "for x, y in loader:"),
        textwrap.indent("\n".join(filter(None, body)), "    "),
        after,
    ]
    return HEAD + "\n".join(filter(None, lines)) + "\n"


def migrated(workbench, source, *options):
    workbench.write("train.py", source)
    run = workbench.dpfix(*TO, "--fix", "train.py", *options)
    assert run.status == 0, run.out
    assert workbench.dpfix(*TO, "--diff", "train.py").raw == b""
    return workbench.read("train.py").decode()


SUM = "loss = F.cross_entropy(model(x), y, reduction='sum')"
STOPPER = """\
from elsewhere import score
class Stopper:
    def __call__(self, value):
        if value > 0.9:
            self.stop = True
stopper = Stopper()"""
EDITS = {
    "multi_gpu.shard(loader)": script(),
    "enumerate(tqdm(multi_gpu.shard(loader)))": script(
        ahead="from tqdm import tqdm", loop="for i, (x, y) in enumerate(tqdm(loader)):"
    ),
    "multi_gpu.shard(Prefetcher(loader))": script(
        ahead="from somewhere import Prefetcher", loop="for x, y in Prefetcher(loader):"
    ),
    "multi_gpu.synced(loss, summed=True)": script(SUM, optimizer="Adam"),
    "multi_gpu.mean(loss.item()) * multi_gpu.total(len(y))": script(
        ahead="seen = 0", then="seen += loss.item() * len(y)"
    ),
    "multi_gpu.anywhere(loss.isnan())": script(then="if loss.isnan():\n    break"),
    "multi_gpu.agree(time.time() > end)": script(
        ahead="end = 1e10", then="if time.time() > end:\n    break"
    ),
    "multi_gpu.per_rank(batch_size)": script(
        "loss = F.cross_entropy(model(x + torch.randn(batch_size, 4).cuda()), y)",
        ahead="batch_size = 8",
    ),
    "multi_gpu.counted(F.cross_entropy)(model(x), y)": script(ahead="PADDING = -100"),
    "multi_gpu.counted(F.mse_loss)": script(
        "known = y > 0\nloss = F.mse_loss(model(x)[known], y[known])"
    ),
    "multi_gpu.whole_mean(F.mse_loss(model(x), y)).sqrt()": script(
        "loss = F.mse_loss(model(x), y).sqrt()"
    ),
    "multi_gpu.whole(b.sum(dims), if_scalar=True)": script(
        "measure = overlap\nloss = measure(model(x), y, (-1, -2)).mean()",
        ahead="def overlap(a, b, dims):\n    return (a * b).sum(dims) / b.sum(dims)",
    ),
    "mask /= multi_gpu.whole_mean(mask.mean())": script(
        "mask = (y != 0).float()\nmask /= mask.mean()\nloss = (model(x) * mask).mean()"
    ),
    "if multi_gpu.agree(stopper.stop):": script(
        ahead=STOPPER, then="stopper(score(model))\nif stopper.stop:\n    break"
    ),
    "set_device(multi_gpu.own_gpu(1))": script(ahead="torch.cuda.set_device(1)"),
    "if not multi_gpu.ACTIVE:\n    os.environ": script(
        ahead="os.environ['CUDA_VISIBLE_DEVICES'] = '2'"
    ),
    "device_ids=multi_gpu.device_ids()": script(model="nn.DataParallel(nn.Linear(4, 2))"),
    "Parallel(nn.Linear(4, 2), device_ids=multi_gpu.device_ids())": script(
        ahead="class Parallel(nn.DataParallel):\n    pass", model="Parallel(nn.Linear(4, 2))"
    ),
    "DP(nn.Linear(4, 2), multi_gpu.device_ids([0, 1]), multi_gpu.own_gpu(0))": script(
        ahead="from torch.nn import DataParallel as DP", model="DP(nn.Linear(4, 2), [0, 1], 0)"
    ),
    "multi_gpu.tracker(wandb.init)()": script(ahead="import wandb\nwandb.init()"),
    "multi_gpu.on_main(os.mkdir)": script(after="os.mkdir('out')"),
    "multi_gpu.load('best.pt')": script(after="model.load_state_dict(torch.load('best.pt'))"),
    "DataLoader(torch.load('data.pt')": script(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_safe_patch_holds(workbench, edit):
    assert edit in migrated(workbench, EDITS[edit])


QUEUE = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.register_buffer('centre', torch.zeros(4))

    def forward(self, x):
        self.centre.add_(x[0])
        return self.fc(x - self.centre)
"""
DOUBTS = {
    "reduction='sum'": script(SUM),
    "y, reduction='sum'": script(
        f"{SUM} + sum(p.norm() for p in model.parameters())", optimizer="Adam"
    ),
    "a @ a.t()": script("a = model(x)\nloss = (a @ a.t()).mean()"),
    "einsum": script("a = model(x)\nloss = torch.einsum('nd,md->nm', a, a).mean()"),
    "cdist": script("loss = torch.cdist(model(x), y).mean()"),
    "arange": script("loss = F.cross_entropy(model(x), torch.arange(len(y)).cuda())"),
    "topk": script("loss = F.cross_entropy(model(x), y, reduction='none').topk(3)[0].mean()"),
    "std(0)": script("loss = model(x).std(0).mean()"),
    "roll": script("loss = F.mse_loss(model(x), y.roll(1, 0))"),
    "[y > 0].mean()": script("loss = model(x)[y > 0].mean()"),
    "/ y.sum()": script("loss = model(x).mean()\nif y.any():\n    loss = model(x).sum() / y.sum()"),
    "self.centre": script(ahead=QUEUE, model="Net()"),
}


@pytest.mark.parametrize("code", DOUBTS)
def test_a_change_to_the_maths_is_named_and_makes_the_fix_unsafe(workbench, code):
    workbench.write("train.py", DOUBTS[code])
    found = {finding["code"]: finding for finding in workbench.findings(*TO, "train.py")}
    assert code in DOUBTS[code].splitlines()[found["DPF702"]["line"] - 1]
    workbench.dpfix(*TO, "--fix", "train.py")
    assert not (workbench.root / "multi_gpu.py").exists()
    assert "multi_gpu.shard" in migrated(workbench, DOUBTS[code], "--unsafe-fixes")


REFUSALS = {
    "no batch to share": script(
        loader="x, y = torch.load('all.pt')", loop="for epoch in range(9):"
    ),
    "one sample at a time": script(loader=LOADER.replace("=8", "=1")),
    "carries state": script(
        "out, state = model(x, state)\nloss = out.mean()",
        ahead="state = None",
        model="nn.GRU(4, 4)",
    ),
    "searches by the loss": script(optimizer="LBFGS"),
    "values of the batch's own": script(then="torch.optim.Adam([x], lr=0.1).step()"),
    "no backward pass": HEAD + "from library import Trainer\n\nTrainer(nn.Linear(4, 2)).fit()\n",
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason_and_changes_nothing(workbench, reason):
    workbench.write("train.py", REFUSALS[reason])
    run = workbench.dpfix(*TO, "--fix", "--unsafe-fixes", "--output-format", "concise", "train.py")
    assert run.status == 1
    assert reason in run.out
    assert [path.name for path in workbench.root.iterdir()] == ["train.py"]
    assert workbench.read("train.py").decode() == REFUSALS[reason]


def test_a_program_that_trains_nothing_is_not_just_called_clean(workbench):
    workbench.write("show.py", HEAD + "print(nn.Linear(4, 2))\n")
    assert "nothing to migrate" in workbench.dpfix(*TO, "show.py").err


STEP = """\
import torch


class Model:
    def __init__(self):
        self.net = torch.nn.Linear(4, 2).cuda()
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)

    def learn(self, x):
        self.net(x.cuda()).mean().backward()
        self.optimizer.step()
"""
USES_STEP = f"{HEAD}{{}}\n{LOADER}\nfor x in loader:\n    model.learn(x)\n"
IMPORTS_STEP = USES_STEP.format("from step import Model\nmodel = Model()")


def test_the_patch_spans_the_imported_files_and_applies(workbench):
    workbench.write("lab/step.py", STEP)
    workbench.write("lab/train.py", IMPORTS_STEP)
    workbench.git("init")
    run = workbench.dpfix(*TO, "--diff", "lab/train.py")
    assert "`torchrun --nproc_per_node=gpu lab/train.py`" in run.err
    assert "adds `lab/multi_gpu.py`" in run.err
    assert not (workbench.root / "lab/multi_gpu.py").exists()
    subprocess.run(["git", "apply"], input=run.raw, cwd=workbench.root, check=True)
    assert b"multi_gpu.synced(" in workbench.read("lab/step.py")
    assert b"def synced(" in workbench.read("lab/multi_gpu.py")
    assert workbench.dpfix(*TO, "lab").status == 0


@pytest.mark.parametrize(
    ("files", "starts"),
    [
        ({"lab/__init__.py": "", "lab/train.py": script()}, ["lab/train.py", "-m lab.train"]),
        ({"lab/train.py": script()}, ["lab/train.py", "-m lab.train"]),
        ({"lab/step.py": STEP, "lab/train.py": IMPORTS_STEP}, ["lab/train.py"]),
        (
            {
                "lab/step.py": STEP,
                "lab/train.py": IMPORTS_STEP.replace("from step", "from lab.step"),
            },
            ["-m lab.train"],
        ),
        (
            {"lab/step.py": STEP, "lab/train.py": IMPORTS_STEP.replace("from step", "from .step")},
            ["-m lab.train"],
        ),
    ],
)
def test_the_helper_is_found_however_the_script_could_be_started(workbench, files, starts):
    pytest.importorskip("torch")
    for name, text in {"pyproject.toml": "", **files}.items():
        workbench.write(name, text)
    assert workbench.dpfix(*TO, "--fix", "lab/train.py").status == 0
    assert workbench.dpfix(*TO, "--diff", "lab/train.py").raw == b""
    workbench.write("lab/multi_gpu.py", "raise SystemExit('found the helper')\n")
    for start in starts:
        command = [sys.executable, *start.split()]
        done = subprocess.run(command, cwd=workbench.root, capture_output=True, text=True)
        assert done.stderr == "found the helper\n"


def test_a_script_on_standard_input_gets_advice_and_a_model_its_fix(workbench):
    run = workbench.dpfix(*TO, "--fix", "-", stdin=script().encode())
    assert (run.status, run.out) == (1, script())
    assert "Save standard input as a file" in run.err
    model = f"{HEAD}class Net(nn.Module):\n  def forward(self, x): return x.relu() + torch.ones(4)"
    assert "device=x.device" in workbench.dpfix(*TO, "--fix", "-", stdin=model.encode()).out


def test_a_module_that_is_imported_by_a_computed_name_is_migrated(workbench):
    workbench.write("models/__init__.py")
    workbench.write("models/plain.py", STEP)
    build = "import importlib\nmodel = importlib.import_module('models.' + input()).Model()"
    migrated(workbench, USES_STEP.format(build))
    assert b"multi_gpu.synced(" in workbench.read("models/plain.py")


def test_two_scripts_share_the_helper_and_the_edits(workbench):
    workbench.write("step.py", STEP)
    workbench.write("tune.py", IMPORTS_STEP)
    workbench.write("train.py", IMPORTS_STEP)
    assert workbench.dpfix(*TO, "--fix", ".").status == 0
    assert workbench.read("step.py").count(b"multi_gpu.synced(") == 1
    assert workbench.read("tune.py") == workbench.read("train.py")
    assert b"multi_gpu.shard(" in workbench.read("tune.py")


def test_a_job_that_starts_its_own_ranks_does_not_get_the_helper_by_a_shared_file(workbench):
    workbench.write("step.py", STEP)
    workbench.write("job.py", "import step, torch\ntorch.distributed.init_process_group('gloo')\n")
    workbench.write("train.py", IMPORTS_STEP)
    assert "starts ranks of its own" in workbench.dpfix(*TO, "--fix", "train.py").out
    assert workbench.read("step.py").decode() == STEP


def test_a_file_with_the_helpers_name_is_kept(workbench):
    workbench.write("multi_gpu.py", "MINE = 1\n")
    assert "multi_gpu_support.shard(" in migrated(workbench, script())
    assert workbench.read("multi_gpu.py") == b"MINE = 1\n"


def test_the_setting_does_what_the_option_does(workbench):
    workbench.write("pyproject.toml", '[tool.dpfix]\nto = "ddp"\n')
    workbench.write("train.py", script())
    (finding,) = workbench.findings("train.py")
    assert {edit["path"] for edit in finding["fix"]["cross_file_edits"]} == {
        "train.py",
        "multi_gpu.py",
    }


def test_line_endings_are_kept(workbench):
    fixed = migrated(workbench, script().replace("\n", "\r\n"))
    assert fixed.count("\n") == fixed.count("\r\n")
