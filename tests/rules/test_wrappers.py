"""What scripts do with a wrapper: checkpoints, training calls, moves and reflection."""

from textwrap import dedent

import pytest

from tests.rules.snippets import added, codes, model, safeties

METHODS = """
def loss(self, x, y):
    return F.mse_loss(self(x), y)

def total(self, inputs, labels):
    errors = F.cross_entropy(self.fc(inputs), labels, reduction="sum")
    return 0.5 * errors

def masked(self, x, y):
    return F.cross_entropy(self.fc(x), y, ignore_index=0)

def both(self, x, y):
    out = self.fc(x)
    return (out - y).abs().mean(), out

def encode(self, x):
    return self.fc(x).relu()

def penalty(self, rate):
    return rate * self.fc.weight.norm()

def compare(self, out, y):
    return F.mse_loss(out, y)

def picked(self, x, y):
    errors = (self.fc(x) - y)[y > 0]
    return errors.mean()

def penalised(self, x, y):
    return (self.fc(x) - y).sum() + self.fc.weight.sum()

def legacy(self, x, y):
    return F.mse_loss(self.fc(x), y, size_average=False)

def optional(self, x, mask):
    return self.fc(x) if mask is None else self.fc(x) * mask

def step(self, x):
    self.fc(x).sum().backward()
"""
DATA = "x, y = torch.ones(8, 4).cuda(), torch.ones(8, 4).cuda()\n"
WRAPPED = "net = nn.DataParallel(Net().cuda())\n"
MAYBE = "net = Net().cuda()\nif torch.cuda.device_count() > 1:\n    net = nn.DataParallel(net)\n"
STRIPPED = '{k[7:] if k.startswith("module.") else k: v for k, v in %s.items()}'
LOADS_EITHER_FORM = [
    f"state_dict = {STRIPPED % 'torch.load(path)'}",
    "Net().load_state_dict(state_dict)",
]
BARE = 'getattr(net, "module", net)'


def script(text, start=WRAPPED):
    return model("return self.fc(x)", methods=METHODS, after=DATA + start + dedent(text))


def patch(workbench, text, start=WRAPPED):
    return added(workbench, script(text, start), "--unsafe-fixes")


@pytest.mark.parametrize(
    ("text", "start", "expected"),
    [
        ("net.loss(x, y).backward()", WRAPPED, "net(x, y).mean().backward()"),
        ("net.loss(x, y).backward()", MAYBE, "net(x, y).mean().backward()"),
        ("net.module.loss(x, y=y).backward()", WRAPPED, "net(x, y=y).mean().backward()"),
        (f"{BARE}.loss(x, y).backward()", MAYBE, "net(x, y).mean().backward()"),
        ("net.module(x).sum().backward()", WRAPPED, "net(x).sum().backward()"),
        (
            "cost = net.total(x, labels=y)\nscaler.scale(cost / 2).backward()",
            WRAPPED,
            "cost = net(x, labels=y).sum()",
        ),
        ("net.legacy(x, y).backward()", WRAPPED, "net(x, y).sum().backward()"),
        (
            "net.optional(x, None).sum().backward()",
            WRAPPED,
            'net(x, None, method="optional").sum().backward()',
        ),
        ("cost, out = net.both(x, y)\ncost.backward()", WRAPPED, "cost = cost.mean()"),
        (
            "code = net.encode(x)\nF.mse_loss(code, y).backward()",
            WRAPPED,
            'code = net(x, method="encode")',
        ),
        (
            """
            class Trainer:
                def __init__(self, model):
                    self.model = model
                def cost(self, x, y):
                    return self.model.module.loss(x, y)
                def fit(self):
                    self.cost(x, y).backward()
                    with torch.no_grad():
                        self.model(x)
            Trainer(net).fit()
            """,
            WRAPPED,
            "return self.model(x, y).mean()",
        ),
    ],
)
def test_a_training_method_goes_through_the_wrapper(workbench, text, start, expected):
    assert expected in patch(workbench, text, start)
    assert workbench.codes() == []


