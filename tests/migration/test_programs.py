"""Programs that `--to ddp` has changed end on two ranks as they did on one GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.verify.forks import needs_torch
from tests.workbench import Workbench

pytestmark = needs_torch

ROOT = Path(__file__).parents[2]
CORPUS = ROOT / "corpus" / "migrate"
NAMES = sorted(folder.name for folder in CORPUS.iterdir())

# Starting ranks takes longer than all the training, so one start serves every program.
RUN_ALL = f"""\
import contextlib, os, runpy, sys

for name in {NAMES}:
    with contextlib.chdir(os.path.join(os.path.dirname(os.path.abspath(__file__)), name)):
        sys.path.insert(0, os.getcwd())
        print("##", name)
        runpy.run_path("main.py", run_name="__main__")
"""

ON_THE_CPU = """\
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = "cuda:0" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(3, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(TensorDataset(torch.randn(22, 3), torch.randn(22, 1)), 7, shuffle=True)
for epoch in range(2):
    for x, y in loader:
        loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{loss.item():.4f}")
torch.save(model.state_dict(), sys.argv[1])
"""

# torchrun's store would listen on every address. It shares one that its process has already.
TORCHRUN = """\
import socket, sys
from torch.distributed import TCPStore, run

server = socket.create_server(("127.0.0.1", 0))
port = server.getsockname()[1]
options = {"is_master": True, "multi_tenant": True, "master_listen_fd": server.detach()}
store = TCPStore("127.0.0.1", port, **options)
run.main(["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}", *sys.argv[1:]])
"""


def python(folder, *arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": loopback,
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder and the output of the original, and of the migrated program started both ways."""
    found = {}
    for way, options in {"original": "1", "plain": "1", "ranks": "2 --torchrun"}.items():
        folder = tmp_path_factory.mktemp(way).resolve()
        for name in NAMES:
            shutil.copytree(CORPUS / name, folder / name)
            (folder / name / "pyproject.toml").touch()
            if way != "original":
                assert Workbench(folder / name).dpfix("--to", "ddp", "--fix", "main.py").status == 0
        (folder / "all.py").write_text(RUN_ALL)
        command = f"-m dpfix run --gpu-kind virtual-cpu --gpus {options} all.py"
        parts = python(folder, *command.split()).split("## ")[1:]
        found[way] = folder, dict(part.split("\n", 1) for part in parts)
    return found


def written(folder):
    paths = (path for path in folder.rglob("*") if path.suffix not in (".py", ".pyc"))
    return {path.relative_to(folder): path for path in paths if path.is_file()}


def assert_same_weights(ours, theirs):
    import torch

    ours, theirs = (torch.load(path, map_location="cpu") for path in (ours, theirs))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("way", ["plain", "ranks"])
@pytest.mark.parametrize("name", NAMES)
def test_it_prints_and_writes_what_the_original_does(runs, name, way):
    (old, old_output), (new, new_output) = runs["original"], runs[way]
    assert new_output[name] == old_output[name]
    expected, files = written(old / name), written(new / name)
    assert files.keys() == expected.keys()
    for relative, path in files.items():
        if path.suffix == ".pt" and way == "ranks":
            assert_same_weights(path, expected[relative])
        else:
            assert path.read_bytes() == expected[relative].read_bytes(), relative


def test_it_runs_under_torchrun_itself(workbench):
    workbench.write("train.py", ON_THE_CPU)
    expected = python(workbench.root, "train.py", "one.pt")
    assert workbench.dpfix("--to", "ddp", "--fix", "train.py").status == 0
    assert python(workbench.root, "-c", TORCHRUN, "train.py", "two.pt") == expected
    assert_same_weights(workbench.root / "two.pt", workbench.root / "one.pt")
