"""What a replica shares with the original, or drops: DPF201, DPF202, DPF203 and DPF303."""

import pytest

from tests.rules.snippets import added, codes, model, safeties

FC = "self.fc = nn.Linear(4, 4)\n"
LAMBDA = FC + "self.step = lambda x: self.fc(x)"
STEP = "return self.step(x)"
LOOP = "for layer in self.layers:\n    x = layer(x)\nreturn x"
NUMBERED = """
self.layers = []
for i in range(2):
    layer = nn.Linear(4, 4)
    self.add_module(f"fc{i}", layer)
    self.layers.append(layer)
"""
WRAP = "net = Net().cuda()\nmodel = nn.DataParallel(net)\nx = torch.ones(8, 4).cuda()\n"
KEEPS = "self.features = self.fc(x)\nreturn self.features.relu()"


@pytest.mark.parametrize(
    ("init", "after"),
    [
        (LAMBDA, "import copy\nteacher = copy.deepcopy(Net())"),
        (FC + "self.step = self.fc.forward", "net = Net()\nnet.fc = nn.Linear(4, 2)"),
        (FC + "other = nn.Linear(4, 4)\nself.step = lambda x: other(self.fc(x))", ""),
        (FC + "gain = load()\nself.step = lambda x: self.fc(x) * gain", ""),
        (FC + "n = 2\nself.step = lambda x: self.fc(x) * n", "torch.save(Net(), 'net.pt')"),
        (LAMBDA, "class Other(Net):\n    def step(self, x):\n        return x"),
    ],
    ids=["copied", "replaced", "unregistered", "unknown", "pickled", "overridden"],
)
def test_a_method_that_may_behave_differently_is_unsafe(workbench, init, after):
    assert safeties(workbench, model(STEP, init, after=after)) == ["unsafe"]


@pytest.mark.parametrize(
    ("init", "after"),
    [
        (LAMBDA, "net = Net()\nnet.step = nn.Identity()"),
        (FC + "n = 1\nself.step = lambda x: self.fc(x) * n\nn = 2", ""),
        (FC + "self.step = self.fc.forward if np.random.rand() < 0.5 else F.relu", ""),
        ("fc = nn.Linear(4, 4)\nself.body = nn.Sequential(fc)\nself.step = lambda x: fc(x)", ""),
        (FC + "def step(x):\n    return self.fc(x)\nself.step = step", ""),
    ],
    ids=["reassigned", "rebound variable", "drawn", "nested layer", "nested function"],
)
def test_a_function_that_cannot_be_a_method_gets_no_fix(workbench, init, after):
    assert safeties(workbench, model(STEP, init, after=after)) == [None]


@pytest.mark.parametrize(
    "init",
    [
        "self.step = lambda x: x * 2",
        "self.act = nn.ReLU()\nself.step = self.act.forward",
        FC + "self.step = self.fc",
        "self.step = F.relu",
    ],
)
def test_a_stored_function_without_weights_is_harmless(workbench, init):
    assert codes(workbench, model(STEP, init)) == []


def test_a_forward_stays_a_method_so_that_libraries_can_replace_it(workbench):
    init = (
        FC + "if rest:\n    self.forward = self.fc.forward\nelse:\n    self.forward = partial(abs)"
    )
    source = model("return x", init, before="from functools import partial")
    lines = added(workbench, source.replace("def forward", "def other"), "--unsafe-fixes")
    assert "def forward(self, *args, **kwargs):" in lines
    assert "@property" not in lines


def test_two_functions_chosen_by_one_test_both_become_methods(workbench):
    init = """
        self.fc = nn.Linear(4, 4)
        self.wide = len(rest) > 1
        if self.wide:
            self.step = lambda x: self.fc(x)
            self.last = lambda x: self.fc(x) + 1
        else:
            self.step = lambda x: -self.fc(x)
            self.last = lambda x: self.fc(x) - 1
    """
    lines = added(workbench, model("return self.last(self.step(x))", init))
    assert {"def step(self, x):", "def last(self, x):", "return -self.fc(x)"} <= set(lines)
    assert "pass" not in lines


