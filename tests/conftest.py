from importlib.util import find_spec

import pytest

from dpfix import transforms
from tests.toy_rules import TOY_RULES
from tests.workbench import Workbench


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_torch") and find_spec("torch") is None:
        pytest.skip("torch is not installed")


@pytest.fixture
def workbench(tmp_path):
    """An empty project, checked with the real rules."""
    root = tmp_path.resolve() / "project"
    root.mkdir()
    return Workbench(root)


@pytest.fixture
def use_rules(monkeypatch):
    """Puts the toy rules, and any others given, in place of the real ones."""

    def use(*extra):
        rules = {rule.code: rule for rule in (*TOY_RULES, *extra)}
        monkeypatch.setattr(transforms, "all_rules", lambda: rules)

    return use


@pytest.fixture
def toy(workbench, use_rules):
    """An empty project, checked with the toy rules."""
    use_rules()
    return workbench
