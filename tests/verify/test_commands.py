"""`dpfix run` and `dpfix verify`, as a user types them."""

import json
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.verify import forks

pytestmark = forks.needs_torch

CORPUS = Path(__file__).parents[2] / "corpus"


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env" / "bin" / "python"


def test_run_passes_arguments_output_and_status_through(dpfix, write_script):
    write_script("GREETING = 'hello'", "tools/sibling.py")
    code = """
        import sys, sibling
        torch.optim.SGD(nn.Linear(1, 1).cuda().parameters())  # Imports much of torch, late.
        print(sibling.GREETING, __name__, sys.argv, torch.cuda.device_count())
        sys.exit(7)
    """
    script = write_script(code, "tools/go.py")
    done = dpfix("run", "--gpus", 3, "--gpu-kind", "virtual-cpu", script, "--gpus", 9, "-h")
    assert done.stdout == "hello __main__ ['tools/go.py', '--gpus', '9', '-h'] 3\n"
    assert done.stderr == "dpfix: running on 3 virtual GPUs, backed by the CPU\n"
    assert done.returncode == 7


def test_run_warns_in_plain_words_in_a_python_without_dpfix(dpfix, write_script, bare_python):
    [site] = bare_python.parents[1].glob("lib/*/site-packages")
    for package in Path(find_spec("torch").origin).parents[1].iterdir():
        if not any(part in package.name for part in ("dpfix", "typer", "libcst", "unidiff")):
            (site / package.name).symlink_to(package)
    script = write_script("""
        class Count(nn.Module):
            def forward(self, words):
                return torch.ones(len(words)).cuda()
        for _ in range(2):
            nn.DataParallel(Count())(["a", "b"])
        nn.DataParallel(nn.DataParallel(nn.Linear(2, 2))).cuda()(torch.ones(8, 2))
    """)
    done = dpfix("run", "--python", bare_python, script)
    assert done.stderr.count("the input of Count (list) holds no tensor that can be split") == 1
    assert "Linear is wrapped in DataParallel twice" in done.stderr
    assert done.returncode == 1


def test_real_gpus_are_never_replaced_in_silence(dpfix, write_script):
    done = dpfix("run", "--gpus", 64, "--gpu-kind", "real", write_script("print('ran')"))
    assert done.stderr.startswith("dpfix: --gpu-kind real needs 64 real GPUs, but torch sees ")
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("command", ["run", "verify"])
def test_without_torch(dpfix, write_script, bare_python, command):
    done = dpfix(command, "--python", bare_python, write_script(""))
    [line] = (done.stdout + done.stderr).splitlines()
    assert "cannot import torch" in line
    assert done.returncode == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "missing.py: No such file or directory"),
        (["verify", "."], ".: Is a directory"),
        (["run", "--python", "nowhere", "script.py"], "--python nowhere: no such program"),
        (["verify", "script.py", "--model", "Net()"], "--model and --input need each other"),
    ],
)
def test_bad_usage(dpfix, write_script, arguments, message):
    write_script("")
    done = dpfix(*arguments)
    assert (done.returncode, done.stderr) == (2, f"dpfix: {message}\n")


@pytest.mark.parametrize(
    ("code", "options", "cause"),
    [
        ("while True: pass", ["--timeout", 1], "still running after 1 s"),
        ("import os; os._exit(3)", [], "ended early (exit status 3)"),
    ],
)
def test_verify_says_how_its_process_ended(dpfix, write_script, code, options, cause):
    done = dpfix("verify", write_script(code), *options)
    assert cause in done.stdout.splitlines()[-1].partition("Could not test: ")[2]
    assert done.returncode == 2


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def broken(:", "script.py: "),
        ("import argparse; argparse.ArgumentParser().parse_args()", "unrecognized"),
    ],
)
def test_verify_says_why_the_script_could_not_start(dpfix, forked, write_script, code, cause):
    done = dpfix("verify", write_script(code), "--", "-x")
    assert cause in done.stdout.splitlines()[-1].partition("Could not test: ")[2]
    assert done.returncode == 2


def test_verify_proves_the_card_and_leaves_it_alone(dpfix, forked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CORPUS / "fix" / "card.py", tmp_path)
    done = dpfix("verify", "card.py", "--output-format", "json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["version"], verdict["status"]) == (0, 1, "passed")
    assert verdict["patched"] == ["card.py"]
    assert (verdict["before"]["status"], verdict["after"]["status"]) == ("failed", "passed")
    assert verdict["comparison"]["outputs_match"] and verdict["comparison"]["gradients_match"]
    assert len(verdict["state_dict"]["added"]) == 4
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [
        (CORPUS / "fix" / "card.py").read_bytes()
    ]


def test_verify_patches_imported_files(dpfix, forked, write_script):
    layer = """
        class Shift(nn.Linear):
            def forward(self, x):
                return super().forward(x) + torch.ones(2).to("cuda:0")
    """
    write_script(layer, "layers.py")
    main = "from layers import Shift\nnn.DataParallel(Shift(2, 2)).cuda()(torch.ones(4, 2))"
    done = dpfix("verify", write_script(main))
    assert "patched      layers.py\n" in done.stdout
    assert "Verified: the patched code runs and matches" in done.stdout


def test_verify_fails_a_batch_object_that_is_not_split(dpfix, forked, write_script):
    script = write_script("""
        from types import SimpleNamespace
        class Reader(nn.Linear):
            def forward(self, batch):
                return super().forward(batch.text)
        nn.DataParallel(Reader(2, 2)).cuda()(SimpleNamespace(text=torch.ones(4, 2).cuda()))
    """)
    done = dpfix("verify", script, "--gpu-kind", "virtual-cpu")
    assert "GPUs         2 virtual GPUs, backed by the CPU\n" in done.stdout
    assert "dpfix explain DPF501" in done.stdout
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("present", "kind"), [(0, "virtual-cpu"), (1, "virtual-gpu"), (2, "real"), (8, "real")]
)
def test_the_best_kind_is_chosen(present, kind):
    from dpfix.verify.child.gpu_choice import choose_kind

    assert choose_kind("auto", 2, present) == kind


def test_the_parent_never_imports_torch():
    imports = (
        "import sys, dpfix.verify.cli, dpfix.verify.json_report; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", imports], cwd=CORPUS.parent).returncode == 0