@pytest.mark.parametrize(
    "text",
    [
        "net.masked(x, y).backward()",
        "net.step(x)",
        "net.total(inputs=x, labels=y).backward()",
        "net.fc(x).sum().backward()",
        "net.module.fc(x).sum().backward()",
        "inner = net.module\ninner.loss(x, y).backward()",
        "net.module.picked(x, y).backward()",
        "net.module.penalised(x, y).backward()",
        "torch.optim.SGD(net.parameters())\nnet.eval()\nnet.module.fc(x).sum().backward()",
        "net.eval()\nnet.train()\nnet.module.fc(x).sum().backward()",
    ],
)
def test_training_that_stays_on_one_gpu_keeps_a_finding(workbench, text):
    patch(workbench, text)
    assert workbench.codes() == ["DPF406"]


@pytest.mark.parametrize(
    "text",
    [
        "net.module.compare(net(x), y).backward()",
        "(net(x).sum() + net.module.penalty(0.1)).backward()",
        "with torch.no_grad():\n    net.module.loss(x, y)",
        "print(net.module.loss(x, y))",
        "net(x).sum().backward()\nnet.module.encode(x).sum().backward()",
        "code = net.module.encode(x).detach()\nnn.Linear(4, 1).cuda()(code).sum().backward()",
        "inner = net.module\ninner(x).sum().backward()\nnet(x)",
        "net.eval()\nnet.module.encode(x).sum().backward()",
        "student = Net().cuda()\ntorch.optim.SGD(student.parameters())\n"
        "net.module.fc(student(x)).sum().backward()",
        "net.module.fc(x).sum().backward()\ntorch.autograd.grad(net(x).sum(), x)",
        "for row in net(x):\n    net.module.fc(row).sum().backward()",
        "class Loss(nn.Module):\n    def forward(self, model, x):\n        return model(x).sum()\n"
        "(Loss()(net, x) + net.module.fc(x).sum()).backward()",
    ],
)
def test_other_uses_of_the_bare_model_are_quiet(workbench, text):
    assert codes(workbench, script(text)) == []


@pytest.mark.parametrize(
    "start",
    [
        "class Other(Net):\n    pass\nnet = nn.DataParallel(Net() if small else Other()).cuda()\n",
        "from timm import create_model\nnet = nn.DataParallel(create_model('a')).cuda()\n",
    ],
)
def test_a_model_of_no_one_known_class_is_not_rerouted(workbench, start):
    lines = patch(workbench, "net.loss(x, y).backward()", start)
    assert lines == ["net.module.loss(x, y).backward()"]
    assert workbench.codes() == ["DPF406"]


def test_training_through_two_methods_keeps_both_findings(workbench):
    patch(workbench, "(net.loss(x, y) + net.total(x, y)).backward()")
    assert workbench.codes() == ["DPF406", "DPF406"]


def test_a_training_call_does_not_hide_behind_a_name(workbench):
    text = "print(net.fc)\nnet.masked(x, y).backward()\nwith torch.no_grad():\n    net(x)"
    patch(workbench, text, MAYBE)
    assert workbench.codes() == ["DPF406"]


def test_an_assumed_wrap_edits_only_the_access(workbench):
    source = script("net(x)\nprint(net.fc)", "net = Net().cuda()\n")
    assert added(workbench, source, "--unsafe-fixes", "--assume-wrapped") == [f"print({BARE}.fc)"]


def test_forward_keeps_its_docstring(workbench):
    forward = '"""Scores."""\nreturn self.fc(x)'
    source = model(forward, methods=METHODS, after=DATA + WRAPPED + "net.loss(x, y).backward()")
    fixed = workbench.fixed("model.py", source, "--unsafe-fixes").decode()
    assert '"""Scores."""\n        if y is not None:' in fixed


def test_an_inference_method_is_reached_through_module(workbench):
    assert patch(workbench, "print(net.encode(x))") == ["print(net.module.encode(x))"]


def test_several_uses_share_one_name(workbench):
    assert patch(workbench, "print(net.fc)\nprint(net.encode(x))", MAYBE) == [
        f"bare_net = {BARE}",
        "print(bare_net.fc)",
        "print(bare_net.encode(x))",
    ]


