"""DPF101: a device with a fixed index on the forward path."""

from collections.abc import Iterator

from dpfix.transforms.devices.redirecting import report_moves
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF101"


def check(target: Target) -> Iterator[Diagnostic]:
    return report_moves(
        target, CODE, fixed=True, problem="names one GPU, but each replica runs on its own"
    )


RULE = Rule(
    code=CODE,
    name="fixed-device",
    summary="The forward path uses a device with a fixed index.",
    why=(
        "DataParallel runs a copy of the module on each GPU. A global, a literal or a device "
        "that the constructor stored names the same GPU in every copy, so all copies but one "
        "mix two devices."
    ),
    fix_safety=(
        "Safe. The device becomes that of an argument which is proved to be a tensor on the "
        "model's device, or else that of a weight. With neither, the fix is unsafe or absent. "
        "Modules that spread their layers over several devices are left alone."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + torch.ones(4).to("cuda:0")
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + torch.ones(4).to(x.device)
""",
    check=check,
)
