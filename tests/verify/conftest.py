import textwrap

import pytest

from dpfix.verify.protocol import Job
from tests.verify import forks

PRELUDE = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


@pytest.fixture
def write_script(tmp_path, monkeypatch):
    """Writes a file that starts with the usual imports, in the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(code, name="script.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(PRELUDE + textwrap.dedent(code))
        return name

    return write


@pytest.fixture
def trial(write_script):
    """Runs code on two GPUs, and returns the report."""

    def run(code, kind="virtual-cpu"):
        forks.require(kind)
        return forks.launch(Job(write_script(code), gpu_kind=kind, role="trial"))

    return run
