"""`verify --against REV` holds a repair by hand to the code that was committed."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x, y):
        return F.cross_entropy(2 * F.dropout(self.norm(self.fc(x))), y)
"""
TRAINING = """
from net import Net
model = Net().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
while True:
    optimizer.zero_grad()
    model(torch.randn(7, 4).cuda(), torch.randint(3, [7]).cuda()).backward()
    optimizer.step()
    with torch.no_grad():
        getattr(model, "module", model)(torch.randn(2, 4).cuda(), torch.randint(3, [2]).cuda())
"""
WRAP = {"= Net().cuda()": "= nn.DataParallel(Net().cuda())", ".backward()": ".mean().backward()"}
PER_SAMPLE = {", y)\n": ", y, reduction='none')\n"}


def git(*arguments):
    identity = ["-c", "user.name=dpfix", "-c", "user.email=dpfix@example.invalid"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def edited(dpfix, forked, write_script):
    """Commits a one-GPU program, edits it, and verifies that."""
    files = [Path(write_script(MODEL, "net.py")), Path(write_script(TRAINING))]
    git("init")
    git("add", ".")
    git("commit", "-m", "Train on one GPU")

    def run(replacements, *, module="net"):
        for file in files:
            text = file.read_text().replace("from net", f"from {module}")
            for old, new in replacements.items():
                text = text.replace(old, new)
            file.write_text(text)
        files[0].rename(f"{module}.py")
        options = ["--against", "HEAD", "--steps", 3, "--output-format", "json"]
        return json.loads(dpfix("verify", "script.py", *options).stdout)

    return run


def test_a_right_repair_that_changes_what_forward_returns(edited):
    verdict = edited({**WRAP, **PER_SAMPLE})
    assert verdict["status"] == "passed", verdict
    assert verdict["against"]["revision"] == "HEAD"
    assert [step["matches"] for step in verdict["comparison"]["steps"]] == [True] * 3


def test_a_file_and_a_layer_that_were_renamed(edited):
    verdict = edited({**WRAP, **PER_SAMPLE, "self.fc": "self.project"}, module="tagger")
    assert verdict["status"] == "passed", verdict


@pytest.mark.parametrize("mistake", [{}, {**PER_SAMPLE, "2 * F": "3 * F"}])
def test_a_wrong_repair(edited, mistake):
    verdict = edited({**WRAP, **mistake})
    difference = verdict["comparison"]["first_difference"]
    assert (verdict["status"], difference["kind"], difference["step"]) == ("failed", "loss", 1)
    assert difference["location"] == "net.py:12"


def test_revisions_that_cannot_be_used(edited, dpfix, write_script):
    unknown = dpfix("verify", "script.py", "--against", "v9")
    assert (unknown.returncode, unknown.stderr) == (2, "dpfix: --against v9: no such revision\n")
    untracked = dpfix("verify", write_script("", "new.py"), "--against", "HEAD")
    assert untracked.stderr == "dpfix: --against HEAD: new.py is not in that revision\n"


def test_outside_a_repository(dpfix, write_script):
    done = dpfix("verify", write_script(""), "--against", "HEAD")
    assert (done.returncode, "not a git repository" in done.stderr) == (2, True)
