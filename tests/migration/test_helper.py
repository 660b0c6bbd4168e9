"""The helper that a migrated project gets."""

import ast
import builtins
import json
import re
import symtable
from pathlib import Path

import pytest

from dpfix.transforms.migration.helper_text import helper_text
from tests.migration.ranks import PUBLIC, as_ranks
from tests.verify.forks import needs_torch

SCRIPT = Path(__file__).with_name("scenarios.py").read_text()


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    (folder / "multi_gpu.py").write_text(helper_text(PUBLIC))
    (folder / "main.py").write_text(SCRIPT)
    return json.loads(as_ranks(folder, 3, "main.py"))


@needs_torch
@pytest.mark.parametrize("name", re.findall(r"@scenario\ndef (\w+)", SCRIPT))
def test_scenario(failures, name):
    assert not failures[name], failures[name]


def undefined_names(text):
    top = symtable.symtable(text, "multi_gpu.py", "exec")
    defined = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    tables, used = [top], set()
    for table in tables:
        tables += table.get_children()
        used.update(s.get_name() for s in table.get_symbols() if s.is_global())
    return used - defined - set(vars(builtins))


@pytest.mark.parametrize("name", PUBLIC)
def test_each_part_brings_what_it_needs_also_to_an_existing_helper(name):
    first = helper_text(["start"])
    for text in (helper_text([name]), first + helper_text([name], first)):
        assert f"def {name}(" in text
        assert undefined_names(text) == set()
        assert "dpfix" not in text


def test_a_plain_loop_gets_a_short_one():
    assert helper_text(["start", "split", "on_main", "own_gpu"]).count("\n") <= 250


def test_it_suits_an_old_python():
    assert ast.parse(helper_text(PUBLIC), feature_version=(3, 8)).body
