"""DPF201 and DPF202."""

import pytest

from tests.rules.snippets import added, codes, model, safeties

LOOP = "for layer in self.layers:\n    x = layer(x)\nreturn x"


def test_a_list_filled_by_append(workbench):
    init = "self.layers = []\nfor _ in range(2):\n    self.layers.append(nn.Linear(4, 4))"
    assert added(workbench, model(LOOP, init)) == ["self.layers = nn.ModuleList()"]


def test_nested_lists(workbench):
    init = """
        self.grid = []
        for row in range(2):
            self.grid.append([])
            self.grid[row].append(nn.Linear(4, 4))
    """
    assert added(workbench, model("return self.grid[0][0](x)", init)) == [
        "self.grid = nn.ModuleList()",
        "self.grid.append(nn.ModuleList())",
    ]


def test_a_tuple_without_parentheses(workbench):
    source = model(LOOP, "self.layers = nn.Linear(4, 4), nn.ReLU()")
    assert added(workbench, source) == ["self.layers = nn.ModuleList([nn.Linear(4, 4), nn.ReLU()])"]


def test_the_fix_brings_its_import(workbench):
    source = (
        "from torch.nn import Linear, Module\n\n\nclass Net(Module):\n"
        "    def __init__(self):\n        super().__init__()\n"
        "        self.layers = [Linear(4, 4), Linear(4, 4)]\n\n"
        "    def forward(self, x):\n        return self.layers[0](x)\n"
    )
    assert added(workbench, source) == [
        "import torch",
        "self.layers = torch.nn.ModuleList([Linear(4, 4), Linear(4, 4)])",
    ]


@pytest.mark.parametrize(
    "init",
    [
        "self.layers = [nn.Linear(4, 4), torch.relu]",
        "self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]\nself.layers.reverse()",
        "self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]\nself.layers[:1] = []",
        "found = [nn.Linear(4, 4)]\nself.layers = found\nfound.append(nn.Linear(4, 4))",
    ],
)
def test_what_a_module_list_refuses_has_no_fix(workbench, init):
    assert safeties(workbench, model(LOOP, init)) == [None]


def test_layers_of_unknown_kind_get_no_safe_fix(workbench):
    source = model(
        LOOP, "self.layers = [Block(4) for _ in range(2)]", before="from zoo import Block"
    )
    assert safeties(workbench, source) == ["unsafe"]


@pytest.mark.parametrize(
    "init",
    [
        "self.layers = [nn.ReLU(), nn.Tanh()]",
        "self.layers = [nn.Linear(4, 4)]\nself.layers = nn.ModuleList(self.layers)",
        "self.layers = [nn.Linear(4, 4)]\nself.layers = nn.Sequential(*self.layers)",
    ],
)
def test_harmless_lists_are_not_reported(workbench, init):
    assert codes(workbench, model(LOOP, init)) == []


def test_a_list_that_is_also_a_sequential_is_looked_up_by_path(workbench):
    init = (
        "self.layers = [nn.Linear(4, 4) for _ in range(2)]\nself.body = nn.Sequential(*self.layers)"
    )
    lines = added(workbench, model(LOOP, init))
    assert "x = self._own_layer(layer)(x)" in lines
    assert "return layer if name is None else self.get_submodule(name)" in lines


def test_a_proxy_holds_the_original(workbench):
    proxy = """
        class Proxy:
            def __init__(self, module):
                self.module = module

            def __getitem__(self, i):
                return getattr(self.module, "fc" + str(i))
    """
    init = (
        "for i in range(2):\n    self.add_module('fc%d' % i, nn.Linear(4, 4))\n"
        "self.fcs = Proxy(self)"
    )
    assert codes(workbench, model("return self.fcs[0](x)", init, before=proxy)) == ["DPF203"]


def test_layers_whose_weights_are_registered_by_hand_get_no_safe_fix(workbench):
    init = """
        layer = nn.Linear(4, 4)
        self.steps = [layer]
        self.weights = nn.ParameterList(layer.parameters())
    """
    assert safeties(workbench, model("return self.steps[0](x)", init)) == ["unsafe"]


def test_a_hook_that_forward_registers_is_shared_too(workbench):
    forward = "self.fc.register_forward_hook(self.keep)\nreturn self.fc(x)"
    keep = "def keep(self, layer, args, result):\n    self.seen.append(result)"
    assert codes(workbench, model(forward, methods=keep), "--assume-wrapped") == ["DPF203"]


def test_a_lambda_becomes_a_method(workbench):
    init = "self.fc = nn.Linear(4, 4)\nself.step = lambda h: h + self.fc(h)"
    assert added(workbench, model("return self.step(x)", init)) == [
        "def step(self, h):",
        "return h + self.fc(h)",
    ]
    closed = "fc = self.fc = nn.Linear(4, 4)\nself.step = lambda h: fc(h)"
    assert "return self.fc(h)" in added(workbench, model("return self.step(x)", closed))


def test_a_sequential_may_be_given_one_of_its_own_class(workbench):
    chain = """
        class Chain(nn.Sequential):
            def __init__(self, *layers):
                super().__init__(*layers)
    """
    init = "self.fc = Chain(Chain(nn.Linear(4, 4)))"
    assert codes(workbench, model("return self.fc(torch.ones(4))", init, before=chain)) == [
        "DPF103"
    ]
