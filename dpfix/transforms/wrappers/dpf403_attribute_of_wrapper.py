"""DPF403: a model's attribute reached through its wrapper."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import exclude_each_other, simple_tests
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Distributed,
    Module,
    Site,
    Value,
    Wrapper,
    any_wrappers_in,
    constant_of,
    force,
    options,
    wrappers_in,
)
from dpfix.analysis.libraries.distributed.parallel import DISTRIBUTED_READ
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules.inspections import inspections
from dpfix.analysis.queries.training.training_calls import Bypass, bypasses
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted
from dpfix.transforms.wrappers import routing, unwrapping
from dpfix.transforms.wrappers.unwrapping import Sightings

CODE = "DPF403"
_REFLECTION = ("getattr", "hasattr", "isinstance", "type")


def check(target: Target) -> Iterable[Diagnostic]:
    groups: dict[ast.AST, list[tuple[Site, Value]]] = defaultdict(list)
    inspected: set[ast.AST] = set()
    for facts in target.calling_scripts:
        asked = list(inspections(target.program, target.file, facts))
        inspected.update(site.node for site, _ in asked)
        for site, value in [*_accesses(target, facts), *asked]:
            if not _is_for_training(target, facts, value):
                groups[site.node].append((site, value))
    for job in target.jobs:
        for site, value in _distributed_accesses(target, job.facts):
            if not _is_for_training(target, job.facts, value):
                groups[site.node].append((site, value))
    faults = [g for node, g in groups.items() if node in inspected or not _is_guarded(target, g)]
    found = bypasses(target.program, target.file) if faults else []
    training: dict[ast.AST, Bypass] = {bypass.call.func: bypass for bypass in found}
    # DPF406 would lose sight of a training call that is made on another name.
    others = [group for group in faults if group[0][0].node not in training]
    reports = []
    for group in faults:
        bypass = training.get(group[0][0].node)
        fix = bypass and routing.through_the_wrapper(target, bypass)
        reports.append(_report(target, group, fix or _unwrapped(group, others)))
    return once_per_node([*reports, *_unwrapped_calls(target)])


def _accesses(target: Target, facts: Facts) -> Iterator[tuple[Site, Value]]:
    for read in facts.of(Happening.WRAPPER_READ):
        if target.holds(read.site) and _receiver(read.site.node):
            yield read.site, read.receiver
    for write in facts.of(Happening.WRAPPER_WRITE):
        statement, name = write.site.node, str(constant_of(write.result))
        if target.holds(write.site) and isinstance(statement, ast.Assign):
            stored = statement.targets[0]
            if isinstance(stored, ast.Attribute) and not _is_a_copy(
                statement.value, name, write.receiver
            ):
                if _belongs_to_model(target, write.receiver, name):
                    yield write.site.at(stored), write.receiver


def _distributed_accesses(target: Target, facts: Facts) -> Iterator[tuple[Site, Value]]:
    for read in facts.of(DISTRIBUTED_READ):
        # `getattr` with a default raises nothing.
        has_default = isinstance(read.site.node, ast.Call) and len(read.site.node.args) > 2
        if target.holds(read.site) and _receiver(read.site.node) and not has_default:
            yield read.site, read.receiver


def _is_a_copy(value: ast.expr, name: str, wrapped: Value) -> bool:
    """`wrapper.names = model.names` is meant for the wrapper."""
    source = _receiver(value)
    read = (
        syntax.literal(value.args[1])
        if source and isinstance(value, ast.Call) and value.args[1:]
        else syntax.last_name(value)
    )
    given = (wrapper.built.operand("module") for wrapper in wrappers_in(wrapped) if wrapper.built)
    models = {"module"}.union(*(syntax.identifiers(operand[0]) for operand in given if operand))
    return read == name and syntax.last_name(source) in models - {"self"}


def _belongs_to_model(target: Target, value: Value, name: str) -> bool:
    """Assigning it on the wrapper raises nothing, and the model keeps its old value."""
    inner = [
        m
        for w in options(value)
        if type(w) is Wrapper
        for m in options(w.inner)
        if type(m) is Module
    ]
    return any(name in target.program.attributes(m.cls) for m in inner if m.cls)


def _is_guarded(target: Target, group: Sightings) -> bool:
    """The code has another branch for a wrapped model."""
    site = group[0][0]
    if any(
        passed and _asks_for_a_container(test, site) for test, passed in simple_tests(site.branch)
    ):
        return True
    may_be_bare = any(not isinstance(value, Wrapper | Distributed) for _, value in group)
    for parent in syntax.parents_of(target.source, site.node):
        if isinstance(parent, ast.Try):
            if any(
                name.endswith("AttributeError")
                for h in parent.handlers
                if h.type
                for name in syntax.identifiers(h.type)
            ):
                return True
        elif not isinstance(parent, ast.If | ast.IfExp):
            continue
        elif syntax.calls_in(parent.test, "hasattr") or (
            may_be_bare and _other_side_unwraps(parent, site.node)
        ):
            return True
        unwrapped = (use.parent for use in target.file.mentions("module", parent) if use.receiver)
        if any(
            type(use) is type(site.node) and syntax.last_name(use) == syntax.last_name(site.node)
            for use in unwrapped
        ):
            return True
    return False


def _asks_for_a_container(test: ast.expr, access: Site) -> bool:
    """No wrapper gets past `isinstance(x, dict)`."""
    if not (isinstance(test, ast.Call) and syntax.last_name(test.func) == "isinstance"):
        return False
    return (
        len(test.args) == 2
        and syntax.same_code(test.args[0], _receiver(access.node) or access.node)
        and syntax.identifiers(test.args[1]) <= {"dict", "list", "tuple"}
    )


def _other_side_unwraps(choice: ast.If | ast.IfExp, access: ast.AST) -> bool:
    """`model.module.fit_all() if parallel else model.fit()`: the test tells which it is."""
    model = _receiver(access)
    sides = [
        [node for part in (side if isinstance(side, list) else [side]) for node in ast.walk(part)]
        for side in (choice.body, choice.orelse)
    ]
    unwraps = [
        any(
            isinstance(node, ast.Attribute)
            and node.attr == "module"
            and syntax.same_code(node.value, model or access)
            for node in side
        )
        for side in sides
    ]
    return any(access in sides[i] and unwraps[1 - i] and not unwraps[i] for i in (0, 1))


def _is_for_training(target: Target, facts: Facts, value: Value) -> bool:
    """A factory that wraps only in training mode, called by a script that does not train."""
    return not target.file.mentions("backward") and all(
        any(
            result and _asks_for_training(facts, test)
            for test, result in simple_tests(wrapper.site.branch)
        )
        for wrapper in any_wrappers_in(value)
    )


def _asks_for_training(facts: Facts, test: ast.expr) -> bool:
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotEq | ast.NotIn):
        return False
    choices = (node for right in getattr(test, "comparators", ()) for node in ast.walk(right))
    modes = [str(node.value) for node in choices if isinstance(node, ast.Constant)]
    is_unknown = UNKNOWN in options(force(facts.tests.get(test, UNKNOWN)))
    return any(
        map(hints.looks_like_training, [*modes, *(syntax.identifiers(test) if is_unknown else ())])
    )


def _receiver(node: ast.AST) -> ast.expr | None:
    """`model` in `model.fc`, `model[0]` and `getattr(model, name)`."""
    if isinstance(node, ast.Call):
        return node.args[0] if node.args and syntax.last_name(node.func) in _REFLECTION else None
    return node.value if isinstance(node, ast.Attribute | ast.Subscript) else None


def _report(target: Target, group: Sightings, fix: Fix | None) -> Diagnostic:
    site = group[0][0]
    wrappers = [wrapper for _, value in group for wrapper in any_wrappers_in(value)]
    return target.report(
        CODE,
        site,
        f"{quoted(site)} reaches the wrapper, but is meant for the model inside it",
        related=[(wrapper.site, "wrapped here") for wrapper in wrappers],
        cause=wrappers[0].site if wrappers else None,
        fix=fix,
        advice="" if fix else "Reach it through `.module` when the model is wrapped.",
    )


def _unwrapped(group: Sightings, faults: Sequence[Sightings]) -> Fix | None:
    site = group[0][0]
    model = _receiver(site.node)
    assert model
    alike = (
        _receiver(other[0][0].node)
        for other in faults
        if other[0][0].function is site.function and not unwrapping.is_always_wrapped(other)
    )
    uses = [use for use in alike if use and syntax.same_code(use, model)]
    edits = unwrapping.unwrap_once(site, model, uses) if model in uses else None
    edits = edits or unwrapping.unwrap(model, group)
    note = "Reach it through `.module`."
    if isinstance(site.node, ast.expr) and syntax.mention_of(site.file.source, site.node).call:
        is_distributed = not any(wrappers_in(value) for _, value in group)
        effect = "does not share its gradients" if is_distributed else "runs on one GPU only"
        note += f" What is called this way {effect}."
    return Fix("unsafe", note, tuple(edits)) if edits else None


def _unwrapped_calls(target: Target) -> Iterator[Diagnostic]:
    """`model = model.module` before training, which quietly leaves all GPUs but one idle."""
    for facts in target.scripts:
        for site, wrapper in facts.receivers(Wrapper, Happening.UNWRAP):
            if not (target.holds(site) and _trains_afterwards(facts, site)):
                continue
            calls = (
                s
                for s, module in facts.receivers(Module, Happening.MODULE_CALL)
                if s.function is site.function and module in options(wrapper.inner)
            )
            if call := next((s for s in calls if s.node.lineno > site.node.lineno), None):
                yield target.report(
                    CODE,
                    site,
                    "the wrapper is dropped before training, so only one GPU works",
                    related=[(wrapper.site, "wrapped here"), (call, "called without it here")],
                    advice="Keep calling the wrapper, and use a second name for `.module`.",
                )


def _trains_afterwards(facts: Facts, unwrap: Site) -> bool:
    """One function may train through the wrapper, and evaluate without it."""
    steps = unwrap.function.calls("backward") if unwrap.function else []
    seen = (event.site for event in facts.of("torch.Tensor.backward"))
    excluded = {s.node for s in seen if exclude_each_other(unwrap.branch, s.branch)}
    return any(step not in excluded for step in steps)


RULE = Rule(
    code=CODE,
    name="attribute-of-wrapper",
    summary=(
        "A model's attribute or method is reached through its wrapper, or the wrapper is "
        "dropped before training."
    ),
    why=(
        "DataParallel and DistributedDataParallel forward only the call. Everything else is on "
        "`.module`, so the access "
        "raises AttributeError. Reflection raises nothing: `hasattr`, `isinstance`, "
        "`named_children` and the signature of `forward` describe the wrapper."
    ),
    fix_safety=(
        "Unsafe: a method that is reached through `.module` runs on one GPU. If training would "
        "then never call the wrapper, the call goes through `forward` as for DPF406."
    ),
    before="""\
model = nn.DataParallel(nn.Linear(4, 2).cuda())
print(model.out_features)
""",
    after="""\
model = nn.DataParallel(nn.Linear(4, 2).cuda())
print(model.module.out_features)
""",
    check=check,
)
