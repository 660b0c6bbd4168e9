"""DPF505: an output that gather cannot merge."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import Object, Plain, Site, Summary, Tensor, Value, forced_leaves
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF505"


def check(target: Target) -> Iterable[Diagnostic]:
    found = [d for summary, _ in target.outermost_paths for d in _returned(target, summary)]
    for facts in target.scripts:
        for site, loss in facts.receivers(Tensor, "torch.Tensor.backward"):
            assert isinstance(site.node, ast.Call)
            if (
                target.holds(site)
                and loss.tag == "gathered"
                and not (site.node.args or site.node.keywords)
            ):
                found.append(
                    target.report(
                        CODE,
                        site,
                        "the loss comes back with one value for each GPU, "
                        "and `backward` needs a scalar",
                        related=[(loss.made, "gathered here")],
                        advice="Reduce it first: `.mean()` for an averaged loss, "
                        "`.sum()` for a summed one.",
                    )
                )
    return once_per_node(found)


def _returned(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    for returned, value in summary.facts.returns:
        for leaf in forced_leaves(value):
            if described := _describe(target, leaf):
                what, made = described
                site = (
                    made
                    if made and target.holds(made) and made.function is returned.function
                    else returned
                )
                if target.holds(site):
                    yield target.report(
                        CODE,
                        site,
                        f"forward returns {what}, which DataParallel cannot gather",
                        related=[(returned, "returned here"), (made, "made here")],
                        advice="Return a tensor on the input's device, "
                        "and convert it after the call.",
                    )


def _describe(target: Target, value: Value) -> tuple[str, Site | None] | None:
    if type(value) is Plain and value.kind in ("number", "array"):
        return "a Python number" if value.kind == "number" else "a NumPy array", value.site
    if type(value) is Plain and value.kind == "data" and value.site:
        return "a list of Python numbers", value.site
    if type(value) is Tensor and value.tag == "distribution":
        return "a distribution", None
    if type(value) is Tensor:
        sent = next((origin.site for origin in value.origins if origin.kind == "sent"), None)
        return ("a CPU tensor", sent) if sent else None
    if type(value) is Object and not target.program.lineage(value.cls).external:
        return f"a `{value.cls.name}` object", value.site
    return None


RULE = Rule(
    code=CODE,
    name="output-not-gathered",
    summary="Forward returns something that DataParallel cannot merge.",
    why=(
        "Gather concatenates GPU tensors, also inside tuples, lists and dicts. It raises on "
        "numbers, arrays, other objects and CPU tensors. Scalars come back as a vector with one "
        "value for each GPU, on which `backward` raises."
    ),
    fix_safety="None. Needs a wrapped model, or `--assume-wrapped`.",
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        out = self.fc(x)
        return out, out.mean().item()


model = nn.DataParallel(Net().cuda())
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        out = self.fc(x)
        return out, out.mean()


model = nn.DataParallel(Net().cuda())
""",
    check=check,
)
