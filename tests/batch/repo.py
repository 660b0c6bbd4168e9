"""Real git repositories, and small models to put in them."""

import os
import subprocess
from pathlib import Path

ISOLATED_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

HEADER = 'import torch\nimport torch.nn as nn\n\ndevice = torch.device("cuda:0")\n'


def model(name="Net", device="device"):
    """Ten lines. With the default device, the ninth has a fault with a one-line fix."""
    return f"""

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        noise = torch.randn(x.size(0), 4).to({device})
        return self.fc(x) + noise
"""


BROKEN = HEADER + model()
FIXED = HEADER + model(device="x.device")
FAULT_LINE = 13

HAS_A_NOTE = """\
import torch

model = torch.nn.DataParallel(torch.nn.Linear(4, 2).cuda())
model.load_state_dict(torch.load("net.pt"))
torch.save(model.state_dict(), "net.pt")
"""
NEEDS_A_PERSON = """\
import torch
import torch.nn as nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x), 3


net = nn.DataParallel(Net()).cuda()
net(torch.randn(8, 4).cuda())
"""


def write_files(folder, files):
    """Content is text, bytes, or None to delete the file."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder)


class Repo:
    def __init__(self, path, files):
        self.path = Path(path)
        self.path.mkdir(parents=True)
        self.git("init", "--initial-branch=main")
        self.commit(files)

    def commit(self, files):
        write_files(self.path, files)
        self.git("add", "--all", "--force")
        self.git("commit", "--allow-empty", "--message=Change")

    def git(self, *arguments, stdin=None):
        return self.git_bytes(*arguments, stdin=stdin).decode().removesuffix("\n")

    def git_bytes(self, *arguments, stdin=None):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        done = subprocess.run(
            ["git", "--literal-pathspecs", *identity, *arguments],
            cwd=self.path,
            env={**os.environ, **ISOLATED_GIT},
            input=stdin,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout
