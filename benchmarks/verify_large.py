"""Measures `verify --to ddp --steps 3` on a model of 100 million parameters, against a plain run.

python benchmarks/verify_large.py

The plain run is `dpfix run --gpus 1` of the same script, for three steps. CPU time covers every
process. Memory is the peak of the processes' summed proportional set sizes, so it needs Linux.
"""

import ctypes
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

SCRIPT = """\
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
rows = 32 * int(sys.argv[1])
loader = DataLoader(TensorDataset(torch.randn(rows, 2048), torch.randn(rows, 2048)), 32)
model = nn.Sequential(*(part for _ in range(24) for part in (nn.Linear(2048, 2048), nn.GELU())))
model = model.cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for x, y in loader:
    loss = nn.functional.mse_loss(model(x.cuda()), y.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.4f}")
"""
_SET_CHILD_SUBREAPER = 36


def megabytes_under(process: int) -> float:
    with suppress(OSError):
        tasks = Path(f"/proc/{process}/task").iterdir()
        children = [
            int(child) for task in tasks for child in (task / "children").read_text().split()
        ]
        own = re.search(r"Pss: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text())
        return (int(own[1]) / 1024 if own else 0) + sum(map(megabytes_under, children))
    return 0


def measure(folder: str, command: str) -> tuple[float, float]:
    """CPU seconds and megabytes."""
    before, peak = sum(os.times()[2:4]), 0.0
    arguments = [sys.executable, "-m", "dpfix", *command.split()]
    with subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL) as dpfix:
        while dpfix.poll() is None:
            peak = max(peak, megabytes_under(dpfix.pid))
            time.sleep(0.1)
    if dpfix.returncode:
        sys.exit(f"dpfix {command} exited with {dpfix.returncode}")
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(os.times()[2:4]) - before, peak


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # Or an orphan's time would not be counted.
    with TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        plain = measure(folder, "run --gpu-kind virtual-cpu --gpus 1 train.py 3")
        verify = measure(folder, "verify --gpu-kind virtual-cpu --to ddp --steps 3 train.py -- 10")
    for name, unit, one, other in zip(("CPU", "memory"), ("s", "MB"), plain, verify, strict=True):
        print(f"{name}: plain {one:.1f} {unit}, verify {other:.1f} {unit}, ratio {other / one:.2f}")


if __name__ == "__main__":
    main()
