"""The measuring scripts, on a tiny input."""

import shutil
import subprocess
import sys
from pathlib import Path

from dpfix.transforms import all_rules

ROOT = Path(__file__).parents[2]


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_compare_builds_shows_what_a_new_rule_finds_and_changes(workbench, tmp_path):
    workbench.write("net/model.py", (ROOT / "corpus/fix/card.py").read_bytes())
    old = tmp_path / "old"
    shutil.copytree(ROOT / "dpfix", old / "dpfix", ignore=shutil.ignore_patterns("dpf401_*"))

    changed = run("scripts/compare_builds.py", workbench.root, "--old", old)
    assert changed.returncode == 1
    assert "| DPF401 | 0 | 1 | +1 |" in changed.stdout
    assert "+ model.py:23:9: DPF401 (safe fix)" in changed.stdout
    assert "+ model.py:23: removes model = nn.DataParallel(model)" in changed.stdout

    same = run("scripts/compare_builds.py", workbench.root, "--old", old, "--", "--select", "DPF1")
    assert (same.returncode, same.stdout.splitlines()[-1]) == (0, "The builds agree.")


def test_the_benchmark_prints_a_row_for_each_size(workbench):
    workbench.write("model.py", all_rules()["DPF101"].before)
    result = run("benchmarks/speed.py", workbench.root, "--lines", "1", "--only", "scaling")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count(" lines | ") == 2


def test_labelled_sites_counts_hits_and_names_misses(workbench):
    workbench.write("net/model.py", (ROOT / "corpus/fix/card.py").read_bytes())
    rows = ["repo path line verdict", "a/net model.py 12 bug", "a/net model.py 11 bug"]
    workbench.write("sites.tsv", "\n".join(rows).replace(" ", "\t"))
    result = run("scripts/labelled_sites.py", workbench.root, workbench.root / "sites.tsv")
    assert result.stdout.splitlines() == [
        "miss  bug  a/net/model.py:11  no finding",
        "1 of 2 `bug` rows get a safe fix",
    ]