@pytest.mark.parametrize(("swapped", "safety"), [("BatchNorm2d", "safe"), ("Linear", "unsafe")])
def test_only_a_swap_of_the_listed_layers_is_a_risk(workbench, swapped, safety):
    swap = f"""
        def freeze(module):
            for name, child in module.named_children():
                if isinstance(child, nn.{swapped}):
                    setattr(module, name, nn.Identity())
    """
    assert safeties(workbench, model(LOOP, NUMBERED, after=swap)) == [safety]


@pytest.mark.parametrize(
    ("owner", "safety"), [("Net()", "unsafe"), ("nn.Sequential(nn.ReLU())", "safe")]
)
def test_registering_changes_a_list_of_the_models_children(workbench, owner, safety):
    after = f"other = {owner}\ntrunk = nn.Sequential(*list(other.children())[:-1])"
    init = "self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]"
    assert safeties(workbench, model(LOOP, init, after=after)) == [safety]


@pytest.mark.parametrize(
    ("init", "given", "fixed"),
    [
        ("rest", "nn.Linear(4, 4), nn.Linear(4, 4)", "nn.ModuleList(rest)"),
        ("list(rest)", "nn.Linear(4, 4), nn.Linear(4, 4)", "nn.ModuleList(list(rest))"),
        ("rest", "*[nn.Linear(4, 4) for _ in range(2)]", "nn.ModuleList(rest)"),
        ("options", "a=nn.Linear(4, 4), b=nn.Linear(4, 4)", "nn.ModuleDict(options)"),
    ],
)
def test_layers_given_as_extra_arguments_are_registered(workbench, init, given, fixed):
    forward = LOOP.replace("layers", "layers.values()") if init == "options" else LOOP
    source = model(forward, f"self.layers = {init}", after=f"net = Net({given})")
    assert added(workbench, source) == [f"self.layers = {fixed}"]


STAGES = FC + "self.layers = [self.fc]"
DEEPER = """\
from torch import nn
from base import Net

class {name}(Net):
    def __init__(self, short=False):
        super().__init__()
        self.last = nn.Linear(4, 4)
        self.layers += [self.last]
"""


def test_subclasses_in_other_files_record_the_layers_that_they_add(workbench):
    workbench.write("base.py", model(LOOP, STAGES))
    for name in ("Deep", "Deeper"):
        workbench.write(f"{name.lower()}.py", DEEPER.format(name=name))
    workbench.dpfix("--fix")
    assert workbench.codes() == []
    for name in ("base.py", "deep.py", "deeper.py"):
        assert (workbench.root / name).read_text().count("self._layer_names =") == 1


def test_a_list_is_not_half_fixed_if_a_subclass_cannot_record_its_layers(workbench):
    workbench.write("base.py", model(LOOP, STAGES))
    early_exit = "        if short:\n            return\n        self.scale = 2\n"
    workbench.write("deep.py", DEEPER.format(name="Deep") + early_exit)
    assert workbench.dpfix("--diff").out == ""
    assert workbench.codes() == ["DPF202"]


def test_a_module_hidden_in_a_list_of_one_is_reported(workbench):
    source = model("return torch.jit.trace(self.net[0], x)(x)", "self.net = [net]")
    assert codes(workbench, source.replace("*rest", "net")) == ["DPF202"]