def test_a_rebound_model_is_not_given_a_name(workbench):
    text = "print(net.fc)\nnet = net.cuda()\nprint(net.encode(x))"
    assert patch(workbench, text, MAYBE) == [f"print({BARE}.fc)", f"print({BARE}.encode(x))"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("found = hasattr(net, 'fc')", "found = hasattr(net.module, 'fc')"),
        ("found = getattr(net, 'fc', None)", "found = getattr(net.module, 'fc', None)"),
        ("found = isinstance(net, Net)", "found = isinstance(net.module, Net)"),
        ("found = type(net).__name__ == 'Net'", "found = type(net.module).__name__ == 'Net'"),
        ("body = list(net.children())[:-1]", "body = list(net.module.children())[:-1]"),
        (
            "head = [p for n, p in net.named_parameters() if n.startswith('fc')]",
            "head = [p for n, p in net.module.named_parameters() if n.startswith('fc')]",
        ),
        (
            "import inspect\nnames = inspect.signature(net.forward)\nnet(x)",
            f"names = inspect.signature({BARE}.forward)",
        ),
        (
            """
            from inspect import getfullargspec
            def wanted(function):
                return getfullargspec(function).args
            def run(net):
                return wanted(net.forward)
            run(net)
            """,
            f"return wanted({BARE}.forward)",
        ),
    ],
)
def test_reflection_is_given_the_model(workbench, text, expected):
    assert patch(workbench, text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "found = hasattr(net, 'fc') or hasattr(net.module, 'fc')",
        "found = hasattr(net, 'no_such_part')",
        "print(type(net).__name__)",
        "found = type(net).__name__ == 'DataParallel'",
        "found = isinstance(net, nn.Module)",
        "if isinstance(net, dict):\n    print(net.items())",
        "inner = net if isinstance(net, Net) else net.module",
        "if not isinstance(net, Net):\n    net = net.module",
        "if hasattr(net, 'fc'):\n    print(net.fc)\nelse:\n    print(net.module.fc)",
        "biases = [p for n, p in net.named_parameters() if 'bias' in n]",
        "for name, child in net.named_children():\n    print(name)",
        "def walk(m):\n    for n, c in m.named_children():\n        if n != 'a':\n"
        "            walk(c)\nwalk(net)",
        "out = net.module.encode(x) if parallel else net.penalty(1)",
    ],
)
def test_code_that_allows_for_a_wrapper_is_quiet(workbench, text):
    assert codes(workbench, script(text, MAYBE)) == []


SAVE = "torch.save(net.state_dict(), path)\n"


@pytest.mark.parametrize(
    "load",
    [
        "Net().load_state_dict(torch.load(path))",
        "print(Net().state_dict().keys())\nNet().load_state_dict(torch.load(path))",
        "Net().load_state_dict(state_dict=torch.load(path), strict=False)",
        "old = torch.load(path)\n"
        "Net().load_state_dict({k.replace('gamma', 'weight'): v for k, v in old.items()})",
        "new = {}\nfor k, v in torch.load(path).items():\n"
        "    new[k.replace('gamma', 'weight')] = v\nNet().load_state_dict(new)",
    ],
)
def test_the_bare_model_is_saved(workbench, load):
    assert "torch.save(net.module.state_dict(), path)" in patch(workbench, SAVE + load)
    assert workbench.codes() == []


@pytest.mark.parametrize(
    "keys",
    ["k[7:]", "k.replace('module.', '')", "k.split('.', 1)[1]", "k.replace(prefix, '')", "fix(k)"],
)
def test_keys_that_may_lose_the_prefix_are_quiet(workbench, keys):
    load = f"Net().load_state_dict({{{keys}: v for k, v in torch.load(path).items()}})"
    assert codes(workbench, script(SAVE + load)) == []


def test_a_load_that_relies_on_the_prefix_keeps_the_save(workbench):
    text = SAVE + "Net().load_state_dict({k[7:]: v for k, v in torch.load(path).items()})\n"
    lines = patch(workbench, text + "def serve():\n    Net().load_state_dict(torch.load(path))")
    assert lines == LOADS_EITHER_FORM


def test_a_load_into_an_unknown_model_keeps_the_save(workbench):
    text = SAVE + "Net().load_state_dict(torch.load(path))\nother.load_state_dict(torch.load(path))"
    assert patch(workbench, text) == LOADS_EITHER_FORM


def test_code_that_names_a_prefixed_key_keeps_the_save(workbench):
    text = SAVE + "Net().load_state_dict(torch.load(path))\ntorch.load(path)['module.fc.bias']"
    assert patch(workbench, text) == LOADS_EITHER_FORM


def test_a_copy_needs_no_new_keys(workbench):
    lines = patch(workbench, "Net().load_state_dict(net.state_dict())")
    assert lines == ["Net().load_state_dict(net.module.state_dict())"]


