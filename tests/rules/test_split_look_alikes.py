"""DPF501 to DPF507: working code that resembles a fault, and callers that a fix must not miss."""

import pytest

from dpfix.engine.api import check
from tests.rules.snippets import added, codes, model, safeties

WRAP = "net = Net().cuda()\nmodel = nn.DataParallel(net)\nx = torch.randn(4, 5, 4).cuda()\n"
GRU = "self.rnn = nn.GRU(4, 4, batch_first=True)"
PACK = "packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)\n"
ENCODE = f"{PACK}return self.rnn(packed)[1][-1]"
LENGTHS = "torch.tensor([5, 4, 2, 1])"
BEST = "h = self.fc(x)\nreturn h, h.argmax(1).tolist()"


def packed_lengths(workbench, source):
    (line,) = added(workbench, source)
    return line.partition("(x, ")[2].removesuffix(", batch_first=True)")


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (f"model(x, {LENGTHS})", "lengths.cpu()"),
        ("for x, n in loader:\n    n = n.cuda()\n    model(x, n)", "lengths.cpu()"),
        ("for x, n in loader:\n    model(x, n)", "torch.as_tensor(lengths).cpu()"),
        (f"model(x, {LENGTHS})\nnet(x, [5, 4, 2, 1])", "torch.as_tensor(lengths).cpu()"),
    ],
)
def test_every_caller_decides_how_lengths_are_copied(workbench, calls, expected):
    source = model(ENCODE, GRU, args="x, lengths", after=WRAP + calls)
    assert packed_lengths(workbench, source) == expected


def test_lengths_are_followed_through_a_parent(workbench):
    after = f"""
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Net()
        def forward(self, x, sizes):
            return self.encoder(x, sizes)
    nn.DataParallel(Parent().cuda())(torch.randn(4, 5, 4), {LENGTHS})
    """
    source = model(ENCODE, GRU, args="x, lengths", after=after)
    assert packed_lengths(workbench, source) == "lengths.cpu()"


@pytest.mark.parametrize("lengths", ["[5, 4]", "np.array([5, 4])"])
def test_lengths_that_are_always_on_the_host_need_no_copy(workbench, lengths):
    after = f"Net().cuda()(torch.randn(2, 5, 4).cuda(), {lengths})"
    assert codes(workbench, model(ENCODE, GRU, args="x, lengths", after=after)) == []


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("out.sum(1)", []),
        ("out[torch.arange(x.size(0)), lengths - 1]", []),
        ("out.mean(1)", ["DPF504"]),
        ("out.sum(2)", ["DPF504"]),
        ("out[:, -1]", ["DPF504"]),
    ],
)
def test_an_unpacked_length_matters_only_if_it_shows(workbench, result, expected):
    forward = PACK.replace("lengths", "lengths.cpu()") + (
        "out, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)\n"
        f"return {result}"
    )
    assert codes(workbench, model(forward, GRU, args="x, lengths", after=WRAP)) == expected


@pytest.mark.parametrize(
    "forward",
    [
        "return torch.stack([self.fc(view) for view in views]).mean(0)",
        "return torch.sum(torch.stack([self.fc(view) for view in views]), dim=0)",
        "return self.fc(torch.cat([view for view in views])).chunk(len(views))",
    ],
)
def test_views_of_the_whole_batch_are_no_samples(workbench, forward):
    after = WRAP + "model([torch.randn(6, 4).cuda() for _ in range(3)])"
    assert codes(workbench, model(forward, args="views", after=after)) == []


def test_data_that_outlasts_the_batch_is_needed_in_full(workbench):
    forward = "return self.fc(x) - torch.as_tensor(mean, device=x.device)"
    after = WRAP + "mean = np.ones(4)\nfor x in loader:\n    model(x, mean)"
    assert codes(workbench, model(forward, args="x, mean", after=after)) == []


def test_several_rows_for_each_sample_are_split_alike(workbench):
    forward = "return self.fc(negatives).view(x.size(0), -1, 4) * x"
    after = WRAP + "model(x, torch.randn(20, 4).cuda())"
    assert codes(workbench, model(forward, args="x, negatives", after=after)) == []


