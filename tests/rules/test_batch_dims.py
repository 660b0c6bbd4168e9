"""The dim and the size of the batch: what stays quiet, and where a fix would do harm."""

import pytest

from dpfix.engine.api import check
from tests.rules.snippets import added, codes, model, safeties

WRAP = "model = nn.DataParallel(Net().cuda())\n"
GRU = "self.rnn = nn.GRU(4, 4)\nself.fc = nn.Linear(4, 1)"
FIRST = "self.rnn = nn.GRU(4, 4, batch_first=True)\nself.fc = nn.Linear(4, 1)"
LSTM = "self.rnn = nn.LSTM(4, 4, batch_first=True)"
STORED = "self.batch_size = 8\nself.fc = nn.Linear(4, 4)"
MASK = """
def mask_of(lengths, width=None):
    width = width or lengths.max().item()
    return torch.arange(width, device=lengths.device) < lengths[:, None]
"""


def patch(workbench, source):
    return added(workbench, source, "--unsafe-fixes")


def advice(workbench, source):
    """That of the only finding, which has no fix."""
    workbench.write("model.py", source)
    (finding,) = check(["."], cwd=workbench.root, patch=False).findings
    assert finding.fix is None
    return finding.advice


@pytest.mark.parametrize(
    ("forward", "init", "args"),
    [
        ("return self.rnn(x.transpose(0, 1))[0].transpose(0, 1)", GRU, "x"),
        ("return self.fc(self.rnn(x)[1][-1])", FIRST, "x"),
        ("return self.fc(self.rnn(x)[1].squeeze(0))", FIRST, "x"),
        ("return self.rnn(x)[1].permute(1, 0, 2)", FIRST, "x"),
        ("return self.rnn(x)[1].view(-1, 4)", FIRST, "x"),
        ("if x.dim() == 2:\n    x = x.unsqueeze(0)\nreturn self.rnn(x)[0]", FIRST, "x"),
        ("return self.rnn(x, [s.permute(1, 0, 2) for s in state])[0]", LSTM, "x, state"),
        (
            "return self.attend(*[x.transpose(0, 1)] * 3, key_padding_mask=pad)[1]",
            "self.attend = nn.MultiheadAttention(4, 2)",
            "x, pad",
        ),
    ],
)
def test_a_batch_first_model_is_quiet(workbench, forward, init, args):
    assert codes(workbench, model(forward, init, args=args, after=WRAP)) == []


@pytest.mark.parametrize("result", ["self.fc(out), h", "out[-1].unsqueeze(0)", "helper(out)"])
def test_a_time_major_model_on_dim_1_is_quiet(workbench, result):
    source = model(
        f"out, h = self.rnn(x)\nreturn {result}",
        GRU,
        before="from elsewhere import helper",
        after="model = nn.DataParallel(Net().cuda(), dim=1)",
    )
    assert codes(workbench, source) == []


def test_a_layer_on_the_state_is_reported(workbench):
    assert codes(workbench, model("return self.fc(self.rnn(x)[1])", FIRST, after=WRAP)) == [
        "DPF502"
    ]


def test_a_state_that_is_only_rebuilt_is_reported(workbench):
    forward = (
        "if noisy:\n    state = state[0].relu(), state[1].relu()\nreturn self.rnn(x, state)[0]"
    )
    assert codes(workbench, model(forward, LSTM, args="x, state, noisy", after=WRAP)) == ["DPF502"]


def test_a_layer_that_an_option_names_is_recurrent(workbench):
    init = "self.rnn = getattr(nn, options['kind'])(4, 4, num_layers=2)"
    source = model("return self.rnn(x, state)", init, args="x, state", after=WRAP)
    assert patch(workbench, source) == ["model = nn.DataParallel(Net().cuda(), dim=1)"]


def test_a_target_whose_first_step_is_read_is_time_major(workbench):
    forward = "return self.rnn(x)[0] + self.fc(target[0, :])"
    source = model(forward, GRU, args="x, target", after=WRAP)
    assert patch(workbench, source) == ["model = nn.DataParallel(Net().cuda(), dim=1)"]


