import subprocess
import textwrap
from contextlib import nullcontext
from dataclasses import replace

import pytest

from dpfix.cli import dispatch
from dpfix.verify import cli
from dpfix.verify.protocol import Job
from dpfix.verify.verdict.driver import decide
from dpfix.verify.verdict.replicas import Replicas
from tests.verify import forks
from tests.verify.scripts import REPAIR, patch_with, training_script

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


@pytest.fixture
def verify(write_script):
    """Verifies a training script with a patch that the test writes, so that it can be a bad one."""

    def run(patch=REPAIR, script=None, limit=None, model=None, inputs=(), gpus=2, **gaps):
        written = write_script(training_script(**gaps))
        job = Job(
            script or written, [], gpus, "virtual-cpu", steps=limit, model=model, inputs=inputs
        )
        job = replace(job, protection=forks.best_protection())
        return decide(job, forks.launch, patch_with(patch), Replicas)

    return run


@pytest.fixture
def dpfix(capfd):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            dispatch(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return subprocess.CompletedProcess(arguments, stop.value.code, out, err)

    return run


@pytest.fixture
def run_script():
    """As `dpfix run` does, but with no import of torch. Gives the status and all the output."""
    return lambda script, *args, **options: forks.run(
        Job(script, list(args), gpu_kind="virtual-cpu", **options)
    )


@pytest.fixture
def forked(monkeypatch):
    """Spares each of verify's runs the import of torch."""
    monkeypatch.setattr(cli, "Launcher", lambda *settings: nullcontext(forks.launch))