@pytest.mark.parametrize(
    ("stored", "used"),
    [
        ("rest[0] // torch.cuda.device_count()", "self.batch_size"),
        ("rest[0]", "self.batch_size // torch.cuda.device_count()"),
    ],
)
def test_a_size_that_is_divided_by_the_gpus_is_a_replicas(workbench, stored, used):
    source = model(f"return x.view({used}, -1)", f"self.batch_size = {stored}", after=WRAP)
    assert codes(workbench, source) == []


def test_a_passed_size_is_followed_through_a_variable(workbench):
    after = WRAP + "count = x.shape[0]\nmodel(x, count)"
    source = model("return self.fc(x).view(n, -1)", args="x, n", after=after)
    assert "n = x.size(0)" in added(workbench, source, "--unsafe-fixes")


def test_uses_of_one_stored_size_share_their_cause(workbench):
    forward = "x = x.view(self.batch_size, -1)\nreturn x.reshape(self.batch_size, 4, -1)"
    workbench.write("model.py", model(forward, "self.batch_size = 8", after=WRAP))
    first, second = (f.cause for f in check(["."], cwd=workbench.root, patch=False).findings)
    assert first and first == second


@pytest.mark.parametrize(
    ("weight", "expected"), [("torch.ones(4)", ["DPF507"]), ("None", []), ("load()", [])]
)
def test_class_weights_make_the_gpus_weigh_differently(workbench, weight, expected):
    init = f"self.fc = nn.Linear(4, 4)\nself.loss = nn.CrossEntropyLoss(weight={weight})"
    after = WRAP + "model(x, y).mean().backward()"
    source = model("return self.loss(self.fc(x), y)", init, args="x, y", after=after)
    assert codes(workbench, source) == expected


@pytest.mark.parametrize(("count", "expected"), [("total", ["DPF507"]), ("total // gpus", [])])
def test_sums_over_the_whole_batchs_count_add_up(workbench, count, expected):
    after = WRAP + f"model(x, {count}).mean().backward()"
    source = model("return self.fc(x).sum() / count", args="x, count", after=after)
    assert codes(workbench, source) == expected


def test_counts_are_not_taken_along_a_dim_that_is_not_split(workbench):
    forward = "return F.cross_entropy(self.fc(x).view(-1, 4), y.view(-1), ignore_index=0)"
    after = "nn.DataParallel(Net().cuda(), dim=1)(x, y).mean().backward()"
    assert safeties(workbench, model(forward, args="x, y", after=after)) == [None]


def test_a_logged_scalar_is_reduced(workbench):
    after = WRAP + "level = model(x)\nSummaryWriter().add_scalar('level', level, 0)"
    before = "from torch.utils.tensorboard import SummaryWriter"
    source = model("return self.fc(x).mean()", before=before, after=after)
    assert added(workbench, source) == ["level = model(x).mean()"]


@pytest.mark.parametrize(
    "calls",
    [
        "h, best = model(x)\ndef later(model):\n    return model(x)[1].index(0)",
        "out = model(x)\nprint(out[1])\nout = out[1] + [0]",
        "out = model(x)\nprint(out[1])\nif flag:\n    out = None, []\nprint(out[1] + [0])",
    ],
)
def test_a_result_changes_only_if_every_read_can_follow(workbench, calls):
    assert safeties(workbench, model(BEST, after=WRAP + calls)) == [None]


def test_a_result_that_only_a_function_reads_is_converted_back(workbench):
    after = WRAP + "h, best = model(x)\ndef show():\n    print(best)"
    assert "best = best.tolist()" in added(workbench, model(BEST, after=after), "--unsafe-fixes")


def test_a_models_own_call_is_transposed_too(workbench):
    source = model(
        "return self.rnn(x)[0].mean(0)",
        "self.rnn = nn.GRU(4, 4)",
        methods="def sample(self, x):\n    return self(x)",
        after=WRAP + "model(x)",
    )
    assert "return self(x.transpose(0, 1))" in added(workbench, source, "--unsafe-fixes")


def test_a_flat_target_of_a_time_major_model_blocks_the_fix(workbench):
    forward = "return F.cross_entropy(self.rnn(x)[0].view(-1, 4), y)"
    after = WRAP + "model(x, torch.zeros(20).long())"
    workbench.write("model.py", model(forward, "self.rnn = nn.GRU(4, 4)", args="x, y", after=after))
    assert [f["fix"] for f in workbench.findings() if f["code"] == "DPF502"] == [None]
