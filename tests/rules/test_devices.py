"""DPF101, DPF102 and DPF104, and the choice of anchor."""

import pytest

from tests.rules.snippets import added, codes, model, safeties

PINNED = 'device = torch.device("cuda:0")'


@pytest.mark.parametrize(
    ("move", "before", "code"),
    [
        (".to(device)", PINNED, "DPF101"),
        (".to(device)", 'device = "cuda:1" if torch.cuda.is_available() else "cpu"', "DPF101"),
        (".to(device)", 'gpu = 1\ndevice = torch.device(f"cuda:{gpu}")', "DPF101"),
        (".to(device)", 'device = torch.device("cuda", 0)', "DPF101"),
        (".to(device)", 'def setup():\n    global device\n    device = "cuda:0"', "DPF101"),
        (
            ".to(args.device)",
            'p.add_argument("--device", default="cuda:0")\nargs = p.parse_args()',
            "DPF101",
        ),
        (".cuda(0)", "", "DPF101"),
        (".cuda(device_id=0)", "", "DPF101"),
        (".cuda()", "", "DPF102"),
        (".to(device)", 'device = "cuda"', "DPF102"),
        (".to(device)", "from elsewhere import device", "DPF102"),
        (".to(args.device)", "args = load()", "DPF102"),
    ],
)
def test_every_spelling_of_a_stored_device(workbench, move, before, code):
    source = model(f"return self.fc(x) + torch.ones(4){move}", before=before)
    assert codes(workbench, source) == [code]
    assert added(workbench, source) == ["return self.fc(x) + torch.ones(4).to(x.device)"]


@pytest.mark.parametrize(
    "move",
    [
        ".to(x.device)",
        ".to(x)",
        ".type_as(x)",
        ".type(x.type())",
        ".cuda(x.get_device())",
        ".to(self.fc.weight.device)",
        '.to("cuda" if x.is_cuda else "cpu")',
        '.to(f"cuda:{x.get_device()}")',
        ".to(where)",
        ".cuda().to(x.device)",
    ],
)
def test_a_device_from_the_call_is_left_alone(workbench, move):
    assert (
        codes(workbench, model(f"return self.fc(x) + torch.ones(4){move}", args="x, where")) == []
    )


@pytest.mark.parametrize(
    ("args", "first"),
    [
        ("x=None", "y = self.fc(x) if x is not None else 0"),
        ("x", "y = self.fc(x[0])"),
        ("x", "y = self.fc(x.data)"),
        ("x", "y = self.fc(x.text) + x.size(0)"),
        ("x", "y = self.fc(torch.from_numpy(x.reshape(x.shape[0], 4)).to(self.fc.bias.device))"),
        ("x", "y = self.fc(x); del x"),
        ("x", "y = self.fc(x); x = 3"),
    ],
)
def test_an_argument_that_may_be_no_tensor_is_no_anchor(workbench, args, first):
    source = model(f"{first}\nreturn y + torch.ones(4).to(device)", args=args, before=PINNED)
    assert added(workbench, source) == ["return y + torch.ones(4).to(self.fc.weight.device)"]


def test_a_weight_that_a_subclass_replaces_is_no_anchor(workbench):
    source = model(
        "return self.out(self.fc(x.to(device)))",
        "self.fc = nn.Linear(4, 4)\nself.out = nn.Linear(4, 4)",
        before=PINNED,
        after="""
            class Bare(Net):
                def __init__(self):
                    super().__init__()
                    self.fc = nn.Identity()
        """,
    )
    assert added(workbench, source) == ["return self.out(self.fc(x.to(self.out.weight.device)))"]


def test_layers_from_either_branch_of_the_constructor(workbench):
    init = "if rest:\n    self.a = nn.Linear(4, 4)\nelse:\n    self.b = nn.Linear(4, 4)"
    source = model("return torch.ones(4).to(device)", init, before=PINNED)
    anchor = '(self.a if hasattr(self, "a") else self.b).weight'
    assert added(workbench, source) == [f"return torch.ones(4).to({anchor}.device)"]


def test_no_anchor_means_no_safe_fix(workbench):
    assert safeties(workbench, model("return x.to(device)", "pass", before=PINNED)) == [None]


def test_a_device_handed_to_a_helper_is_replaced_at_the_call(workbench):
    helper = f"{PINNED}\ndef place(t, where):\n    return t.to(where)"
    source = model("return self.fc(x) + place(torch.ones(4), device)", before=helper)
    assert added(workbench, source) == ["return self.fc(x) + place(torch.ones(4), x.device)"]


def test_a_helper_with_no_anchor_is_followed_by_a_move(workbench):
    helper = "def to_var(t):\n    return Variable(t.cuda(0))"
    source = model("return self.fc(x) + to_var(torch.ones(4))", before=helper)
    assert added(workbench, source) == ["return self.fc(x) + to_var(torch.ones(4)).to(x.device)"]


def test_cuda_keeps_its_other_arguments(workbench):
    source = model("return self.fc(x.cuda(0, non_blocking=True))")
    assert added(workbench, source) == [
        "return self.fc(x.to(self.fc.weight.device, non_blocking=True))"
    ]


def test_a_cuda_type_draws_on_the_replicas_device(workbench):
    source = model("return self.fc(x) * torch.cuda.FloatTensor(4).normal_()")
    assert added(workbench, source) == [
        "return self.fc(x) * torch.empty(4, dtype=torch.float, device=x.device).normal_()"
    ]


def test_a_childs_first_parameter_becomes_that_childs_weight(workbench):
    init = "self.fc = nn.Linear(4, 4)\nself.out = nn.Linear(4, 4)"
    source = model("return self.out(x.to(next(self.out.parameters()).dtype))", init)
    assert added(workbench, source) == ["return self.out(x.to(self.out.weight.dtype))"]


def test_the_value_of_the_first_parameter_is_not_safely_replaced(workbench):
    assert safeties(workbench, model("return x * next(self.parameters()).sum()")) == ["unsafe"]


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        ("import pytorch_lightning as pl", "pl.LightningModule"),
        ("from transformers import BertPreTrainedModel", "BertPreTrainedModel"),
    ],
)
def test_third_party_bases_are_modules_with_their_own_device(workbench, imports, base):
    forward = "return self.fc(x) + torch.ones(4, device=self.device) + torch.ones(4).cuda(0)"
    source = model(forward, before=imports).replace("Net(nn.Module)", f"Net({base})")
    assert codes(workbench, source) == ["DPF101"]
