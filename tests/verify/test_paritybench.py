"""The paritybench script, on a tiny suite of the same layout and with a deliberately poor patch."""

import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from scripts.paritybench.reach import cases_reaching_the_patch
from tests.verify import forks

pytestmark = [
    forks.needs_torch,
    pytest.mark.skipif(not find_library("seccomp"), reason="libseccomp is not installed"),
]

RESULTS = {
    "Repaired": "x + torch.ones(4)",
    "Broken": "x + torch.zeros(4)",
    "Harmed": "x.relu()",
    "Altered": "x * 2",
    "Writes": "open('written', 'w')",
    "Connects": "socket.socket()",
    "Crashes": "os._exit(1)",
    "Fine": "x",
}

DRIVER = """
import scripts.paritybench.__main__ as script

script._patch = lambda file, unsafe_fixes: (
    file.source.replace(b"ones(4)", b"ones(4).to(x)")
    .replace(b"x.relu()", b"x.relu().cpu()")
    .replace(b"x * 2", b"x * 3")
)
sys.exit(script.main())
"""


def test_every_verdict(tmp_path):
    suite = tmp_path / "generated"
    suite.mkdir()
    lines = ["import os, socket, torch, no_such_package", "from torch._gone import anything"]
    for name, result in RESULTS.items():
        lines += [f"class {name}(torch.nn.Module):", f"    def forward(self, x): return {result}"]
    cases = (
        f"    ({name},\n     lambda: ([], {{}}), lambda: ([torch.rand(4, 4)], {{}}), True),"
        for name in RESULTS
    )
    (suite / "test_a.py").write_text("\n".join([*lines, "TESTCASES = [", *cases, "]"]))
    (suite / "_paritybench_helpers.py").touch()
    (suite / "test_z_held_out.py").mkdir()  # Reading it would raise.

    root = str(Path(__file__).parents[2])
    driver = f"import sys; sys.path.insert(0, {root!r})\n{DRIVER}"
    done = subprocess.run(
        [sys.executable, "-c", driver, ".", "--files", "a", "--cache", "cache"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert [line for line in done.stdout.splitlines() if line[:1].strip()] == [
        "still broken  test_a.py 1 Broken",
        "REGRESSION  test_a.py 2 Harmed",
        "CHANGED OUTPUT  test_a.py 3 Altered",
        "patched 1 of 1 files",
        "repaired 1 of 2 modules (50.0%) that ran on the CPU and failed on 2 virtual GPUs",
        "1 worked before and after; 3 do not run on the CPU",
        "1 regressions; 1 changed CPU outputs",
    ], done.stderr
    assert "at test_a.py:6: def forward(self, x): return x + torch.zeros(4)" in done.stdout
    assert not (tmp_path / "written").exists()
    assert done.returncode == 1


def test_a_case_that_uses_a_changed_helper_is_run():
    source = b"""
def helper(): return 1
class Child: value = helper()
class Parent(Child): pass
class Other: pass
TESTCASES = [(Other,), (Parent,), (Other, lambda: Child())]
"""
    assert cases_reaching_the_patch(source, source.replace(b"1", b"2")) == [1, 2]