@pytest.mark.parametrize(
    ("forward", "after", "lines"),
    [
        (
            "self.features = self.fc(x)\nreturn x, x.relu()",
            "a, b = model(x)\nprint(net.features)\nc, d = net(x)",
            ["return x, x.relu(), features", "a, b, features = model(x)", "c, d, _ = net(x)"],
        ),
        (
            "self.features = self.fc(x)\nreturn x, x.relu()",
            "pair = model(x)\nprint(net.features)",
            ["return (x, x.relu()), features", "pair, features = model(x)"],
        ),
        (
            KEEPS,
            "with torch.no_grad():\n    model(x)\nprint(model.module.features)",
            ["_, features = model(x)", "print(features)"],
        ),
        (
            "self.kl = -0.5 * torch.sum(self.fc(x))\nreturn x",
            "for _ in range(2):\n    out = model(x)\n    loss = out.sum() + net.kl",
            ["out, kl = model(x)", "loss = out.sum() + kl.sum()"],
        ),
    ],
    ids=["unpacked", "kept whole", "called for its effect", "summed"],
)
def test_a_result_left_on_self_is_returned(workbench, forward, after, lines):
    source = model(forward, after=WRAP + after)
    assert set(lines) <= set(added(workbench, source, "--unsafe-fixes"))
    assert workbench.codes() == []


@pytest.mark.parametrize(
    ("forward", "after"),
    [
        (KEEPS, "out = model(x)\ndef show():\n    print(net.features)"),
        (KEEPS, "if len(x):\n    out = model(x)\nprint(net.features)"),
        (
            KEEPS,
            "out = model(x)\nprint(net.features)\nboth = nn.Sequential(net, nn.ReLU())\nboth(x)",
        ),
        (KEEPS, "out = model(x)\nprint(net.features)\nimport lib\nlib.evaluate(model)"),
        ("self.features = self.fc(x).std()\nreturn x", "out = model(x)\nprint(net.features)"),
        ("self.features = self.fc(x).mean(0)\nreturn x", "out = model(x)\nprint(net.features)"),
        ("self.features = self.fc(x).mean(dim=0)\nreturn x", "y = model(x)\nprint(net.features)"),
        ("self.features = self.fc.weight * 2\nreturn x", "out = model(x)\nprint(net.features)"),
    ],
    ids=["elsewhere", "not always", "in a Sequential", "escapes", "std", "mean", "dim", "weights"],
)
def test_a_result_that_cannot_be_returned_gets_no_fix(workbench, forward, after):
    assert safeties(workbench, model(forward, after=WRAP + after)) == [None]


@pytest.mark.parametrize(
    "forward",
    [
        "if self.state is not None:\n    x = x + self.state\nself.state = x.detach()\nreturn x",
        "out, self.state = self.rnn(x, self.state)\nreturn out",
        "if self.state is None:\n    self.state = x.mean(0).detach()\nreturn x - self.state",
        "self.state = x if self.state is None else torch.cat([self.state, x])\nreturn x",
        "if self.state is None:\n    self.state = x.detach()\n"
        "else:\n    self.state = 0.9 * self.state + 0.1 * x.detach()\nreturn x - self.state",
    ],
    ids=["previous input", "hidden state", "first batch", "bank", "average"],
)
def test_state_for_the_next_call_is_reported(workbench, forward):
    init = "self.rnn = nn.GRU(4, 4, batch_first=True)\nself.state = None"
    assert set(codes(workbench, model(forward, init, after=WRAP))) - {"DPF508"} == {"DPF303"}
    assert "DPF303" not in codes(workbench, model(forward, init))


@pytest.mark.parametrize(
    "forward",
    [
        "if self.state is None:\n    self.state = x.new_ones(4)\nreturn x * self.state",
        "if self.state is None or len(self.state) != len(x):\n"
        "    self.state = torch.ones_like(x)\nreturn x * self.state",
        "if self.state is not None:\n    self.state = self.state.to(x.device)\nreturn x",
        "self.state = x.relu()\nself.state = self.state * 2\nreturn self.state",
        "for row in x.unbind(1):\n"
        "    self.state = row if self.state is None else self.state + row\n"
        "total, self.state = self.state, None\nreturn total",
        "if self.state is None:\n    self.state = self.fc.weight.mean(0)\nreturn x * self.state",
    ],
    ids=["cache", "resized cache", "moved", "scratch", "reset", "from weights"],
)
def test_state_that_each_call_can_make_again_is_harmless(workbench, forward):
    assert codes(workbench, model(forward, FC + "self.state = None", after=WRAP)) == []