@pytest.mark.parametrize(
    "load",
    [
        "Net().load_state_dict(torch.hub.load_state_dict_from_url(url))",
        "from torch.utils import model_zoo\nNet().load_state_dict(model_zoo.load_url(url))",
        "try:\n    net.load_state_dict(torch.load(path))\n"
        "except RuntimeError:\n    net.module.load_state_dict(torch.load(path))",
        "if resume:\n    net.load_state_dict(torch.load(path))\n"
        "else:\n    net.module.load_state_dict(torch.load(pretrained))",
    ],
)
def test_a_load_of_files_from_elsewhere_is_quiet(workbench, load):
    assert codes(workbench, script(SAVE + load)) == []


def test_either_wrapper_has_the_bare_model_inside(workbench):
    text = """
if rank != -1:
    net = nn.parallel.DistributedDataParallel(net)
loss = net(x)[0]
if torch.cuda.device_count() > 1:
    loss = loss.mean()
loss.backward()
(net.module if hasattr(net, "module") else net).encode(x)
"""
    assert codes(workbench, script(text, MAYBE)) == []


@pytest.mark.parametrize(("phase", "expected"), [("!=", []), ("==", ["DPF403"])])
def test_the_wrapper_may_be_dropped_for_evaluation(workbench, phase, expected):
    text = f"""
def run(net, phase):
    if phase {phase} "train":
        net = net.module
    loss = net(x).mean()
    if phase == "train":
        loss.backward()
run(net, input())
"""
    assert codes(workbench, script(text)) == expected


@pytest.mark.parametrize(
    "factory",
    ["def get_model(name):\n    return Net()", "def get_model(name):\n    return registry[name]()"],
)
def test_every_file_takes_either_form(workbench, factory):
    imports = "import torch\nfrom torch import nn\nfrom model import get_model\n"
    files = {
        "model.py": model("return self.fc(x)", after=factory),
        "train.py": imports
        + MAYBE.replace("Net()", "get_model(name)")
        + 'net.load_state_dict(torch.load(path)["net"])\n'
        + 'torch.save({"net": net.state_dict()}, path)\n',
        "serve.py": imports
        + 'def serve(path):\n    get_model(name).load_state_dict(torch.load(path)["net"])\n',
    }
    fixed = workbench.fixed_together(files, "--unsafe-fixes")
    either = STRIPPED % 'torch.load(path)["net"]'
    assert f"{BARE}.load_state_dict(" in fixed["train.py"].decode()
    assert either in fixed["train.py"].decode()
    assert f"{BARE}.state_dict()" in fixed["train.py"].decode()
    assert either in fixed["serve.py"].decode()
    assert workbench.codes() == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "device = 'cuda:1'\nnet = nn.DataParallel(Net().to(device))\nnet(x)",
            "device = 'cuda:0'",
        ),
        (
            "device = torch.device('cuda')\n"
            "net = nn.DataParallel(Net(), device_ids=[2, 3]).to(device)\nnet(x)",
            "device = torch.device('cuda:2')",
        ),
        (
            "net = nn.DataParallel(Net(), device_ids=[1, 0]).cuda()\nnet(x)",
            "net = nn.DataParallel(Net(), device_ids=[1, 0], output_device=0).cuda(1)",
        ),
        (
            "def place(net):\n    if isinstance(net, nn.DataParallel):\n        net.cuda()",
            "net.cuda(net.device_ids[0])",
        ),
        (
            "net = nn.DataParallel(torch.load(path, map_location='cpu'))\nnet(x)",
            "net = nn.DataParallel(torch.load(path, map_location='cpu')).cuda()",
        ),
    ],
)
def test_the_model_and_the_labels_meet(workbench, text, expected):
    assert patch(workbench, text, "") == [expected]
    assert workbench.codes() == []


