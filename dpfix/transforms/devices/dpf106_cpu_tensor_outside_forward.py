"""DPF106: a CPU tensor that meets a GPU tensor outside the forward path."""

from collections.abc import Iterator

from dpfix.analysis.queries.devices.outside import mixings_outside_forward
from dpfix.transforms.devices import outside
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF106"


def check(target: Target) -> Iterator[Diagnostic]:
    for mixing in mixings_outside_forward(target.program, target.file):
        if mixing.evidence == "gpu":
            yield outside.report(target, CODE, mixing, "a tensor on the GPU")


RULE = Rule(
    code=CODE,
    name="cpu-tensor-outside-forward",
    summary="Code that forward does not reach mixes a CPU tensor with one that is on a GPU.",
    why=(
        "Other methods, constructors and free functions raise just as forward does. They are "
        "reported where the project shows that the other tensor is on a GPU: a script moves the "
        "module before it calls the method, or a caller passes what it has sent there."
    ),
    fix_safety="Safe, under the same conditions as DPF103.",
    before="""\
def blend(x):
    return x + torch.ones(x.size(1))


out = blend(torch.ones(8, 4).cuda())
""",
    after="""\
def blend(x):
    return x + torch.ones(x.size(1), device=x.device)


out = blend(torch.ones(8, 4).cuda())
""",
    check=check,
)
