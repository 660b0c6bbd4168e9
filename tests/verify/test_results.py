"""The verdict covers what a script prints and writes, under each way of protecting files."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from dpfix.verify.isolation.protection import UnprotectedError, choose_protection
from tests.verify import forks
from tests.verify.scripts import REPAIR, training_script

pytestmark = forks.needs_torch

WRITERS = {
    "checkpoint": "torch.save({'model': model.state_dict(), 'score': score}, 'out')",
    "whole model": "model.module.fc.bias.data += score; torch.save(model, 'out')",
    "text": "log = open('out', 'w'); print(score, file=log)",
    "at exit": "import atexit; atexit.register(lambda: open('out', 'w').write(str(score)))",
    "shell": "import os; os.system(f'echo {score} > a && tar czf out a && rm a')",
    "pickle": "import pickle; pickle.dump(KeyError(score), open('out', 'wb'))",
    "arrays": "import numpy; numpy.savez(open('out', 'wb'), scores=numpy.full(40, score))",
    "database": (
        "import sqlite3; database = sqlite3.connect('out')\n"
        "database.executescript(f'create table t (a); insert into t values ({score})')"
    ),
    "safetensors": (
        "import safetensors.torch as st; st.save_file({'score': torch.tensor([score])}, 'out')"
    ),
    "tensorboard": (
        "from torch.utils.tensorboard import SummaryWriter\n"
        "writer = SummaryWriter(); writer.add_scalar('score', score, 1)"
    ),
}
SCORE = "score = out.mean().item()\n"
HALVED = {**REPAIR, "out.mean().item()": "out[:4].mean().item()"}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_written_result_is_compared(verify, writer):
    if writer in ("safetensors", "tensorboard") and not find_spec(writer):
        pytest.skip(f"{writer} is not installed")
    right = verify(ending=SCORE + WRITERS[writer])
    assert (right.status, len(right.results.files)) == ("passed", 1), right.reason
    wrong = verify(HALVED, ending=SCORE + WRITERS[writer])
    assert (wrong.status, wrong.difference.kind) == ("failed", "file")


@pytest.mark.parametrize(
    "printer",
    [
        "print('score', score)",
        "import logging; logging.warning('score %s', score)",
        "print('score', score, file=open(1, 'w', closefd=False), flush=True)",
    ],
)
def test_a_printed_result_is_compared(verify, printer):
    verdict = verify(HALVED, ending=SCORE + printer)
    assert (verdict.status, verdict.difference.kind) == ("failed", "printed")
    assert verdict.difference.location == ("" if "open" in printer else "script.py:23")


def test_times_and_generated_names_are_no_false_alarm(verify):
    ending = """
import datetime, os, time, uuid
start = time.time()
time.sleep(1.1 * (out.grad_fn.name() == "GatherBackward"))
folder = f"runs/{datetime.datetime.now():%b%d_%H%M}_{uuid.uuid4().hex[:8]}"
os.makedirs(folder)
print(f"{int(time.time() - start)} passed, score {out.mean():.4f}, saved in {folder}")
torch.save({"weights": model.state_dict(), "at": time.time()}, f"{folder}/last.pt")
"""
    verdict = verify(result="print('rows', len(x)); return h", ending=ending)
    assert verdict.status == "passed", verdict.reason
    assert (verdict.results.lines, len(verdict.results.files)) == (1, 1)


def test_a_file_that_cannot_be_read_decides_nothing(verify):
    ending = SCORE + "import struct; open('out', 'wb').write(bytes(1) + struct.pack('d', score))"
    verdict = verify(HALVED, ending=ending)
    assert (verdict.status, verdict.results.unreadable) == ("untested", ["out"])


def test_the_gpus_random_states_are_named_and_pass(verify):
    verdict = verify(ending="torch.save({'rng': torch.cuda.get_rng_state_all()}, 'out')")
    assert verdict.status == "passed", verdict.reason
    assert verdict.warnings == ["not compared in out, as random states: rng.*"]


def test_a_save_that_only_a_long_training_makes_is_not_claimed(verify):
    ending = "if model.module.fc.bias.min() > 3: torch.save(model.state_dict(), 'good.pt')"
    verdict = verify(loss="-out.mean()", steps=50, ending=ending)
    assert verdict.reason.endswith("it did not reach the save of good.pt")


def test_a_short_run_says_what_it_did_not_reach(dpfix, forked, write_script):
    script = write_script("""
        model = nn.DataParallel(nn.Linear(4, 4)).cuda()
        for epoch in range(2):
            for x in torch.utils.data.DataLoader(torch.randn(16, 4), 8):
                model.train()(x.cuda()).sum().backward()
            model.eval()(x.cuda())
        torch.save(model.state_dict(), "last.pt")
    """)
    assert dpfix("verify", script, "--steps", 1).stdout.endswith(
        "matches for 1 step; it did not reach the last batch of an epoch, an evaluation, a save "
        "or the end of the script\n"
    )
    verdict = json.loads(dpfix("verify", script, "--steps", 4, "--output-format=json").stdout)
    assert verdict["not_reached"] == ["a save", "the end of the script"]
    assert verdict["stopped_after"] == 3
    assert json.loads(dpfix("verify", script, "--output-format=json").stdout)["not_reached"] == []


def test_the_error_behind_an_exit_is_named(verify):
    ending = "try: torch.ones(2) + torch.ones(2).cuda()\nexcept Exception: raise SystemExit(1)"
    after = verify(ending=ending).after
    assert "same device" in after.error and after.error.endswith("(then SystemExit: 1)")
    assert after.location == "script.py:22"


@pytest.fixture(params=["overlay", "landlock", "none"])
def protection(request):
    try:
        return choose_protection(request.param, str(Path.cwd()))
    except UnprotectedError as error:
        pytest.skip(str(error))


def test_a_project_works_under_each_protection(dpfix, forked, write_script, protection, tmp_path):
    ending = """
import os, sys, paths
for _ in torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1): pass
for path in (paths.HERE + "/a.pt", sys.argv[1] + "/b.pt", "large.pt"):
    torch.save(model.state_dict(), path)
"""
    write_script("import os; HERE = os.path.dirname(os.path.abspath(__file__))", "paths.py")
    script = write_script(training_script(ending=ending))
    with open("large.pt", "wb") as file:
        file.truncate(2**30)
    before = {path: path.stat().st_size for path in tmp_path.iterdir()}
    options = ["--protect-files", protection, "--output-format=json", "--", tmp_path]
    verdict = json.loads(dpfix("verify", tmp_path / script, *options).stdout)
    assert (verdict["status"], verdict["patched"]) == ("passed", ["script.py"]), verdict["reason"]
    assert verdict["before"]["location"] == "script.py:12"
    assert sorted(verdict["results"]["files"]) == ["a.pt", "b.pt", "large.pt"]
    assert {path: path.stat().st_size for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("protection", ["landlock"], indirect=True)
def test_a_write_that_landlock_refuses_is_explained(dpfix, write_script, protection, tmp_path):
    script = write_script(f"open('{tmp_path}/log', 'w')")
    done = dpfix("verify", script, "--protect-files", protection)
    assert "verify protects your files, and Landlock lets it write only to a copy" in done.stdout
    assert (done.returncode, Path("log").exists()) == (2, False)