@pytest.mark.parametrize(
    "text",
    [
        "net = nn.DataParallel(torch.load(path))\nnet(x)",
        "net = nn.DataParallel(torch.load(path, map_location='cpu')).cuda()\nnet(x)",
        "net = nn.DataParallel(torch.load(path, map_location='cpu'))\nnet.eval().cuda()\nnet(x)",
        "def place(m):\n    m.cuda()\nnet = torch.load(path, map_location='cpu')\nplace(net)\n"
        "nn.DataParallel(net)(x)",
        "net = nn.DataParallel(Net())\nif isinstance(net, nn.DataParallel):\n    net.cuda()",
    ],
)
def test_a_model_that_may_be_in_place_is_quiet(workbench, text):
    assert codes(workbench, script(text, "")) == []


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        ("return getattr(self, 'run_' + task)(x)", ["DPF103"]),
        ("return getattr(self, f'run_{task}')(x)", ["DPF103"]),
        ("return getattr(self, 'run_%s' % task)(x)", ["DPF103"]),
        ("name = '{}_noisy'.format(task)\nrun = getattr(self, name)\nreturn run(x)", ["DPF103"]),
        ("return getattr(self, task or 'run_noisy')(x)", ["DPF103"]),
        ("return getattr(self, 'layer%d' % task)(x)", ["DPF107"]),
        ("return getattr(self, task)(x)", ["DPF107"]),
    ],
)
def test_a_computed_name_leads_to_every_method_that_fits(workbench, forward, expected):
    methods = "def run_noisy(self, x):\n    return self.fc(x) + torch.ones(4)"
    assert codes(workbench, model(forward, args="x, task", methods=methods)) == expected


PASSES_READS_ON = """
class Parallel(nn.DataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)
"""
ADDS_NOTHING = "class Parallel(nn.DataParallel):\n    pass"
SPLITS_ITSELF = "class Parallel(nn.DataParallel):\n    def scatter(self, *given):\n        return 0"
UNWRAP = "bare = net.module if isinstance(net, Parallel) else net\n"


@pytest.mark.parametrize(
    ("subclass", "use", "expected"),
    [
        (PASSES_READS_ON, "net(x).backward()", ["DPF505"]),
        (PASSES_READS_ON, "print(net.fc, hasattr(net, 'fc'))", []),
        (PASSES_READS_ON, "Net().load_state_dict(net.state_dict())", ["DPF404"]),
        (PASSES_READS_ON, UNWRAP + "Net().load_state_dict(bare.state_dict())", []),
        (ADDS_NOTHING, "print(net.fc)", ["DPF403"]),
        (ADDS_NOTHING, UNWRAP + "print(bare.fc)", []),
        (SPLITS_ITSELF, "net(x).backward()", []),
    ],
)
def test_a_subclass_that_works_as_the_wrapper_does_is_one(workbench, subclass, use, expected):
    script = f"net = Net().cuda()\nif several:\n    net = Parallel(net)\n{use}"
    source = model("return self.fc(x).mean()", before=subclass, after=script)
    assert codes(workbench, source) == expected


@pytest.mark.parametrize(
    ("made", "tested", "expected"),
    [
        ("nn.DataParallel", "Parallel", ["DPF403"]),
        ("Parallel", "nn.DataParallel", []),
        ("Heir", "Parallel", []),
        ("Parallel", "Heir", ["DPF403"]),
    ],
)
def test_a_wrapper_is_an_instance_of_its_own_classes_only(workbench, made, tested, expected):
    classes = ADDS_NOTHING + "\nclass Heir(Parallel):\n    pass"
    unwrap = f"bare = net.module if isinstance(net, {tested}) else net"
    script = f"net = {made}(Net().cuda())\n{unwrap}\nprint(bare.fc)"
    assert codes(workbench, model("return self.fc(x)", before=classes, after=script)) == expected


@pytest.mark.parametrize(
    ("line", "safety"),
    [
        ("sys.stderr.write('old keys start with module.module, new ones do not')", "safe"),
        ("message = 'expected no module.module. in the keys'", "safe"),
        ("old = 'module.module.'", "unsafe"),
        ("weight = net.state_dict()[f'module.module.{name}']", "unsafe"),
        (r"prefix = re.compile(r'^module\.module\.')", "unsafe"),
    ],
)
def test_only_a_key_relies_on_both_prefixes(workbench, line, safety):
    assert safeties(workbench, script(f"net = nn.DataParallel(net)\n{line}")) == [safety]


def test_a_second_wrapper_that_passes_reads_on_is_not_safe_to_remove(workbench):
    script = "net = nn.DataParallel(Net().cuda())\nnet = Parallel(net)"
    source = model("return self.fc(x)", before=PASSES_READS_ON, after=script)
    assert safeties(workbench, source) == ["unsafe"]
