"""Starts programs in processes of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PUBLIC = sorted(
    name
    for path in (ROOT / "dpfix/transforms/migration/helper").glob("*.py")
    for name in re.findall(r"(?m)^def ([a-z]\w*)", path.read_text())
)
"""The helper's functions."""


def python(folder, *arguments, **more_variables):
    variables = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **variables, **more_variables},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_ranks(folder, count, script, **variables):
    """On virtual GPUs. With a count of one, it is plain Python."""
    options = ["--gpu-kind", "virtual-cpu", "--gpus", str(count), *["--torchrun"] * (count > 1)]
    return python(folder, "-m", "dpfix", "run", *options, script, **variables)
