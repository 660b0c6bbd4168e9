"""What `verify` concludes. The patches are written here, so that bad ones can be tried too."""

import os
from pathlib import Path

import pytest

from dpfix.verify.protocol import Job
from dpfix.verify.round_trip import round_trip
from tests.verify import forks

pytestmark = forks.needs_torch

SCRIPT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        {setup}

    def forward(self, x):
        h = self.fc(x) + torch.ones(4)
        return {result}

model = nn.DataParallel(Net()).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4).cuda()).pow(2).mean().backward()
    optimizer.step()
{ending}
"""
REPAIR = {"torch.ones(4)": "torch.ones(4, device=x.device)"}


def patch_with(replacements):
    seen = set()

    def patch(loaded):
        own = {path for path in loaded if path.startswith(os.getcwd())} - seen
        seen.update(own)
        patched = {}
        for path in own:
            text = original = Path(path).read_text()
            for old, new in replacements.items():
                text = text.replace(old, new)
            if text != original:
                patched[path] = text.encode()
        return patched

    return patch


@pytest.fixture
def verify(write_script):
    def run(replacements=REPAIR, setup="", result="h", ending="", code=SCRIPT, **options):
        script = write_script(code.format(setup=setup, result=result, ending=ending))
        job = Job(options.pop("script", script), gpu_kind="virtual-cpu", **options)
        return round_trip(job, forks.launch, patch_with(replacements))

    return run


def test_a_good_patch(verify):
    verdict = verify(setup="self.spare = nn.Linear(1, 1, bias=False)")
    assert (verdict.before.status, verdict.after.status) == ("failed", "passed")
    assert verdict.status == "passed"
    assert (verdict.comparison.calls, verdict.comparison.gradient_difference) == (3, "")
    assert verdict.after.without_gradient == ["Net.spare.weight"]


def test_a_patch_that_runs_but_changes_the_outputs(verify):
    verdict = verify({"torch.ones(4)": "torch.full((4,), 1.1, device=x.device)"})
    assert (verdict.after.status, verdict.status) == ("passed", "failed")
    assert verdict.comparison.output_difference == "call 1 (Net): output is off by 0.1"


def test_a_patch_that_changes_only_the_gradients(verify):
    verdict = verify({**REPAIR, "return h": "return 2 * h - h.detach()"})
    assert verdict.status == "failed"
    assert not verdict.comparison.output_difference
    assert "Net.fc.weight is off by" in verdict.comparison.gradient_difference


def test_a_patch_that_changes_the_random_stream(verify):
    verdict = verify(
        {**REPAIR, "torch.rand(4)": "torch.rand(4, device=x.device)"}, result="h * torch.rand(4)"
    )
    assert (verdict.after.status, verdict.status) == ("passed", "failed")


def test_a_patch_that_does_not_help(verify):
    verdict = verify({"lr=0.1": "lr=0.10"})
    assert (verdict.status, verdict.reason) == ("failed", "the patched code fails")


def test_a_silently_wrong_split_is_caught_despite_dropout_and_batch_norm(verify):
    verdict = verify(
        setup="self.norm = nn.BatchNorm1d(4)", result="F.dropout(self.norm(h)).cumsum(0)"
    )
    assert (verdict.after.status, verdict.status) == ("passed", "failed")


@pytest.mark.parametrize(
    ("setup", "result", "note"),
    [
        ("self.tail = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())", "self.tail(h)", ""),
        ("self.rnn = nn.GRU(4, 4, 2, dropout=0.5)", "F.dropout(self.rnn(h[None])[0][0])", ""),
        ("", "F.batch_norm(h, None, None, training=True) * h", "uses batch statistics"),
        ("", "h - h.mean(0)", "uses batch statistics"),
        ("", "h * torch.randn_like(h)", "draws random numbers"),
        ("", "h.sum()", "returns one number per GPU"),
    ],
)
def test_no_false_alarm(verify, setup, result, note):
    verdict = verify(setup=setup, result=result)
    assert verdict.status == "passed", verdict.comparison
    assert note in verdict.comparison.note
    assert bool(note) == bool(verdict.comparison.note)


def test_newly_registered_layers_change_keys_but_not_the_verdict(verify):
    verdict = verify(
        {**REPAIR, "[nn.Linear(4, 2)]": "nn.ModuleList([nn.Linear(4, 2)])"},
        setup="self.heads = [nn.Linear(4, 2)]",
        result="self.heads[0](h)",
    )
    assert verdict.status == "passed"
    assert verdict.keys.added == ["Net:module.heads.0.weight", "Net:module.heads.0.bias"]


def test_a_removed_wrap_renames_keys(verify):
    twice = "nn.DataParallel(nn.DataParallel(Net()))"
    code = SCRIPT.replace("nn.DataParallel(Net())", twice)
    verdict = verify({**REPAIR, twice: "nn.DataParallel(Net())"}, code=code)
    assert verdict.status == "passed"
    assert verdict.keys.renamed["Net:module.module.fc.bias"] == "Net:module.fc.bias"


def test_the_original_may_fail_after_its_calls(verify):
    verdict = verify({**REPAIR, "model.fc": "model.module.fc"}, ending="model.fc")
    assert (verdict.status, verdict.comparison.calls) == ("passed", 3)


def test_steps_end_an_endless_script_that_catches_everything(verify):
    ending = "while True:\n    try: model(torch.ones(2, 4))\n    except BaseException: pass"
    verdict = verify(ending=ending, steps=5)
    assert (verdict.status, verdict.after.completed_calls) == ("passed", 5)


def test_files_are_patched_in_memory_even_if_only_the_patched_code_reaches_them(
    verify, write_script, tmp_path
):
    write_script("x = torch.ones(1).cuda()\ny = x + torch.ones(4)\n", "late.py")
    verdict = verify(ending="import late")
    assert verdict.status == "passed"
    assert [Path(path).name for path in verdict.patched] == ["late.py", "script.py"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["late.py", "script.py"]
    assert not any("x.device" in path.read_text() for path in tmp_path.iterdir())


def test_the_functional_form_counts_as_a_wrapped_call(verify):
    code = "nn.parallel.data_parallel(nn.Linear(2, 2).cuda(), torch.ones(4, 2), range(2))"
    verdict = verify(code=code)
    assert (verdict.status, verdict.comparison.gradient_difference) == ("passed", None)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import no_such_package", "No module named 'no_such_package'"),
        ("open('no_such_data.csv')", "no_such_data.csv"),
        ("nn.Linear(1, 1).cuda()", "never calls a DataParallel model"),
        (
            "import os; nn.DataParallel(nn.Identity())(torch.tensor([*os.urandom(8)]))",
            "change from run to run",
        ),
    ],
)
def test_what_cannot_be_tested(verify, code, cause):
    verdict = verify(code=code)
    assert verdict.status == "untested"
    assert cause in verdict.reason


@pytest.mark.parametrize(
    ("model", "inputs", "status", "reason"),
    [
        ("Net()", ["torch.randn(8, 4)"], "passed", "runs and matches"),
        ("Nett()", ["torch.randn(8, 4)"], "untested", "--model Nett(): NameError"),
        ("Net", ["torch.randn(8, 4)"], "untested", "expected an nn.Module"),
        ("Net()", ["torch.randn(8,"], "untested", "--input torch.randn(8,: SyntaxError"),
        ("Net()", ["torch.randn(8, 5)"], "untested", "check --input"),
    ],
)
def test_one_class_of_a_script_with_no_main_guard(verify, model, inputs, status, reason):
    verdict = verify(model=model, inputs=inputs)
    assert verdict.status == status
    assert reason in verdict.reason


def test_one_class_in_a_package_with_two_inputs(verify, write_script):
    write_script("", "nets/__init__.py")
    write_script("def shift(x):\n    return x + torch.ones(4)\n", "nets/parts.py")
    pair = """
        from .parts import shift
        class Pair(nn.Bilinear):
            def forward(self, a, b):
                return super().forward(shift(a), b).softmax(1)
    """
    script = write_script(pair, "nets/pair.py")
    verdict = verify(
        script=script, model="Pair(4, 2, 3)", inputs=["torch.rand(6, 4)", "torch.rand(6, 2)"]
    )
    assert (verdict.before.status, verdict.status) == ("failed", "passed")
    assert verdict.comparison.gradient_difference == ""


CATCHES = (
    SCRIPT.partition("for step")[0]
    + """
while True:
    try:
        model(torch.randn(8, 4).cuda()).sum().backward()
    except RuntimeError:
        pass
"""
)


@pytest.mark.parametrize(("patch", "status"), [({}, "failed"), (REPAIR, "passed")])
def test_a_script_that_catches_the_fault_still_fails_and_stops(verify, patch, status):
    verdict = verify(patch, code=CATCHES, steps=2)
    assert (verdict.before.status, verdict.status) == ("failed", status)
    assert "the script caught this" in verdict.before.error


def test_batches_of_one_prove_nothing(verify):
    verdict = verify(code=SCRIPT.replace("randn(8, 4)", "randn(1, 4)"))
    assert verdict.status == "untested"
    assert "a batch of one sample" in verdict.reason
