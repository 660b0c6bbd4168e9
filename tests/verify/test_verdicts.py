"""What `verify` concludes. The patches are written here, so that bad ones can be tried too."""

from pathlib import Path

import pytest

from tests.verify import forks
from tests.verify.scripts import REPAIR, SCRIPT

pytestmark = forks.needs_torch


def test_a_good_patch(verify):
    verdict = verify(setup="self.spare = nn.Linear(1, 1, bias=False)")
    assert (verdict.before.status, verdict.after.status) == ("failed", "passed")
    assert verdict.status == "passed"
    assert (verdict.comparison.calls, len(verdict.comparison.losses)) == (3, 3)
    assert verdict.after.without_gradient == ["Net.spare.weight"]


def test_a_patch_that_runs_but_changes_the_outputs(verify):
    verdict = verify({"torch.ones(4)": "torch.full((4,), 1.1, device=x.device)"})
    assert (verdict.after.status, verdict.status) == ("passed", "failed")
    assert verdict.difference.text.startswith("call 1 (Net): output is off by ")
    assert verdict.difference.location == "script.py:12"


def test_a_patch_that_changes_only_the_gradients(verify):
    verdict = verify({**REPAIR, "return h": "return 2 * h - h.detach()"})
    assert verdict.status == "failed"
    assert list(verdict.comparison.differences) == ["gradient"]
    assert verdict.difference.text.startswith("the gradient of Net.fc.")


def test_a_patch_that_does_not_help(verify):
    verdict = verify({"lr=0.1": "lr=0.10"})
    assert (verdict.status, verdict.reason) == ("failed", "the patched code fails")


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
    verdict = verify(
        {**REPAIR, "(model, 'fc')": "(model.module, 'fc')"}, ending="getattr(model, 'fc')"
    )
    assert (verdict.status, verdict.comparison.calls) == ("passed", 3)


def test_steps_end_an_endless_script_that_catches_everything(verify):
    ending = "while True:\n    try: model(torch.ones(2, 4))\n    except BaseException: pass"
    verdict = verify(ending=ending, limit=5)
    assert (verdict.status, verdict.after.usage.calls) == ("passed", 5)


def test_files_are_patched_in_memory_even_if_only_the_patched_code_reaches_them(
    verify, write_script, tmp_path
):
    write_script("x = torch.ones(1).cuda()\ny = x + torch.ones(4)\n", "late.py")
    verdict = verify(ending="import late")
    assert verdict.status == "passed"
    assert [Path(path).name for path in sorted(verdict.patched)] == ["late.py", "script.py"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["late.py", "script.py"]
    assert not any("x.device" in path.read_text() for path in tmp_path.iterdir())


def test_the_functional_form_counts_as_a_wrapped_call(verify):
    code = "nn.parallel.data_parallel(nn.Linear(2, 2).cuda(), torch.ones(4, 2), range(2))"
    verdict = verify(code=code)
    assert (verdict.status, verdict.comparison.losses) == ("passed", [])
    assert "it runs no backward pass" in verdict.reason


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
    assert verdict.comparison.losses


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
    verdict = verify(patch, code=CATCHES, limit=2)
    assert (verdict.before.status, verdict.status) == ("failed", status)
    assert "the script caught this" in verdict.before.error


def test_batches_of_one_prove_nothing(verify):
    verdict = verify(rows=1)
    assert verdict.status == "untested"
    assert "a batch of one sample" in verdict.reason


def test_the_original_is_seen_through_its_wrapper(verify):
    code = SCRIPT.replace("model.parameters()", "model.fc.parameters()").replace(
        "optimizer =", "model.load_state_dict(Net().state_dict())\noptimizer ="
    )
    verdict = verify(
        {**REPAIR, "model.fc": "model.module.fc", "model.load": "model.module.load"}, code=code
    )
    assert (verdict.before.status, verdict.status) == ("failed", "passed")
    assert not verdict.notes


def test_what_follows_the_originals_failure_is_compared_too(verify):
    ending = "getattr(model, 'fc')\nmodel.module.mix = 1\nmodel(torch.randn(8, 4))"
    verdict = verify(
        {**REPAIR, "(model, 'fc')": "(model.module, 'fc')"},
        setup="self.mix = 0",
        result="h + self.mix * h.mean(0)",
        ending=ending,
    )
    assert (verdict.status, verdict.difference.step) == ("failed", 4)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"DataParallel(Net())": "DataParallel(Net(), [0])"}, "no call was split"),
        ({"out = model(": "model(torch.ones(4, 4)); out = model.module("}, "one GPU did all"),
    ],
)
def test_training_on_one_gpu_is_not_verified(verify, edit, reason):
    [(old, new)] = edit.items()
    verdict = verify(code=SCRIPT.replace(old, new))
    assert verdict.status == "untested"
    assert reason in verdict.reason
    assert "one GPU did all the training" in verdict.warnings[0]


def test_stopping_before_any_training_proves_nothing(verify):
    code = SCRIPT.replace("for step", "model(torch.ones(4, 4))\nfor step")
    verdict = verify(code=code, limit=1)
    assert verdict.status == "untested"
    assert "before any backward pass" in verdict.reason


def test_a_wrapper_with_its_own_way_to_split(verify):
    subclass = """
class PerSample(nn.DataParallel):
    def forward(self, samples):
        size = len(samples) // len(self.device_ids)
        parts = [(torch.stack(samples[n * size :][:size]).to(n),) for n in self.device_ids]
        replicas = self.replicate(self.module, self.device_ids)
        return self.gather(self.parallel_apply(replicas, parts, None), 0)
"""
    code = subclass + SCRIPT.replace("nn.DataParallel", "PerSample")
    verdict = verify(code=code.replace("torch.randn({rows}, 4).cuda()", "[*torch.randn(8, 4)]"))
    assert (verdict.status, verdict.warnings) == ("passed", [])
    assert verdict.after.usage.shares == {(4, 4): 3}
