"""Programs that `--to dataparallel` has changed use every GPU, and learn what they did on one."""

import json
from dataclasses import replace

import pytest

from dpfix.verify.protocol import Job
from tests.rules.test_to_dataparallel import SAFE, migrated, net, script
from tests.verify import forks

pytestmark = forks.needs_torch

SHOW = "import json\njson.dump(model.fc.weight.flatten().tolist(), open({!r}, 'w'))\n"


def train(workbench, source, gpus):
    """The run's use of its GPUs, and the weights that it ends with."""
    weights = workbench.root / "weights.json"
    seeded = source.replace("xs, ys =", "torch.manual_seed(0)\nxs, ys =")
    path = workbench.write("run.py", seeded + SHOW.format(str(weights)))
    job = Job(str(path), gpus=gpus, gpu_kind="virtual-cpu")
    report = forks.launch(replace(job, role="trial"))
    assert not report.error
    assert forks.run(job)[0] == 0  # Only this run's files are kept.
    return report.usage, json.loads(weights.read_text())


@pytest.mark.parametrize("name", ["loss in forward", "tensor made in forward", "second GPU"])
def test_every_call_is_split_and_the_weights_agree(workbench, name):
    _, expected = train(workbench, SAFE[name], gpus=2)
    usage, weights = train(workbench, migrated(workbench, SAFE[name]), gpus=2)
    assert usage.split_calls == usage.calls == 2
    assert weights == pytest.approx(expected, abs=1e-6)


def test_a_keyword_survives_a_batch_that_leaves_a_gpu_idle(workbench):
    source = SAFE["keyword"].replace("batch_size=8", "batch_size=15")
    usage, _ = train(workbench, migrated(workbench, source), gpus=2)
    assert (usage.split_calls, usage.calls) == (1, 2)


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 1), ("cpu", 2)])
def test_nothing_is_wrapped_without_several_gpus_in_use(workbench, device, gpus):
    source = script(
        net("return F.mse_loss(self.fc(x), y)", "x, y"),
        build=f"Net().to({device!r})",
        head=f"for x, y in loader:\n    x, y = x.to({device!r}), y.to({device!r})",
        step="loss = model(x, y)",
    )
    fixed = migrated(workbench, source)
    assert "on_all_gpus" in fixed
    usage, weights = train(workbench, fixed, gpus)
    assert not usage.wrapped
    assert weights == train(workbench, source, gpus)[1]
