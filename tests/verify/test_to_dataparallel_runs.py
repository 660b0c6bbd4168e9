"""Programs that `--to dataparallel` has changed train on both GPUs, and end as they did on one."""

import pytest

from dpfix.verify.protocol import Job
from tests.rules.test_to_dataparallel import SAFE, TO, script
from tests.verify import forks

pytestmark = forks.needs_torch

RUN = ["keyword", "loss in forward", "tensor made in forward", "second GPU", "comprehension"]


def train(workbench, capfd, source, gpus):
    """The report, and the weights that training ends with."""
    seeded = source.replace("xs, ys =", "torch.manual_seed(0)\nxs, ys =")
    path = workbench.write("run.py", seeded + "print(*model.fc.weight.flatten().tolist())\n")
    report = forks.launch(Job(str(path), gpus=gpus, gpu_kind="virtual-cpu", role="trial"))
    return report
