"""`dpfix run` in a fresh process, with this torch and with ones that differ from it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

ROOT = Path(__file__).parents[2]
TRAINING = """
    model = nn.DataParallel(nn.Linear(2, 2)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
"""
UNFAMILIAR = "dpfix does not work with torch"
CHANGES = {
    "a name that is imported is gone": ("del torch._C.DisableTorchFunction", UNFAMILIAR),
    "a name that is replaced is gone": (
        "import torch.utils.checkpoint as c; del c._allowed_determinism_checks_to_fns",
        UNFAMILIAR,
    ),
    "a replacement is no longer used": (
        "torch.nn.parallel.comm.scatter = lambda x, gpus, *rest: (x.cuda(),)",
        "self-check",
    ),
    "too old": ("torch.__version__ = type(torch.__version__)('2.3.1')", "2.4 or newer is needed"),
}


def run(script, folder, change=None):
    """`change` is made to torch as the child process starts."""
    if change:
        (folder / "sitecustomize.py").write_text(
            f"import sys\nif 'boot.py' in ' '.join(sys.orig_argv):\n    import torch; {change}\n"
        )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    command = [sys.executable, "-m", "dpfix", "run", "--gpu-kind", "virtual-cpu", script]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_trains_when_torch_imports_its_compiler_late(write_script, tmp_path):
    """The other tests import torch._dynamo first, so it never sees the replacements."""
    done = run(write_script(TRAINING), tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", CHANGES)
def test_an_unfamiliar_torch_gets_one_line(write_script, tmp_path, name):
    change, clue = CHANGES[name]
    done = run(write_script(TRAINING), tmp_path, change)
    [line] = done.stderr.splitlines()
    assert clue in line
    assert done.returncode == 2
