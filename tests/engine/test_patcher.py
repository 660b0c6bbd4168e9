"""The patch that `verify` builds, a few files at a time, with fixes that link them."""

import pytest

from dpfix.engine.api import check, load_settings
from dpfix.verify.patching import OwnFiles, Patcher
from tests.toy_rules import SPANNING


@pytest.fixture
def patcher(workbench, use_rules):
    use_rules(SPANNING)
    workbench.write("pyproject.toml", '[tool.dpfix]\nexclude = ["vendor.py"]')
    return Patcher(OwnFiles(workbench.write("train.py"), load_settings))


def test_a_file_that_a_fix_needs_is_patched_before_it_is_loaded(workbench, patcher):
    script = workbench.write("train.py", 'share("b.py")')
    b = workbench.write("b.py", "old")
    assert patcher([]) == {str(script): b'shared("b.py")', str(b): b"new"}
    assert patcher([str(b)]) == {}


def test_a_later_file_may_change_an_earlier_one(workbench, patcher):
    workbench.write("train.py", 'share("b.py", to="p(old)"), manual()')
    b = workbench.write("b.py", "old")
    late = workbench.write("z.py", 'share("b.py")')
    patched = patcher([])
    more = patcher([str(late)])
    assert more == {str(b): b"p(new)", str(late): b'shared("b.py")'}
    whole = check([workbench.root])
    assert patched | more == {str(file.absolute_path): file.patched for file in whole.files}
    assert [finding.code for finding in patcher.remaining] == ["DPF912"]


def test_an_excluded_file_is_not_patched(workbench, patcher):
    workbench.write("train.py", 'share("vendor.py")')
    assert patcher([str(workbench.write("vendor.py", "old"))]) == {}
    assert "vendor.py`, which is not among" in patcher.remaining[0].advice
