"""Facts that cross files, and the rules that need a wrapped model."""

import pytest

from tests.rules.snippets import HEADER, added, codes, model

WRAPPED = "model = nn.DataParallel(nn.Linear(4, 2)).cuda()\n"


def summary(workbench, *paths):
    return [(f["path"], f["code"], bool(f["fix"])) for f in workbench.findings(*paths)]


def test_a_device_through_constructors_in_other_files(workbench):
    source = model(
        "return self.fc(x) + torch.ones(4).to(self.where)",
        "self.where = where\nself.fc = nn.Linear(4, 4)",
    )
    workbench.write("nets/inner.py", source.replace("*rest, **options", "where"))
    workbench.write("nets/__init__.py", "from .inner import Net\n")
    workbench.write(
        "train.py", 'import nets\n\ndef build(to):\n    return nets.Net(to)\n\nbuild("cuda:1")\n'
    )
    assert summary(workbench, "nets/inner.py") == [("nets/inner.py", "DPF101", True)]


def test_one_file_and_the_whole_project_agree_on_a_helper(workbench):
    workbench.write(
        "masks.py", HEADER + "def causal(x):\n    return torch.ones(x.size(1), 4).tril()\n"
    )
    workbench.write(
        "model.py", model("return self.fc(x) * causal(x)", before="from masks import causal")
    )
    assert summary(workbench) == summary(workbench, "masks.py") == [("masks.py", "DPF103", True)]


def test_a_helper_with_no_anchor_is_reported_in_its_callers_file(workbench):
    workbench.write("masks.py", HEADER + "def causal(n):\n    return torch.ones(n, 4).tril()\n")
    workbench.write(
        "model.py", model("return self.fc(x) * causal(2)", before="from masks import causal")
    )
    assert summary(workbench) == [("model.py", "DPF103", True)]


def test_an_attribute_of_a_subclass_in_another_file(workbench):
    workbench.write("base.py", model("return self.fc(x) * self.w"))
    subclass = (
        "from base import Net\n\nclass Sub(Net):\n    def __init__(self):\n"
        "        super().__init__()\n        self.w = torch.ones(4)\n"
    )
    workbench.write("sub.py", HEADER + subclass)
    assert summary(workbench) == [("sub.py", "DPF301", True)]


@pytest.mark.parametrize(
    "second",
    [
        "if not isinstance(model, nn.DataParallel):\n    model = nn.DataParallel(model)",
        "model = model.module\nmodel = nn.DataParallel(model)",
        "if hasattr(model, 'module'):\n    model = model.module\nmodel = nn.DataParallel(model)",
        "model = nn.Linear(4, 2).cuda()\nmodel = nn.DataParallel(model)",
    ],
)
def test_a_second_wrap_of_a_bare_model_is_fine(workbench, second):
    assert codes(workbench, f"{HEADER}{WRAPPED}{second}\n") == []


def test_wraps_under_settings_that_exclude_each_other(workbench):
    workbench.write(
        "make.py",
        HEADER + "def make(opt):\n    m = nn.Linear(4, 2)\n    if opt.gpus and not opt.fp16:\n"
        "        m = nn.DataParallel(m)\n    return m\n",
    )
    workbench.write(
        "train.py",
        HEADER
        + "from make import make\n\nm = make(opt)\nif opt.fp16:\n    m = nn.DataParallel(m)\n",
    )
    assert summary(workbench) == []


def test_removing_a_wrap_keeps_its_comment_and_its_move(workbench):
    source = (
        f"{HEADER}{WRAPPED}model = nn.DataParallel(model)  # all GPUs\n"
        "net = nn.DataParallel(model).eval()\n"
    )
    assert added(workbench, source) == ["# all GPUs", "net = model.eval()"]


def test_a_trainer_that_wraps_what_it_is_given(workbench):
    trainer = (
        "class Trainer:\n    def __init__(self, net):\n        self.net = nn.DataParallel(net)\n"
    )
    source = f"{HEADER}{trainer}\n{WRAPPED}Trainer(model)\nTrainer(nn.Linear(4, 2))\n"
    assert added(workbench, source) == [
        "self.net = net if isinstance(net, nn.DataParallel) else nn.DataParallel(net)"
    ]


@pytest.mark.parametrize(
    ("forward", "args", "code"),
    [
        ("return self.fc(batch.text)", "batch", "DPF501"),
        ("return self.fc(x).mean().item()", "x", "DPF505"),
        ("return self.fc(x).cpu()", "x", "DPF505"),
        ("return nn.Linear(4, 4).to(x.device)(x)", "x", "DPF303"),
    ],
)
def test_some_rules_wait_for_a_wrap(workbench, forward, args, code):
    source = model(forward, args=args)
    assert codes(workbench, source) == []
    assert codes(workbench, source, "--assume-wrapped") == [code]


def test_a_method_is_checked_for_a_caller_that_never_imports_it(workbench):
    blend = "def blend(self, x):\n    return x + torch.ones(4)"
    workbench.write("bank.py", model("return x", methods=blend).replace("Net", "Bank"))
    head = model("return self.bank.blend(self.fc(x))", "self.fc, self.bank = nn.Linear(4, 4), bank")
    workbench.write("head.py", head.replace("Net", "Head").replace("*rest, **options", "bank"))
    imports = "from bank import Bank\nfrom head import Head"
    workbench.write(
        "net.py", model("return self.head(x)", "self.head = Head(Bank())", before=imports)
    )
    assert [(f["path"], f["code"]) for f in workbench.findings()] == [("bank.py", "DPF103")]


def test_a_wrapper_under_a_name_that_another_file_gave_it(workbench):
    workbench.write("config.py", HEADER + "from torch.nn import DataParallel as DP\n")
    workbench.write("utils.py", "from config import *\n")
    workbench.write("train.py", "from utils import *\n\nprint(DP(nn.Linear(4, 2)).in_features)\n")
    assert summary(workbench) == [("train.py", "DPF403", True)]
