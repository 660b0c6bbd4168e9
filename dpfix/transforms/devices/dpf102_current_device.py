"""DPF102: a device with no index, or an unknown one, on the forward path."""

from collections.abc import Iterator

from dpfix.transforms.devices.redirecting import report_moves
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF102"


def check(target: Target) -> Iterator[Diagnostic]:
    return report_moves(
        target, CODE, fixed=False, problem="picks a device without asking where the module is"
    )


RULE = Rule(
    code=CODE,
    name="ambient-device",
    severity="portability",
    summary="The forward path uses a device with no index, or with an unknown one.",
    why=(
        'A bare `.cuda()`, `"cuda"` or `torch.cuda.FloatTensor` means the current GPU. That '
        "follows the replica, but fails when the model runs on another GPU alone, as with "
        "`device_ids=[1]`. A device whose value cannot be read fails as soon as someone gives "
        "it an index."
    ),
    fix_safety=(
        "Safe, under the same conditions as DPF101. The result of a helper with no tensor of its "
        "own is moved by its caller, and a CUDA type becomes a factory with `dtype=` and `device=`."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + torch.ones(4).cuda()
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
