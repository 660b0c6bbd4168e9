"""CPU tensors in code that no forward reaches."""

import pytest

from tests.rules.snippets import HEADER, added, codes, model

SAMPLE = "def sample(self, count):\n    return self.fc(torch.ones(count, 4))"
BLEND = HEADER + "def blend(x):\n    return x + torch.ones(x.size(1))\n\n\n"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("", ["DPF107"]),
        ("net = Net().cuda()\nnet.sample(2)", ["DPF106"]),
        ("net = Net()\nnet.to('cuda:1')\nnet.sample(2)", ["DPF106"]),
        ("net = Net()\nnet.sample(2)\nnet.cuda()", []),
        ("net = Net().cuda()\nnet.cpu().sample(2)", []),
        ("Net().sample(2)", []),
    ],
)
def test_a_method_is_judged_by_where_scripts_have_put_the_module(workbench, script, expected):
    assert codes(workbench, model("return self.fc(x)", methods=SAMPLE, after=script)) == expected


def test_a_method_that_the_constructor_applies_runs_before_any_move(workbench):
    init = "self.fc = nn.Linear(4, 4)\nself.apply(self.jitter)"
    method = "def jitter(self, layer):\n    self.fc.weight.data += torch.ones(4, 4)"
    assert codes(workbench, model("return self.fc(x)", init, methods=method)) == []


def test_an_attribute_that_an_overridden_to_moves_is_left_alone(workbench):
    init = "self.fc = nn.Linear(4, 4)\nself.scale = torch.ones(4)"
    act = "def act(self, x):\n    return self.fc(x) * self.scale\n"
    move = "def to(self, device):\n    self.scale = self.scale.to(device)\n    return self"
    assert codes(workbench, model("return self.fc(x)", init, methods=act)) == ["DPF107"]
    assert codes(workbench, model("return self.fc(x)", init, methods=act + move)) == []


@pytest.mark.parametrize(
    "caller",
    [
        "blend(torch.ones(2, 4).cuda())",
        "def step(net, batch):\n    return blend(net(batch.cuda()))",
        "def step(x, to):\n    return blend(x.to(to))\nstep(load(), torch.device('cuda'))",
        "class Coach:\n    def __init__(self):\n        self.where = 'cuda:0'\n"
        "    def step(self, x):\n        return blend(x.to(self.where))",
    ],
)
def test_a_function_that_is_handed_a_gpu_tensor_is_an_error(workbench, caller):
    assert codes(workbench, BLEND + caller) == ["DPF106"]
    assert added(workbench, BLEND + caller) == ["return x + torch.ones(x.size(1), device=x.device)"]


def test_a_function_with_no_gpu_in_sight_needs_assume_wrapped(workbench):
    assert codes(workbench, BLEND) == []
    assert codes(workbench, BLEND, "--assume-wrapped") == ["DPF107"]


@pytest.mark.parametrize(
    "user",
    [
        "blend(torch.ones(2, 4))",
        "class Rows:\n    def __getitem__(self, row):\n        return blend(self.rows[row])",
        "loader = torch.utils.data.DataLoader(rows, collate_fn=blend)",
    ],
)
def test_cpu_code_stays_quiet(workbench, user):
    assert codes(workbench, BLEND + user, "--assume-wrapped") == []


def test_a_constructor_that_is_given_a_gpu_tensor(workbench):
    source = HEADER + (
        "class Steps(nn.Module):\n"
        "    def __init__(self, betas):\n"
        "        super().__init__()\n"
        "        self.register_buffer('before', torch.cat([torch.ones(1), betas]))\n"
    )
    assert codes(workbench, source + "Steps(torch.ones(3))") == []
    assert added(workbench, source + "Steps(torch.ones(3).cuda())") == [
        "self.register_buffer('before', torch.cat([torch.ones(1, device=betas.device), betas]))"
    ]


def test_a_model_may_want_some_arguments_on_the_cpu(workbench):
    train = """
        def train(words):
            net = Net()
            return net(words.cuda(), torch.LongTensor([3, 2]))
    """
    forward = "return self.fc(x)[: int(sizes.numpy().max())]"
    assert "DPF106" not in codes(workbench, model(forward, args="x, sizes", after=train))


def test_an_optional_argument_of_torchs_has_to_be_on_the_device_too(workbench):
    loss = "def loss(self, out, y):\n    return F.cross_entropy(out, y, weight=torch.ones(4))"
    assert codes(workbench, model("return self.fc(x)", methods=loss)) == ["DPF107"]
