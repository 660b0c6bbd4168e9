import json

import pytest


def entries(toy):
    baseline = json.loads(toy.read("known.json"))
    assert baseline["version"] == 1
    return [(entry["path"], entry["code"]) for entry in baseline["findings"]]


def test_only_new_findings_fail(toy):
    toy.write("a.py", "manual('x', 1)\n")
    assert toy.dpfix("--write-baseline", "known.json").status == 0
    toy.write("a.py", '# moved and reformatted\nmanual(\n    "x",\n    1,\n)\n')
    assert toy.dpfix("--baseline", "known.json").status == 0
    toy.write("a.py", "manual(2)\nmanual('x', 1)\nmanual('x', 1)\n")
    assert [finding["line"] for finding in toy.findings("--baseline", "known.json")] == [1, 3]


def test_accepted_findings_are_not_fixed(toy):
    toy.write("a.py", "drop(1)\n")
    toy.dpfix("--write-baseline", "known.json")
    assert toy.fixed("a.py", "drop(2)\ndrop(1)\n", "--baseline", "known.json") == b"drop(1)\n"


def test_the_setting_works_from_any_folder(toy):
    toy.write("pyproject.toml", "[tool.dpfix]\nbaseline = 'known.json'")
    toy.write("pkg/a.py", "manual()")
    toy.dpfix("--write-baseline", "../known.json", cwd="pkg")
    assert entries(toy) == [("pkg/a.py", "DPF912")]
    assert toy.dpfix().status == toy.dpfix("a.py", cwd="pkg").status == 0


def test_rewriting_keeps_the_entries_of_files_that_were_not_checked(toy):
    for name in ("checked.py", "deleted.py", "other.py"):
        toy.write(name, "manual()")
    toy.dpfix("--write-baseline", "known.json")
    (toy.root / "deleted.py").unlink()
    toy.write("checked.py", "drop()")
    toy.dpfix("--write-baseline", "known.json", "checked.py")
    assert entries(toy) == [("checked.py", "DPF902"), ("other.py", "DPF912")]


@pytest.mark.parametrize("option", ["--baseline", "--write-baseline"])
@pytest.mark.parametrize(
    ("content", "message"),
    [("x = 1", "not a dpfix baseline"), ("[]", "not a dpfix baseline"), ('{"version": 2}', "2")],
)
def test_another_kind_of_file_is_refused_and_kept(toy, option, content, message):
    toy.write("a.py")
    toy.write("known.json", content)
    run = toy.dpfix(option, "known.json")
    assert (run.status, toy.read("known.json")) == (2, content.encode())
    assert message in run.err


def test_a_missing_baseline_says_how_to_make_it(toy):
    toy.write("a.py")
    assert "make it with --write-baseline" in toy.dpfix("--baseline", "known.json").err
