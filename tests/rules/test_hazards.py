"""Code elsewhere in a project that makes the idiomatic fix harmful, however it is spelled."""

import pytest

from tests.rules.snippets import added, codes, model, safeties

SCALED = ("return self.fc(x) * self.scale", "self.fc = nn.Linear(4, 4)\nself.scale = torch.ones(4)")
HEADS = ("return sum(h(x) for h in self.heads)", "self.heads = [nn.Linear(4, 4), nn.Linear(4, 4)]")
WRAPPED = "net = Net().cuda()\nwrapped = nn.DataParallel(net)\n"


@pytest.mark.parametrize(
    "code",
    [
        {"after": "thing = Net()\nthing.double()"},
        {"after": "thing = Net().to(torch.float16 if small else torch.float32)"},
        {"after": "thing = Net().to('cuda', precision)"},
        {"after": "def load(thing):\n    return thing.half()"},
        {"after": "wrapped = MMDistributedDataParallel(Net())"},
        {"after": "print(vars(Net())['scale'])"},
        {"methods": "@classmethod\ndef load(cls):\n    made = cls()\n    return made.half()"},
    ],
)
def test_no_buffer_where_it_would_do_harm(workbench, code):
    lines = added(workbench, model(*SCALED, **code))
    assert lines == ["return self.fc(x) * self.scale.to(x.device)"]


def test_a_cast_of_a_tensor_is_no_hazard_whatever_its_name(workbench):
    source = model(*SCALED, after="model = torch.ones(4)\nprint(model.half())")
    assert "register_buffer" in added(workbench, source)[0]


@pytest.mark.parametrize(
    ("after", "safety"),
    [
        ("net = Net()\nnet.heads.extend([nn.Linear(4, 4)])", "safe"),
        ("net = Net()\nnet.heads.extend([torch.tanh])", "unsafe"),
        ("net = Net()\nnet.heads += [torch.tanh]", "unsafe"),
        ("net = Net()\ngetattr(net, 'heads').reverse()", "unsafe"),
        ("net = Net()\nfor h in net.heads:\n    adam.add_param_group(group(h))", "unsafe"),
        ("def size(attention):\n    return 64 // attention.heads", None),
    ],
)
def test_other_uses_of_a_list_decide_its_safety(workbench, after, safety):
    assert safeties(workbench, model(*HEADS, after=after)) == [safety]


def test_a_use_in_another_file_is_mended_with_the_list(workbench):
    user = "from model import Net\nnet = Net()\nlayers = net.heads + [print]\n"
    fixed = workbench.fixed_together({"model.py": model(*HEADS), "user.py": user})
    assert b"nn.ModuleList([" in fixed["model.py"]
    assert b"layers = list(net.heads) + [print]" in fixed["user.py"]


def test_a_fix_that_needs_another_file_names_it(workbench):
    workbench.write("model.py", model(*HEADS))
    workbench.write("user.py", "from model import Net\nnet = Net()\nlayers = net.heads + [print]\n")
    (finding,) = workbench.findings("model.py")
    assert finding["fix"] is None
    assert "user.py" in finding["message"]


def test_a_key_through_two_wrappers_makes_the_removal_unsafe(workbench):
    after = WRAPPED + "wrapped = nn.DataParallel(wrapped)\nwrapped.state_dict()['module.module.fc']"
    assert safeties(workbench, model("return self.fc(x)", after=after)) == ["unsafe"]


@pytest.mark.parametrize(
    ("line", "expected"), [("wrapped.fc = net.fc", []), ("wrapped.fc = other.fc", ["DPF403"])]
)
def test_only_the_models_own_attribute_is_copied_on_purpose(workbench, line, expected):
    assert codes(workbench, model("return self.fc(x)", after=WRAPPED + line)) == expected


@pytest.mark.parametrize("quote", ["'", '"'])
def test_code_in_an_f_string_is_fixed(workbench, quote):
    show = f"def show(m):\n    assert m, f{quote}{{m.fc}}{quote}\n"
    source = model("return self.fc(x)", after=WRAPPED + show + "show(wrapped)")
    (line,) = added(workbench, source, "--unsafe-fixes")
    assert line.replace(quote, "").replace("'", '"') == 'assert m, f{getattr(m, "module", m).fc}'


@pytest.mark.parametrize(
    ("amount", "expected"), [("x.size(1) - out.size(1)", []), ("2", ["DPF504"])]
)
def test_only_padding_to_a_length_mends_an_unpacked_sequence(workbench, amount, expected):
    forward = f"""
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 2], batch_first=True)
        out, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
        return F.pad(out, (0, 0, 0, {amount}))
    """
    assert codes(workbench, model(forward)) == expected