def test_a_scalar_rules_out_dim_1(workbench):
    source = model("return self.rnn(x)[0].sum()", GRU, after=WRAP + "model(data)")
    assert patch(workbench, source) == [
        "x = x.transpose(0, 1).contiguous()",
        "model(data.transpose(0, 1))",
    ]


def test_an_argument_of_unknown_layout_blocks_the_fix(workbench):
    source = model("return self.rnn(x)[0] * gate.float()", GRU, args="x, gate", after=WRAP)
    assert "which dim of `gate`" in advice(workbench, source)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("def later(model):\n    return model(data)", "may call this forward"),
        ("elsewhere.evaluate(model)", "not every call"),
        ("model(*inputs)", "with `*`"),
    ],
)
def test_a_caller_out_of_reach_blocks_transposes(workbench, more, reason):
    source = model(
        "return self.rnn(x)[0].mean(0)",
        GRU,
        before="import elsewhere",
        after=f"{WRAP}model(data)\n{more}",
    )
    assert reason in advice(workbench, source)


def test_another_model_in_the_same_wrapper_blocks_dim_1(workbench):
    after = "model = nn.DataParallel((Net() if flag else nn.Linear(4, 4)).cuda())"
    assert "the same wrapper" in advice(workbench, model("return self.rnn(x)[0]", GRU, after=after))


def test_a_local_copy_of_the_size_is_mended_once(workbench):
    forward = "n = self.batch_size\nreturn self.fc(x.view(n, 4)).view(n, -1)"
    assert patch(workbench, model(forward, STORED, after=WRAP)) == ["n = x.size(0)"]


def test_the_size_is_taken_before_the_input_is_rebound(workbench):
    forward = "x = self.fc(x.flatten(0, 1))\nreturn x.view(self.batch_size, -1)"
    assert patch(workbench, model(forward, STORED, after=WRAP)) == [
        "batch_size = x.size(0)",
        "return x.view(batch_size, -1)",
    ]


@pytest.mark.parametrize(
    ("calls", "safety"),
    [
        ("model(torch.ones(8, 4))", "safe"),
        ("model(torch.ones(8, 4))\nmodel.module(torch.ones(32))", "unsafe"),
        ("model(data)", "unsafe"),
    ],
)
def test_the_fix_is_safe_if_every_batch_has_the_stored_size(workbench, calls, safety):
    source = model("return self.fc(x.view(self.batch_size, 4))", STORED, after=WRAP + calls)
    assert safeties(workbench, source) == [safety]


@pytest.mark.parametrize("result", ["F.pad(rows, (0, x.size(1) - rows.size(1)))", "rows.sum(1)"])
def test_a_shards_width_that_does_not_last_is_quiet(workbench, result):
    forward = f"rows = nn.utils.rnn.pad_sequence([r[r > 0] for r in x], True)\nreturn {result}"
    assert codes(workbench, model(forward, after=WRAP)) == []


def test_a_divisor_keeps_the_whole_size(workbench):
    forward = "return self.fc(x.view(self.batch_size, 4)) / self.batch_size"
    assert patch(workbench, model(forward, STORED, after=WRAP)) == [
        "return self.fc(x.view(x.size(0), 4)) / self.batch_size"
    ]


def test_a_test_of_the_size_blocks_the_fix(workbench):
    forward = "assert len(x) == self.batch_size\nreturn self.fc(x.view(self.batch_size, 4))"
    assert "tests the size" in advice(workbench, model(forward, STORED, after=WRAP))


def test_a_time_major_model_measures_dim_1(workbench):
    forward = "return self.rnn(x, x.new_zeros(1, self.batch_size, 4))[0]"
    assert patch(workbench, model(forward, f"{GRU}\nself.batch_size = 8", after=WRAP)) == [
        "return self.rnn(x, x.new_zeros(1, x.size(1), 4))[0]",
        "model = nn.DataParallel(Net().cuda(), dim=1)",
    ]


def test_a_width_that_the_caller_passes_is_quiet(workbench):
    forward = "return self.fc(x) * mask_of(lengths, x.size(1))[..., None]"
    assert codes(workbench, model(forward, args="x, lengths", before=MASK, after=WRAP)) == []


