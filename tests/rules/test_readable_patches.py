"""A patch mends the cause once, as a maintainer would."""

import pytest

from tests.rules.snippets import added, model, safeties

FC = "self.fc = nn.Linear(4, 4)\n"


def test_a_device_that_is_in_scope_is_the_anchor(workbench):
    source = model("device = x.device\nreturn self.fc(x) + torch.ones(4)")
    assert added(workbench, source) == ["return self.fc(x) + torch.ones(4, device=device)"]


def test_a_device_index_is_no_anchor(workbench):
    source = model("device = x.get_device()\nreturn self.fc(x) + torch.ones(4)")
    assert added(workbench, source) == ["return self.fc(x) + torch.ones(4, device=x.device)"]


def test_tensors_that_are_combined_are_made_in_the_right_place(workbench):
    forward = """
        mask = torch.ones(4)
        goal = torch.zeros(4)
        y = self.fc(x)
        return F.mse_loss(y * mask, goal * mask) + (y * mask).sum() + (y - goal).sum()
    """
    assert added(workbench, model(forward)) == [
        "mask = torch.ones(4, device=x.device)",
        "goal = torch.zeros(4, device=x.device)",
    ]


def test_a_variable_that_has_to_be_made_on_the_cpu_is_moved_once(workbench):
    forward = """
        mask = torch.bernoulli(torch.ones(x.size(1)) / 2)
        y = self.fc(x * mask)
        return self.fc(y * mask) * mask
    """
    assert added(workbench, model(forward)) == ["mask = mask.to(x.device)"]


def test_an_attribute_that_is_read_often_gets_a_local(workbench):
    init = FC + "self.gain = torch.ones(4, requires_grad=True)"
    forward = "y = self.fc(x) * self.gain\nreturn y * self.gain + self.gain"
    assert added(workbench, model(forward, init)) == [
        "gain = self.gain.to(x.device)",
        "y = self.fc(x) * gain",
        "return y * gain + gain",
    ]


def test_an_optional_attribute_becomes_an_optional_buffer(workbench):
    init = FC + "self.bias = torch.ones(4) if rest else None"
    assert added(workbench, model("return F.linear(x, self.fc.weight, self.bias)", init)) == [
        'self.register_buffer("bias", torch.ones(4) if rest else None, persistent=False)'
    ]


def test_what_may_be_none_is_tested_in_a_statement(workbench):
    init = FC + "self.bias = torch.ones(4, requires_grad=True) if rest else None"
    assert added(workbench, model("return F.linear(x, self.fc.weight, self.bias)", init)) == [
        "bias = self.bias",
        "if bias is not None:",
        "bias = bias.to(x.device)",
        "return F.linear(x, self.fc.weight, bias)",
    ]


@pytest.mark.parametrize(
    ("made", "fixed"),
    [
        ("FloatTensor(2, 4).zero_()", "torch.zeros(2, 4, dtype=torch.float, device=x.device)"),
        ("LongTensor([1, 2])", "torch.tensor([1, 2], dtype=torch.long, device=x.device)"),
        ("HalfTensor(x.size())", "torch.empty(x.size(), dtype=torch.half, device=x.device)"),
        ("FloatTensor(np.ones(4))", "torch.FloatTensor(np.ones(4)).to(x.device)"),
    ],
)
def test_a_cuda_type_no_longer_allocates_on_the_current_gpu(workbench, made, fixed):
    assert added(workbench, model(f"return self.fc(x) + torch.cuda.{made}")) == [
        f"return self.fc(x) + {fixed}"
    ]


WORDS = "\n".join(
    f"def part{n}(self):\n    return self.fc(torch.ones(4).to('cuda:0'))" for n in range(4)
)
ALL_PARTS = "return self.part0() + self.part1() + self.part2() + self.part3()"


@pytest.mark.parametrize(
    ("init", "name"),
    [("", "device"), ("self.device = 0", "_device"), ("setattr(*rest)", "_device")],
)
def test_a_weight_that_many_lines_ask_is_named_once(workbench, init, name):
    assert added(workbench, model(ALL_PARTS, FC + init, args="words", methods=WORDS)) == [
        *[f"return self.fc(torch.ones(4).to(self.{name}))"] * 4,
        "@property",
        f"def {name}(self):",
        "return self.fc.weight.device",
    ]


def test_no_line_borrows_the_device_of_one_that_still_names_its_own(workbench):
    forward = "a = torch.ones(4).cuda()\nb = torch.ones(4).cuda()\nreturn a.sum() + b.sum()"
    assert added(workbench, model(forward, "", args="words")) == []


@pytest.mark.parametrize(("given", "safety"), [("torch.ones(4)", "safe"), ("0.5", "unsafe")])
def test_the_input_is_taken_for_a_tensor_unless_a_caller_says_otherwise(workbench, given, safety):
    source = model("return x * torch.ones(4)", "", after=f"Net().cuda()({given})")
    assert safeties(workbench, source) == [safety]


def test_the_result_of_a_helper_with_no_anchor_is_moved(workbench):
    helper = """
        def noise(shape, kind="normal"):
            if kind == "normal":
                return torch.randn(*shape).cuda()
            return torch.rand(*shape).cuda()
    """
    source = model("return self.fc(x) + noise(x.shape, self.kind)", before=helper)
    assert added(workbench, source) == [
        "return self.fc(x) + noise(x.shape, self.kind).to(x.device)"
    ]


def test_what_the_statement_looks_into_needs_no_test_for_none(workbench):
    init = FC + "self.table = torch.ones(2, 4, requires_grad=True) if rest else None"
    forward = "return self.fc(x) * self.table[0] + self.table[1] + self.table[0]"
    assert added(workbench, model(forward, init)) == [
        "table = self.table.to(x.device)",
        "return self.fc(x) * table[0] + table[1] + table[0]",
    ]


@pytest.mark.parametrize(
    ("name", "pin", "is_old"),
    [
        ("requirements.txt", "numpy\ntorch==1.2.0\ntorchvision==0.4", True),
        ("environment.yml", "dependencies:\n  - pytorch=1.4.0", True),
        ("requirements.txt", "torch>=1.2", False),
        ("requirements.txt", "torchvision==0.4\ntorch==2.1.0", False),
    ],
)
def test_a_patch_runs_on_the_torch_that_the_project_pins(workbench, name, pin, is_old):
    workbench.write(name, pin)
    source = model("return self.fc(x) * self.gain", FC + "self.gain = torch.ones(4)")
    assert ("persistent" not in added(workbench, source)[0]) == is_old
