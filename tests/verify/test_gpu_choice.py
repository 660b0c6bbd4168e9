"""Which GPUs a run gets, on machines that mocks imitate."""

import os
import signal

import pytest

torch = pytest.importorskip("torch")

from dpfix.verify.child import gpu_choice  # noqa: E402
from dpfix.verify.child.startup import SetupError  # noqa: E402
from dpfix.verify.virtual import hardware  # noqa: E402

VISIBLE = "CUDA_VISIBLE_DEVICES"
OLD_DRIVER = "The NVIDIA driver on your system is too old"

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def imitate(monkeypatch):
    """Makes torch list some GPUs, of which the first few work."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != VISIBLE})
    monkeypatch.setattr(gpu_choice, "install", lambda *args, **kwargs: None)
    monkeypatch.setattr(gpu_choice, "_provided", None)
    test_process, real_ones = os.getpid(), torch.ones

    def imitate(listed, working):
        def ones(size, device):
            assert os.getpid() != test_process, "CUDA was started in the script's process"
            if int(device.removeprefix("cuda:")) >= working:
                raise RuntimeError(f"{OLD_DRIVER}\nand more advice")
            return real_ones(size)

        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: listed)
        monkeypatch.setattr(torch, "ones", ones)

    return imitate


@pytest.mark.parametrize(("count", "kind"), [(0, "virtual-cpu"), (1, "virtual-gpu"), (4, "real")])
def test_a_healthy_machine_gets_no_warning(imitate, count, kind):
    imitate(count, count)
    assert gpu_choice.provide_gpus("auto", 2) == kind
    assert gpu_choice.gpu_warnings() == []


@pytest.mark.parametrize(("working", "kind"), [(0, "virtual-cpu"), (1, "virtual-gpu")])
def test_auto_falls_back_and_says_why(imitate, working, kind):
    imitate(2, working)
    assert gpu_choice.provide_gpus("auto", 2) == kind
    assert gpu_choice.gpu_warnings() == [
        f"the GPUs are virtual because CUDA cannot start on GPU {working} ({OLD_DRIVER})"
    ]


@pytest.mark.parametrize("kind", ["real", "virtual-gpu"])
def test_asking_for_a_gpu_that_cannot_start_is_an_error(imitate, kind):
    imitate(2, 0)
    with pytest.raises(SetupError, match=f"--gpu-kind {kind} needs .* cannot start .*too old"):
        gpu_choice.provide_gpus(kind, 2)


def test_a_crash_in_the_driver_is_survived(imitate, monkeypatch):
    imitate(2, 2)
    monkeypatch.setattr(torch, "ones", lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL))
    assert gpu_choice.provide_gpus("auto", 2) == "virtual-cpu"
    assert "crashed" in gpu_choice.gpu_warnings()[0]


def test_a_new_python_answers_as_a_fork_does():
    assert hardware._ask_a_new_python(0) == hardware._ask_a_fork(0) == '[0, ""]'


@pytest.mark.parametrize(("before", "after"), [({}, "0,1"), ({VISIBLE: "5,3,7"}, "5,3")])
def test_spare_real_gpus_are_hidden(imitate, before, after):
    imitate(3, 3)
    os.environ.update(before)
    gpu_choice.provide_gpus("auto", 2)
    assert os.environ[VISIBLE] == after


@pytest.mark.parametrize(
    ("value", "left"),
    [("0", 1), ("", 0), ("-1", 0), ("2,-1,3", 1), ("0, 1", None), ("GPU-a,GPU-b", None)],
)
def test_the_scripts_own_choice_on_virtual_gpus(imitate, value, left):
    gpu_choice.provide_gpus("virtual-cpu", 2)
    os.environ[VISIBLE] = value
    if left is None:
        assert gpu_choice.gpu_warnings() == []
    else:
        [warning] = gpu_choice.gpu_warnings()
        assert f"would leave it {left} of the 2 GPUs on a real machine" in warning


def test_the_scripts_own_choice_on_real_gpus(imitate):
    imitate(2, 2)
    gpu_choice.provide_gpus("real", 2)
    os.environ[VISIBLE] = "1"
    assert gpu_choice.gpu_warnings() == []  # Set too late to have an effect.
    imitate(1, 1)
    assert gpu_choice.gpu_warnings() == [
        "the script sets CUDA_VISIBLE_DEVICES='1', which leaves it 1 of the 2 GPUs"
    ]


def test_the_shells_choice_is_not_blamed_on_the_script(imitate):
    os.environ[VISIBLE] = ""
    gpu_choice.provide_gpus("virtual-cpu", 2)
    assert gpu_choice.gpu_warnings() == []
