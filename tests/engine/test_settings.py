import os

import pytest

import dpfix
from dpfix.engine.settings import pinned_torch
from dpfix.transforms.diagnostic import Options
from tests.toy_rules import make_rule

EVERYTHING = "pin(1)\ndrop()\nrisky()\nmanual()\n"


@pytest.mark.parametrize(
    ("table", "arguments", "codes"),
    [
        ("", "--select DPF901,DPF912", "901 912"),
        ("", "--select DPF90 --select DPF912 --ignore DPF901", "902 912"),
        ("select = ['DPF91']", "", "911 912"),
        ("ignore = ['DPF91']", "--ignore DPF901", "902"),
        ("ignore = ['DPF91']", "--select DPF912", "912"),
        ("select = ['DPF91']", "--isolated", "901 902 911 912"),
        ("exclude = ['pkg']", "", ""),
        ("exclude = ['/pkg/a.py']\nforce-exclude = true", "pkg/a.py", ""),
    ],
)
def test_choosing_rules_and_files(toy, table, arguments, codes):
    toy.write("pyproject.toml", f"[tool.dpfix]\n{table}")
    toy.write("pkg/a.py", EVERYTHING)
    assert toy.codes(*arguments.split()) == [f"DPF{code}" for code in codes.split()]


def test_each_file_uses_its_nearest_table(toy):
    toy.write("pyproject.toml", "[tool.dpfix]\nselect = ['DPF901']")
    toy.write("own/pyproject.toml", "[tool.dpfix]\nselect = ['DPF902']")
    toy.write("template/pyproject.toml", "{{ not toml }}")
    for name in ("own/a.py", "template/a.py"):
        toy.write(name, EVERYTHING)
    assert toy.codes() == toy.codes(toy.root, cwd="..") == ["DPF902", "DPF901"]


@pytest.mark.parametrize("header", ["", "[tool.dpfix]\n"])
def test_config_names_a_file(toy, header):
    toy.write("ci.toml", f"{header}select = ['DPF912']")
    toy.write("a.py", EVERYTHING)
    assert toy.codes("--config", "ci.toml") == ["DPF912"]


def test_unsafe_fixes_can_be_turned_on_and_off(toy):
    toy.write("pyproject.toml", "[tool.dpfix]\nunsafe-fixes = true")
    assert toy.fixed("a.py", "risky()") == b"careful()"
    assert toy.fixed("a.py", "risky()", "--no-unsafe-fixes") == b"risky()"


def test_options_reach_the_rules(toy, use_rules):
    seen = []

    def watch(target):
        seen.append(target.options)
        return []

    use_rules(make_rule("DPF990", watch))
    toy.write("a.py")
    toy.dpfix("--assume-wrapped", "--torch-version", "1.10.2")
    toy.write("pyproject.toml", "[tool.dpfix]\ntorch-version = '0.4'")
    toy.dpfix()
    assert seen == [Options(True, (1, 10), cwd=toy.root), Options(False, (0, 4), cwd=toy.root)]


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        ("selekt = []", "", "pyproject.toml: unknown key 'selekt'; the keys are select, "),
        ("ignore = ['DPF777']", "", "pyproject.toml: unknown rule code 'DPF777'"),
        ("select = 'DPF901'", "", "select: expected a list of strings"),
        ("unsafe-fixes = 'yes'", "", "unsafe-fixes: expected true or false"),
        ("torch-version = 1.10", "", "torch-version: expected a version as a string"),
        ("exclude = ['!']", "", "exclude: '!' is not a valid pattern"),
        ("select = [", "", "not valid TOML"),
        ("", "--select E501", "unknown rule code 'E501'"),
        ("", "--select ,", "--select needs at least one rule code"),
        ("", "--torch-version old", "expected a version"),
        ("", "--config missing.toml", "missing.toml: cannot be read"),
        ("", "--config pyproject.toml --isolated", "cannot be used together"),
    ],
)
def test_a_bad_setting_is_one_clear_line(toy, table, arguments, message):
    toy.write("pyproject.toml", f"[tool.dpfix]\n{table}")
    toy.write("a.py", EVERYTHING)
    run = toy.dpfix("--fix", *arguments.split())
    (line,) = run.err.splitlines()
    assert message in line
    assert (run.status, toy.read("a.py")) == (2, EVERYTHING.encode())


def test_exclude_takes_a_full_path(toy):
    toy.write("pkg/theirs/a.py", EVERYTHING)
    assert toy.codes("--exclude", toy.root / "pkg/theirs") == []


@pytest.mark.parametrize(
    "values",
    [
        {"select": "DPF3"},
        {"select": ()},
        {"torch_version": "1.4"},
        {"torch_version": (0, 3)},
        {"baseline": "b.json"},
    ],
)
def test_the_api_refuses_a_setting_of_the_wrong_kind(values):
    with pytest.raises(ValueError, match=next(iter(values)).partition("_")[0]):
        dpfix.Settings(**values)


def test_the_api_takes_a_lone_path(toy):
    toy.write("a.py", "manual()")
    toy.write("b.py", "manual()")
    assert [finding.path for finding in dpfix.check("a.py", cwd=toy.root).findings] == ["a.py"]


@pytest.mark.parametrize(
    ("encoding", "reason"),
    [("utf-16", "not UTF-8"), ("utf-16-le", "not valid TOML"), ("utf-32", "not UTF-8")],
)
def test_settings_that_cannot_be_read_stop_the_run(toy, encoding, reason):
    toy.write("pyproject.toml", "[tool.dpfix]\nexclude = ['a.py']".encode(encoding))
    toy.write("a.py", "drop()\n")
    run = toy.dpfix("--fix")
    assert (run.status, toy.read("a.py")) == (2, b"drop()\n")
    assert f"pyproject.toml: {reason}" in run.err


def test_a_dead_link_to_settings_stops_the_run(toy):
    (toy.root / "pyproject.toml").symlink_to("gone.toml")
    toy.write("a.py")
    assert "pyproject.toml: cannot be read: No such file" in toy.dpfix().err


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any file")
def test_settings_that_may_not_be_read_stop_the_run(toy):
    toy.write("pyproject.toml", "[tool.dpfix]").chmod(0)
    toy.write("a.py")
    assert "pyproject.toml: cannot be read: Permission denied" in toy.dpfix().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_pin_is_found_as_pip_freeze_saves_it(toy, encoding):
    toy.write("requirements.txt", "torch==1.4.0\r\n# é\r\n".encode(encoding))
    assert pinned_torch(toy.root) == (1, 4)
