"""A draw finds its twin in the original, whatever a patch has done to its line."""

import linecache
import runpy
from functools import partial

import pytest

from tests.verify.forks import needs_torch

pytestmark = needs_torch

ORIGINAL = """\
def block(x):
    mlp = lambda x: note(draw(), "mlp", x)
    note(draw(), "residual", x)
    mlp(x)
block(0)
"""
MLP = 'mlp = lambda x: note(draw(), "mlp", x)'


@pytest.fixture
def sites_of(tmp_path, monkeypatch):
    from dpfix.verify.child.ranks.draw_sites import DrawSites

    helper = {}
    exec(compile("def through(draw): return draw()", str(tmp_path / "helper.py"), "exec"), helper)

    def run(source, originals=()):
        """The site of each draw, by the name that the source gives it."""
        found, path = {}, tmp_path / "model.py"
        path.write_text(source)
        monkeypatch.setattr(linecache, "cache", {})
        names = {
            "draw": partial(DrawSites(originals).current, "dropout/2"),
            "note": lambda site, name, *rest: found.update({name: site}),
            "through": helper["through"],
        }
        runpy.run_path(str(path), names)
        return found

    return run


@pytest.mark.parametrize(
    "patched",
    [
        ORIGINAL.replace('"mlp", x', '"mlp", x + 1'),
        ORIGINAL.replace(MLP, 'def mlp(x):\n        return note(draw(), "mlp", x)'),
        ORIGINAL.replace("draw()", "through(draw)"),
        ORIGINAL.replace("block", "renamed"),
    ],
    ids=["edited", "moved to a function", "wrapped in a helper", "function renamed"],
)
def test_each_draw_keeps_its_twin(sites_of, patched):
    original = sites_of(ORIGINAL)
    assert original["mlp"] != original["residual"]
    assert sites_of(patched, original.values()) == original


def test_a_new_draw_takes_no_twin_from_a_line_that_is_still_there(sites_of):
    original = sites_of(ORIGINAL)
    found = sites_of(ORIGINAL + 'note(draw(), "new", 0)\n', original.values())
    assert found.pop("new") not in original.values()
    assert found == original
