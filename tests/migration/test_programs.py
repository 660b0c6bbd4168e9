"""Each program of the corpus gets its expected patch, and then ends as it did on one GPU."""

import ast
import math
import os
import re
import shutil

import pytest

from dpfix.transforms.migration.helper_text import helper_text
from tests.migration.ranks import PUBLIC, ROOT, as_ranks, python
from tests.verify.forks import needs_torch
from tests.workbench import Workbench

CORPUS = ROOT / "corpus" / "migrate"
NAMES = sorted(folder.name for folder in CORPUS.iterdir() if folder.is_dir())

# Starting ranks takes longer than all the training, so one start serves every program.
RUN_ALL = f"""\
import contextlib, os, runpy, sys
import multi_gpu

multi_gpu.start()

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


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 1)

    def forward(self, x, y=None):
        return self.fc(x) if y is None else (self.fc(x) - y).square().mean()


torch.manual_seed(0)
device = "cuda:0" if torch.cuda.is_available() else "cpu"
model = torch.compile(Net().to(device), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(TensorDataset(torch.randn(22, 3), torch.randn(22, 1)), 7, shuffle=True)
for epoch in range(2):
    for x, y in loader:
        loss = model(x.to(device), y.to(device)) + model(x.to(device)).square().mean()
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


def patch_of(workbench):
    """Without the helper, which has its own tests."""
    run = workbench.dpfix("--to", "ddp", "--diff", "main.py")
    return re.sub(r"(?m)^--- /dev/null\n.*\n@@.*\n(\+.*\n)*", "", run.out)


@pytest.mark.parametrize("name", NAMES)
def test_the_patch_is_the_expected_one_and_final(workbench, name):
    shutil.copytree(CORPUS / name, workbench.root, dirs_exist_ok=True)
    expected = CORPUS / f"{name}.patch"
    if os.environ.get("UPDATE_PATCHES"):
        expected.write_text(patch_of(workbench))
    assert patch_of(workbench) == expected.read_text()
    before = set(workbench.codes("."))
    workbench.dpfix("--to", "ddp", "--fix", "main.py")
    assert workbench.dpfix("--to", "ddp", "--diff", ".").raw == b""
    assert set(workbench.codes(".")) <= before


@pytest.mark.parametrize("name", NAMES)
def test_a_twin_whose_variables_have_other_names_gets_the_same_edits(workbench, name):
    shutil.copytree(CORPUS / name, workbench.root, dirs_exist_ok=True)
    tree = ast.parse(workbench.read("main.py"))
    nodes = list(ast.walk(tree))
    fields = {s.target.id for s in nodes if isinstance(s, ast.AnnAssign)}
    kept = {"self", *fields, *(node.arg for node in nodes if isinstance(node, ast.keyword))}
    stored = (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    parameters = (node.arg for node in nodes if isinstance(node, ast.arg))
    names = {old: f"v{at}" for at, old in enumerate(sorted({*stored, *parameters} - kept))}
    for node in nodes:
        if field := {ast.Name: "id", ast.arg: "arg"}.get(type(node)):
            setattr(node, field, names.get(getattr(node, field), getattr(node, field)))
    workbench.write("main.py", ast.unparse(tree))
    patches = (patch_of(workbench), (CORPUS / f"{name}.patch").read_text())
    twin, expected = (re.findall(r"multi_gpu\.\w+", patch) for patch in patches)
    assert twin == expected


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder and the output of the original, and of the migrated program started both ways."""
    found = {}
    for way, count in {"original": 1, "plain": 1, "ranks": 3}.items():
        folder = tmp_path_factory.mktemp(way).resolve()
        for name in NAMES:
            shutil.copytree(CORPUS / name, folder / name)
            (folder / name / "pyproject.toml").touch()
            if way != "original":
                Workbench(folder / name).dpfix("--to", "ddp", "--fix", "main.py")
                assert (folder / name / "multi_gpu.py").exists()
        (folder / "all.py").write_text(RUN_ALL)
        (folder / "multi_gpu.py").write_text(helper_text(PUBLIC))
        # With one hash seed the ranks are forked, and need no restart. The scenarios have none.
        parts = as_ranks(folder, count, "all.py", PYTHONHASHSEED="0").split("## ")[1:]
        found[way] = folder, dict(part.split("\n", 1) for part in parts)
    return found


def written(folder):
    paths = (path for path in folder.rglob("*") if path.suffix not in (".py", ".pyc"))
    return {path.relative_to(folder): path for path in paths if path.is_file()}


def assert_same_weights(ours, theirs):
    import torch
    from torch.utils._pytree import tree_flatten

    ours, theirs = (tree_flatten(torch.load(path, map_location="cpu")) for path in (ours, theirs))
    assert ours[1] == theirs[1]
    for one, other in zip(ours[0], theirs[0], strict=True):
        if isinstance(one, str):
            assert one == other
        else:
            torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-4)


def assert_same_text(ours, theirs):
    """Apart from rounding."""
    ours, theirs = (re.split(r"(-?\d+\.\d+)", text) for text in (ours, theirs))
    assert ours[::2] == theirs[::2]
    for one, other in zip(ours[1::2], theirs[1::2], strict=True):
        assert math.isclose(float(one), float(other), rel_tol=1e-3, abs_tol=2e-4)


@needs_torch
@pytest.mark.parametrize("way", ["plain", "ranks"])
@pytest.mark.parametrize("name", NAMES)
def test_it_prints_and_writes_what_the_original_does(runs, name, way):
    (old, old_output), (new, new_output) = runs["original"], runs[way]
    assert_same_text(new_output[name], old_output[name])
    expected, files = written(old / name), written(new / name)
    assert files.keys() == expected.keys()
    for relative, path in files.items():
        if way == "plain":
            assert path.read_bytes() == expected[relative].read_bytes(), relative
        elif path.suffix in (".pt", ".pth"):
            assert_same_weights(path, expected[relative])
        else:
            assert_same_text(*(file.read_text("latin-1") for file in (path, expected[relative])))


@needs_torch
def test_a_compiled_model_runs_under_torchrun_itself(workbench):
    workbench.write("train.py", ON_THE_CPU)
    expected = python(workbench.root, "train.py", "one.pt")
    assert workbench.dpfix("--to", "ddp", "--fix", "train.py").status == 0
    assert python(workbench.root, "-c", TORCHRUN, "train.py", "two.pt") == expected
    assert_same_weights(workbench.root / "two.pt", workbench.root / "one.pt")
