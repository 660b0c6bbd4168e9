"""A default fix that restructures a class leaves its results as they were."""

from textwrap import dedent

import pytest

from tests.rules.snippets import added, codes, model, safeties
from tests.verify.forks import needs_torch

LAYERS = "self.a = nn.Linear(4, 4)\nself.b = nn.Linear(4, 4)\n"
BODY = "self.body = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])\n"
LISTED = "self.layers = [self.a, self.b]"
STORED = "self.step = lambda x: self.a(x)"
METHODS = """
def first(self, x, gain=1):
    return self.a(x) * gain

def second(self, x, gain=1):
    return self.b(x) * gain
"""
LOOP = "return sum(layer(x) for layer in self.layers)"
STEP = "return self.step(x)"
NET = "net = Net()\n"

PROGRAMS = {
    "a global changes": (
        STEP,
        "self.step = self.first if MODE else self.second",
        "MODE = True\nnet = Net()\nMODE = False",
    ),
    "a child is added": (
        LOOP,
        "self.layers = list(self.children())\nself.c = nn.Linear(4, 4)",
        NET,
    ),
    "a ModuleList grows": (
        LOOP,
        BODY + "self.layers = [self.a, self.body[-1]]\nself.body.append(nn.Linear(4, 4))",
        NET,
    ),
    "a member is swapped": (
        LOOP,
        BODY + "self.layers = list(self.body)",
        NET + "net.body[1] = nn.Identity()",
    ),
    "a member is deleted": (LOOP, BODY + "self.layers = list(self.body)", NET + "del net.body[0]"),
    "weights are tied": (
        "return x @ self.weights[1]",
        "self.weights = [self.a.weight, self.b.weight]\nself.b.weight = self.a.weight",
        NET,
    ),
    "a subclass swaps a layer": (
        LOOP,
        LISTED,
        """
        class Other(Net):
            def __init__(self):
                super().__init__()
                self.b = nn.Identity()
        net = Other()
        """,
    ),
    "a mixin has the name": (
        STEP,
        STORED,
        "class Mixin:\n    step = None\nclass Other(Mixin, Net):\n    pass\nnet = Other()",
    ),
    "a caller passes a keyword": (
        STEP,
        "self.step = functools.partial(self.first, gain=2)",
        NET + "net.step(torch.ones(4), gain=3)",
    ),
    "it is compared": (
        "return self.step(x) * (2 if self.step == self.first else 1)",
        "self.step = self.first",
        NET,
    ),
    "it may be missing": (
        "return self.step(x) if hasattr(self, 'step') else x",
        f"if rest:\n    {STORED}",
        "Net(1)\nnet = Net()",
    ),
    "it is in __dict__": (STEP, STORED, NET + "vars(net)['step']"),
    "it extends itself": (
        LOOP,
        "self.layers = [self.a]\nself.layers = self.layers + [self.b]",
        NET,
    ),
    "it is read in between": (
        "return self.layers[0](x) * self.n",
        f"self.layers = [self.a]\nself.n = len(self.layers)\n{LISTED}",
        NET,
    ),
    "an inner dict changes": (
        "return sum(stage['layer'](x) * stage['gain'] for stage in self.stages)",
        "self.stages = [{'layer': self.a, 'gain': 1}]",
        NET + "for stage in net.stages:\n    stage['gain'] = 2",
    ),
    "an iterator is used up": (
        "return x + sum(layer(x) for layer, _ in self.pairs)",
        "self.pairs = zip([self.a, self.b], (1, 2))",
        NET + "net(torch.ones(4))",
    ),
    "a string spans lines": (
        STEP,
        'def step(x):\n    return self.a(x) * len("""a\n    b""")\nself.step = step',
        NET,
    ),
    "a class is local": (
        STEP,
        "class Gain:\n    value = 2\nself.step = lambda x: self.a(x) * Gain.value",
        NET,
    ),
    "a script sets the variable's name": (
        STEP,
        "gain = 2\nself.step = lambda x: self.a(x) * gain",
        NET + "net.gain = 5",
    ),
    "a loop repeats a name": (
        LOOP,
        """
        self.layers = []
        for stage in range(2):
            for i in range(2):
                layer = nn.Linear(4, 4)
                self.add_module(f"fc{i}", layer)
                self.layers.append(layer)
        """,
        NET,
    ),
    "a test expects the error": (
        STEP,
        f"if not rest:\n    {STORED}\nelse:\n    raise ValueError",
        "try:\n    Net(1)\nexcept ValueError:\n    net = Net()",
    ),
    "the name is one of Module's": (
        "return self.children[0](x)",
        "self.children = [nn.Linear(4, 4), nn.Linear(4, 4)]",
        NET,
    ),
}


def result_of(source):
    import torch

    torch.manual_seed(0)
    names = {}
    exec(source, names)
    return names["net"](torch.ones(2, 4)).tolist(), list(names["net"].state_dict())


@needs_torch
@pytest.mark.parametrize(("forward", "init", "after"), PROGRAMS.values(), ids=PROGRAMS)
def test_the_results_stay(workbench, forward, init, after):
    init = LAYERS + dedent(init)
    source = model(forward, init, methods=METHODS, before="import functools", after=after)
    assert codes(workbench, source)
    assert result_of(workbench.fixed("model.py", source)) == result_of(source)


@pytest.mark.parametrize(
    ("after", "safety"),
    [
        ("settings['wide'] = False", "unsafe"),
        ("settings.update(wide=False)", "unsafe"),
        ("settings['rate'] = 0.1", "safe"),
    ],
)
def test_an_argument_that_its_caller_changes_is_a_risk(workbench, after, safety):
    init = LAYERS + "self.step = self.first if options['wide'] else self.second"
    after = "settings = {'wide': True}\nnet = Net(settings)\n" + after
    source = model(STEP, init, methods=METHODS, after=after).replace("*rest, **options", "options")
    assert safeties(workbench, source) == [safety]


def test_an_inherited_forward_is_not_hidden(workbench):
    source = model("return x", "self.a = nn.Linear(4, 4)") + dedent("""
        class Other(Net):
            def __init__(self, direct):
                super().__init__()
                if direct:
                    self.forward = self.a.forward
    """)
    assert added(workbench, source) == []


def test_a_list_that_hides_a_method_of_module_keeps_its_finding(workbench):
    source = model("return self.modules[0](x)", LAYERS + "self.modules = [self.a, self.b]")
    assert safeties(workbench, source) == [None]


def test_a_buffer_that_backward_needs_is_not_updated_in_place(workbench):
    forward = """
        out = self.a(x) * self.scale
        self.scale = 0.9 * self.scale + 0.1 * out.detach().mean(0)
        return out
    """
    init = LAYERS + "self.register_buffer('scale', torch.ones(4))"
    source = model(forward, init, after="nn.DataParallel(Net().cuda())(torch.ones(8, 4))")
    assert safeties(workbench, source) == [None]
