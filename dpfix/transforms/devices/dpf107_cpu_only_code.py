"""DPF107: code outside the forward path that works only while its tensors are on the CPU."""

from collections.abc import Iterator

from dpfix.analysis.queries.devices.outside import mixings_outside_forward
from dpfix.transforms.devices import outside
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF107"


def check(target: Target) -> Iterator[Diagnostic]:
    reported = ("module", "argument") if target.options.assume_wrapped else ("module",)
    for mixing in mixings_outside_forward(target.program, target.file):
        if mixing.evidence in reported:
            yield outside.report(target, CODE, mixing, "a tensor that may be on a GPU")


RULE = Rule(
    code=CODE,
    name="cpu-only-code",
    severity="portability",
    summary="Code that forward does not reach mixes a CPU tensor with a weight or an argument.",
    why=(
        "It raises as soon as that tensor is on a GPU, though nothing in the project shows that it "
        "is. A module's methods are always checked, and other functions with `--assume-wrapped`. "
        "Datasets, transforms, collate functions and what runs before the module is moved are left "
        "alone."
    ),
    fix_safety="Safe, under the same conditions as DPF103.",
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def sample(self, count):
        return self.fc(torch.randn(count, 4))
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def sample(self, count):
        return self.fc(torch.randn(count, 4).to(self.fc.weight.device))
""",
    check=check,
)
