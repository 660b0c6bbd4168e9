"""Scripts as people write and run them: their files, their input, their output and their end."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.verify import forks
from tests.verify.scripts import scratch_files

pytestmark = forks.needs_torch

MODEL = """
import os, sys
model = nn.DataParallel(nn.Linear(4, 4)).cuda()
def step(rows=8):
    model(torch.randn(rows, 4).cuda()).sum().backward()
"""
DPFIX = [sys.executable, "-m", "dpfix"]


def files_under(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_files_are_left_as_they_were(dpfix, forked, write_script, tmp_path):
    script = write_script(
        MODEL
        + """
assert open("best.pt").read() == "trained"
os.makedirs("runs/first")
os.remove("notes.txt")
with open("results.csv", "w") as log:
    for number in range(3):
        step()
        print(number, file=log)
        torch.save(model.state_dict(), "best.pt")
model.load_state_dict(torch.load("best.pt"))
"""
    )
    for name in ("best.pt", "results.csv", "notes.txt"):
        Path(name).write_text("trained")
    before = files_under(tmp_path)
    assert dpfix("verify", script).returncode == 0
    assert files_under(tmp_path) == before


def test_a_module_of_a_package(dpfix, forked, write_script):
    write_script(MODEL + "def shift(x): return x + torch.ones(4).to('cuda:0')", "pkg/net.py")
    write_script("from .net import *\nassert sys.argv[1:] == ['-x']\nstep()", "pkg/train.py")
    assert dpfix("verify", "-m", "pkg.train", "--", "-x").returncode == 0
    assert dpfix("run", "-m", "pkg.train", "-x").returncode == 0
    assert "run it as a module, with -m" in dpfix("verify", "pkg/train.py").stdout
    missing = dpfix("verify", "-m", "pkg.nothing")
    assert missing.stdout.endswith("Could not test: -m pkg.nothing: No module named pkg.nothing\n")


def test_each_run_gets_the_answers_that_were_given_once(write_script):
    script = write_script(MODEL + "step(int(input('Rows? ')))\nstep(int(sys.stdin.readline()))")
    command = [*DPFIX, "verify", script, "--output-format", "json"]
    done = subprocess.run(command, input=b"6\n3\n", capture_output=True)
    verdict = json.loads(done.stdout)
    assert verdict["status"] == "passed"
    assert [share["rows"] for share in verdict["split"]["rows"]] == [[3, 3], [2, 1]]


def test_a_question_with_no_answer_is_no_failure(write_script):
    command = [*DPFIX, "verify", write_script("input('Continue? ')")]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 2
    assert "the script asks for input" in done.stdout


def test_streams_of_the_scripts_own(dpfix, run_script, forked, write_script):
    tee = "class Tee:\n    def write(self, text): pass\nsys.stdout = sys.stderr = Tee()\n"
    script = write_script(MODEL + tee + "step(); step()\nsys.stdout = sys.__stdout__")
    assert dpfix("verify", script, "--steps", 1).returncode == 0
    assert "2 of 2 calls were split" in run_script(script)[1]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_the_script_and_its_files_go_with_dpfix(write_script, tmp_path, number):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    script = write_script("""
        import os, tempfile, time
        open("script.py", "w").close()
        os.mkdir(os.path.join(tempfile.gettempdir(), f"pid-{os.getpid()}"))
        time.sleep(200)
    """)
    before = files_under(tmp_path)
    process = subprocess.Popen(
        [*DPFIX, "verify", script],
        env={**os.environ, "TMPDIR": temporary},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Even under nohup.
    )
    wait_until(lambda: scratch_files(temporary, "pid-*"))
    [marker] = scratch_files(temporary, "pid-*")
    state = ["ps", "-o", "stat=", "-p", marker.removeprefix("pid-")]
    process.send_signal(number)
    process.wait()
    wait_until(lambda: subprocess.run(state, capture_output=True).stdout[:1] in (b"", b"Z"))
    wait_until(lambda: not any(temporary.iterdir()))
    assert files_under(tmp_path) == before


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        (
            MODEL + "step(); step(); step(3); step(1)",
            [
                "3 of 4 calls were split; "
                "rows on each GPU: 4 + 4 (2 calls), 2 + 1 (1 call), 1 (1 call)"
            ],
        ),
        ("", ["warning: nothing is wrapped in DataParallel"]),
        (
            MODEL + "model = model.module; step()",
            [
                "warning: the DataParallel around Linear is never called",
                "warning: one GPU did all the training: no backward pass went through a split call",
            ],
        ),
    ],
)
def test_run_says_how_the_gpus_were_used(run_script, write_script, code, ending):
    _, said = run_script(write_script(code))
    assert said.splitlines()[1:] == [f"dpfix: {line}" for line in ending]


def test_the_table_shows_losses_the_place_and_remaining_findings(dpfix, forked, write_script):
    script = write_script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.GRU(4, 4)
            def forward(self, x):
                return self.rnn(x)[0]
        nn.DataParallel(Net().cuda())(torch.randn(8, 6, 4)).sum().backward()
    """)
    lines = dpfix("verify", script).stdout.splitlines()
    rows = {line[:13].strip(): line[13:] for line in reversed(lines) if line}
    assert rows["loss"].split() == ["step", "1", "GPU", "2", "GPUs"]
    assert rows[""].endswith("<- they part here")
    assert rows["where"] == "script.py:10, Net.rnn (gru)"
    assert rows["findings"].startswith("script.py:10: DPF502 ")


def test_json_keeps_the_fields_of_the_first_release(dpfix, forked, write_script):
    done = dpfix("verify", write_script(MODEL + "step()"), "--output-format", "json")
    verdict = json.loads(done.stdout)
    assert verdict.keys() >= {
        *("version", "status", "reason", "gpus", "gpu_kind", "patched", "before", "after"),
        *("comparison", "without_gradient", "state_dict"),
    }
    assert verdict["before"] == {"status": "passed", "error": None, "location": None, "calls": 1}
    assert (
        verdict["comparison"].items()
        >= {
            "calls": 1,
            "outputs_match": True,
            "gradients_match": True,
            "difference": None,
            "note": None,
        }.items()
    )