@pytest.mark.parametrize(
    ("hook", "reader", "expected"),
    [
        ("layer.calls = layer.calls + 1", "", ["DPF303"]),
        ("layer.seen = inputs[0]", "print(net.fc.seen)", ["DPF303"]),
        ("layer.weight = layer.raw * 2", "print(net.fc.weight)", []),
        ("layer.scaled = layer.weight * 2\nreturn inputs[0] @ layer.scaled", "", []),
    ],
)
def test_what_a_hook_assigns_on_its_layer_is_dropped(workbench, hook, reader, expected):
    before = "def hook(layer, inputs):\n    " + hook.replace("\n", "\n    ")
    init = FC + "self.fc.register_forward_pre_hook(hook)"
    source = model("return self.fc(x)", init, before=before, after=f"{WRAP}model(x)\n{reader}")
    assert codes(workbench, source) == expected


def test_initialisation_from_the_first_batch_is_reported(workbench):
    init = """
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("ready", torch.tensor(0))
    """
    forward = "if self.ready.item() == 0:\n    self.start(x)\nreturn x + self.shift"
    methods = "def start(self, x):\n    self.shift.data.copy_(-x.mean(0))\n    self.ready.fill_(1)"
    assert codes(workbench, model(forward, init, methods=methods, after=WRAP)) == ["DPF303"]


@pytest.mark.parametrize(
    ("start", "update", "safety"),
    [
        ("torch.zeros(4)", "x.detach().mean(0)", "unsafe"),
        ("torch.zeros(1)", "x.detach().mean(0)", None),
        ("torch.zeros(4)", "x.mean(0)", None),
    ],
    ids=["average", "broadcast", "with a gradient"],
)
def test_a_running_average_is_updated_in_place(workbench, start, update, safety):
    forward = f"self.mean = 0.9 * self.mean + 0.1 * {update}\nreturn x - self.mean"
    source = model(forward, f"self.register_buffer('mean', {start})", after=WRAP)
    assert safeties(workbench, source) == [safety]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [("net.module(x)\nnet(x)", set()), ("net(x)\nnet.module(x)", {"DPF303"})],
)
def test_the_first_batch_may_go_through_the_bare_model(workbench, calls, expected):
    init = "self.shift = nn.Parameter(torch.zeros(4))\nself.ready = False"
    forward = """
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready = True
        return x + self.shift
    """
    script = f"net = nn.DataParallel(Net().cuda())\nx = torch.ones(8, 4).cuda()\n{calls}"
    assert set(codes(workbench, model(forward, init, after=script))) == expected


def test_a_layer_that_a_lambda_keeps_as_a_default_is_the_originals(workbench):
    init = "self.fc = fc = nn.Linear(4, 4)\nself.step = lambda x, layer=fc: layer(x)"
    assert codes(workbench, model("return self.step(x)", init)) == ["DPF203"]


def test_a_siblings_layer_cannot_be_looked_up_through_self(workbench):
    head = """
        class Head(nn.Module):
            def __init__(self, first):
                super().__init__()
                self.first = [first]

            def forward(self, x):
                return self.first[0](x)
    """
    init = "self.heads = nn.ModuleList()\nself.last = Head(self.heads[0])"
    workbench.write("model.py", model("return self.last(x)", init, before=head))
    assert [(found["code"], found["fix"]) for found in workbench.findings()] == [("DPF202", None)]


@pytest.mark.parametrize(
    ("otherwise", "is_a_cache"), [("else:\n    self.gate = x.sigmoid()\n", False), ("", True)]
)
def test_what_every_call_assigns_is_no_cache(workbench, otherwise, is_a_cache):
    forward = (
        f"if mask is not None:\n    self.gate = x * mask\n{otherwise}return self.fc(self.gate)"
    )
    script = WRAP + "net(x, x)\nmodel(x, x)"
    source = model(forward, FC + "self.gate = None", args="x, mask", after=script)
    assert ("DPF304" in codes(workbench, source)) is is_a_cache
