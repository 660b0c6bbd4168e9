"""What callers pass to a constructor, though most of their own calls are put off."""

from textwrap import dedent

import pytest

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.values import UNKNOWN, constant_of, force, forced_leaves, options
from dpfix.analysis.runs.parameters import MAX_CALLERS
from tests.rules.snippets import HEADER, codes, model

NET = """
class Net(nn.Module):
    def __init__(self, given):
        super().__init__()
        self.given = given
"""


def given(reveal, callers):
    program, file = reveal.load(HEADER + NET + dedent(callers))
    return force(program.attributes(file.classes[0])["given"].value), program, file


@pytest.mark.parametrize(
    "callers",
    [
        "def size(): return 7\ndef main(): Net(size())",
        "def make(cls): return cls(7)\ndef main(): make(Net)",
        "def fill(sizes): sizes.append(7)\ndef main():\n s = []\n fill(s)\n Net(s)",
        "def start():\n global size\n size = 7\nsize = 1\nstart()\nNet(size)",
        "def main():\n size = 7\n def get(): return size\n first = get()\n size = 1\n Net(first)",
    ],
)
def test_a_value_reaches_the_constructor(reveal, callers):
    value, _, _ = given(reveal, callers)
    assert list(map(constant_of, forced_leaves(value))) == [7]


def test_a_call_whose_result_is_not_needed_does_not_run(reveal):
    _, program, file = given(reveal, "def train(size): pass\ndef main():\n train(7)\n Net(7)")
    main = file.function_at(file.definitions[-1], None, None)
    assert list(program.quick_setup(main).entered) == [main]


def test_functions_that_call_each_other_end(reveal):
    callers = "def a(): return b()\ndef b(): return a()\ndef main(): Net(a())"
    assert given(reveal, callers)[0] is UNKNOWN


def test_what_a_helper_returns_may_have_been_changed(reveal):
    callers = """
    def load(): return {"size": 1}
    def main():
        config = load()
        config["size"] = 7
        Net(config["size"])
    """
    assert constant_of(given(reveal, callers)[0]) is ...


def test_what_helpers_do_to_a_model_is_seen(reveal):
    callers = """
    def build(): return nn.Linear(4, 4)
    def freeze(layer):
        for weight in layer.parameters():
            weight.requires_grad = False
    def main():
        layer = build()
        freeze(layer)
        Net(layer)
    """
    layer, _, _ = given(reveal, callers)
    assert layer.made_by.facts.has(Happening.FREEZE)


@pytest.mark.parametrize("count", [MAX_CALLERS, MAX_CALLERS + 1])
def test_what_further_callers_pass_is_unknown(reveal, count):
    value, _, _ = given(reveal, "".join(f"def make{n}(): Net(7)\n" for n in range(count)))
    assert (UNKNOWN in options(value)) == (count > MAX_CALLERS)


def test_a_script_is_followed_at_any_depth(workbench):
    steps = "".join(f"def step{n}(flag): step{n + 1}(flag)\n" for n in range(10))
    last = "def step10(flag):\n    if flag:\n        nn.DataParallel(Net().cuda()).fc\n"
    script = f"{steps}{last}step0(False)\nstep0(True)"
    assert codes(workbench, model("return self.fc(x)", after=script)) == ["DPF403"]