@pytest.mark.parametrize(
    ("between", "safety"), [("state = state.detach()", "unsafe"), ("print(state[-1])", None)]
)
def test_a_state_may_start_as_none_if_it_is_only_handed_back(workbench, between, safety):
    loop = "state = None\nfor x in torch.ones(3, 8, 2, 4):\n    out, state = model(x, state)\n    "
    forward = "out, state = self.rnn(x, state)\nreturn out, state"
    source = model(forward, FIRST, args="x, state", after=WRAP + loop + between)
    assert set(safeties(workbench, source)) == {safety}


def test_a_counted_width_is_that_of_what_was_counted(workbench):
    forward = "width = int((x != 0).sum(1).max())\nreturn x.new_zeros(len(x), width)"
    assert patch(workbench, model(forward, after=WRAP)) == ["width = x.size(1)"]


def test_lengths_go_with_the_input_of_their_name(workbench):
    forward = "return self.fc(src).sum() + self.fc(tgt) * mask_of(tgt_lens)[..., None]"
    source = model(forward, args="src, tgt, tgt_lens", before=MASK, after=WRAP)
    assert "mask_of(tgt_lens, width=tgt.size(1))" in patch(workbench, source)[0]


def test_channels_are_not_taken_for_steps(workbench):
    forward = "return self.conv(x) * mask_of(lengths)[:, None]"
    init = "self.conv = nn.Conv1d(4, 4, 1)"
    source = model(forward, init, args="x, lengths", before=MASK, after=WRAP)
    assert "no argument of `forward`" in advice(workbench, source)


@pytest.mark.parametrize(
    ("forward", "init", "fixed"),
    [
        ("return self.fc(x).sigmoid().squeeze()", GRU, "squeeze(-1)"),
        ("return self.fc(self.rnn(x)[1].squeeze())", FIRST, "squeeze(0)"),
        ("return self.pool(x).squeeze()", "self.pool = nn.AdaptiveAvgPool2d((1, 1))", "flatten(1)"),
        ("return F.max_pool1d(x, x.size(2)).squeeze()", GRU, "squeeze(-1)"),
        ("return x.mean(1, keepdim=True).squeeze().softmax(dim=1).sum()", GRU, "squeeze(1)"),
    ],
)
def test_a_squeeze_names_the_dim_that_it_meant(workbench, forward, init, fixed):
    source = model(forward, init, after=WRAP)
    assert patch(workbench, source) == [forward.replace("squeeze()", fixed)]


def test_the_function_squeeze_keeps_its_operand(workbench):
    source = model("return torch.squeeze(self.fc(x))", GRU, after=WRAP)
    assert patch(workbench, source) == ["return torch.squeeze(self.fc(x), -1)"]


def test_a_squeezed_backbone_gets_advice(workbench):
    init = "self.body = torchvision.models.resnet18()"
    source = model("return self.body(x).squeeze()", init, before="import torchvision", after=WRAP)
    assert "Name the dims" in advice(workbench, source)


@pytest.mark.parametrize(
    "forward",
    [
        "return self.fc(x).squeeze().view(x.size(0), -1)",
        "return self.fc(x).squeeze().pow(2).mean()",
        "return x * self.fc.weight.squeeze()",
        "return F.avg_pool2d(x.unsqueeze(0), 2).squeeze()",
        "y = self.fc(x).squeeze()\nif y.dim() == 0:\n    y = y.unsqueeze(0)\nreturn y",
    ],
)
def test_a_harmless_squeeze_is_quiet(workbench, forward):
    assert codes(workbench, model(forward, GRU, after=WRAP)) == []


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("", []),
        (WRAP + "model(torch.ones(8, 4))", []),
        (WRAP + "model(torch.ones(3, 4))", ["DPF506"]),
        (WRAP + "for x in torch.utils.data.DataLoader(d, 8, drop_last=True):\n    model(x)", []),
        (WRAP + "for x in torch.utils.data.DataLoader(d, 8):\n    model(x)", ["DPF506"]),
    ],
)
def test_a_squeeze_needs_a_replica_with_one_sample(workbench, script, expected):
    assert codes(workbench, model("return self.fc(x).squeeze()", GRU, after=script)) == expected
