"""DPF303: state, a layer or a Parameter made in forward and needed later."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    Class,
    Happening,
    Module,
    Site,
    Summary,
    Tensor,
    Write,
    attribute_uses,
    constant_of,
    leaves,
    simple_tests,
    syntax,
    tensors_in,
)
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Related, Target, call_chain, once_per_node, quoted

CODE = "DPF303"


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(
        d for summary in target.replicated_paths for d in _reports(target, summary)
    )


def _reports(target: Target, summary: Summary) -> Iterator[Diagnostic]:
    for _, layer in summary.facts.receivers(Module, Happening.BUILD):
        if layer.site and target.holds(layer.site) and _is_trainable(layer):
            yield target.report(
                CODE,
                layer.site,
                f"{quoted(layer.site)} is built in forward, so it has new weights on every "
                "call and is never trained",
                related=call_chain(layer.site),
                advice="Build it in `__init__`. A lazy layer such as `nn.LazyLinear` can "
                "infer its input size.",
            )
    for site in target.sites(summary.facts, Happening.STORE_IN_WEIGHT):
        yield target.report(
            CODE,
            site,
            f"each replica stores into its own copy in {quoted(site)}, "
            "and at most the first is kept",
            related=call_chain(site),
            advice="Return the new values from forward, and store them outside the wrapper.",
        )
    for site in target.sites(summary.facts, Happening.SHARED_APPEND):
        yield target.report(
            CODE,
            site,
            f"all replicas append to the same list {quoted(site)}, in no fixed order",
            related=call_chain(site),
            advice="Collect the values in a local list, and return those that are needed later.",
        )
    for write in summary.facts.writes:
        if target.holds(write.site) and (reason := _later_use(target, summary, write)):
            yield target.report(
                CODE,
                write.site,
                f"`self.{write.name}` is assigned in a replica, "
                "which is thrown away after the call",
                related=[reason, *call_chain(write.site)],
                advice="Create it in `__init__`, or return it from forward and store it "
                "outside the wrapper.",
            )


def _is_trainable(layer: Module) -> bool:
    """A layer whose weights forward sets itself is only a way to call a function."""
    assert layer.site and layer.site.function
    weights = layer.site.function.mentions("weight")
    return not any(
        use.receiver and (use.is_store or _is_changed_through_data(use)) for use in weights
    )


def _is_changed_through_data(weight: syntax.Mention) -> bool:
    return syntax.last_name(weight.parent) == "data" and _is_changed(weight.outward())


def _is_changed(data: syntax.Mention) -> bool:
    return data.is_store or syntax.last_name(data.parent).endswith("_")


def _later_use(target: Target, summary: Summary, write: Write) -> Related | None:
    if any(type(leaf) is Tensor and leaf.tag == "parameter" for leaf in leaves(write.value)):
        return None, "a Parameter"
    if isinstance(write.site.node, ast.AugAssign) and not tensors_in(write.value):
        return None, "a counter"
    if _marks_an_initialisation(summary, write):
        return None, "a flag"
    if write.owner.cls is None:
        return None
    attribute = target.program.attributes(write.owner.cls).get(write.name)
    if not write.is_state:
        stays_unset = attribute is None or getattr(attribute.value, "kind", "") == "none"
        return _read_outside(target, write.owner.cls, write.name) if stays_unset else None
    for origin in summary.facts.origins:
        if origin.attribute and origin.attribute.name == write.name:
            return origin.site, "the next call reads it here"
    if attribute and attribute.registered:
        return attribute.assignments[0].site, "registered here"
    return _read_outside(target, write.owner.cls, write.name)


def _marks_an_initialisation(summary: Summary, write: Write) -> bool:
    """`if not self.ready:` would set the weights again on every call."""
    return (
        type(constant_of(write.value)) in (bool, int)
        and any(
            write.name in syntax.identifiers(test) for test, _ in simple_tests(write.site.branch)
        )
        and any(
            function.calls("copy_") or any(map(_is_changed, function.mentions("data")))
            for function in summary.facts.entered
        )
    )


def _read_outside(target: Target, cls: Class, name: str) -> Related | None:
    on_the_path = {
        function.node for path in target.forward_paths for function in path.facts.entered
    }
    for file, mention in attribute_uses(target.program, cls, name):
        function = mention.function
        if (
            not mention.is_store
            and function not in on_the_path
            and not (function and function.name == "__init__")
        ):
            return Site(file, mention.node), "read later here"
    return None


RULE = Rule(
    code=CODE,
    name="state-in-forward",
    summary="Forward makes state, a layer or a Parameter that is needed later.",
    why=(
        "Replicas are made for one call and then dropped, with everything that forward assigned "
        "to them. Nothing raises: the original just keeps its old value. A cache that forward "
        "rebuilds is harmless and is not reported."
    ),
    fix_safety="None. Needs a wrapped model, or `--assume-wrapped`.",
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        self.features = self.fc(x)
        return self.features.relu()


model = nn.DataParallel(Net().cuda())
out = model(torch.ones(8, 4))
features = model.module.features
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        features = self.fc(x)
        return features.relu(), features


model = nn.DataParallel(Net().cuda())
out, features = model(torch.ones(8, 4))
""",
    check=check,
)
