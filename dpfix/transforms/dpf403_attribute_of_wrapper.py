"""DPF403: a model's attribute reached through its wrapper."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    UNKNOWN,
    Facts,
    Happening,
    Module,
    Site,
    Value,
    Wrapper,
    constant_of,
    force,
    hints,
    options,
    simple_tests,
    syntax,
    wrappers_in,
)
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF403"


def check(target: Target) -> Iterable[Diagnostic]:
    groups: dict[ast.AST, list[tuple[Site, Value]]] = defaultdict(list)
    for facts in target.scripts:
        for site, value in _accesses(target, facts):
            if not _is_for_training(target, facts, value):
                groups[site.node].append((site, value))
    reads = [
        _report(target, group) for group in groups.values() if not _is_guarded(target, group[0][0])
    ]
    return once_per_node([*reads, *_unwrapped_calls(target)])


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


def _is_guarded(target: Target, site: Site) -> bool:
    """The code has another branch for a wrapped model."""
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
        elif syntax.calls_in(parent.test, "hasattr"):
            return True
        unwrapped = (use.parent for use in target.file.mentions("module", parent) if use.receiver)
        if any(
            type(use) is type(site.node) and syntax.last_name(use) == syntax.last_name(site.node)
            for use in unwrapped
        ):
            return True
    return False


def _is_for_training(target: Target, facts: Facts, value: Value) -> bool:
    """A factory that wraps only in training mode, called by a script that does not train."""
    return not target.file.mentions("backward") and all(
        any(
            result and _asks_for_training(facts, test)
            for test, result in simple_tests(wrapper.site.branch)
        )
        for wrapper in wrappers_in(value)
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
        return node.args[0] if syntax.last_name(node.func) == "getattr" else None
    return node.value if isinstance(node, ast.Attribute | ast.Subscript) else None


def _report(target: Target, group: list[tuple[Site, Value]]) -> Diagnostic:
    site = group[0][0]
    receiver = _receiver(site.node)
    assert receiver
    wrappers = [wrapper for _, value in group for wrapper in wrappers_in(value)]
    if all(type(value) is Wrapper for _, value in group) and site.caller is None:
        edits = rewrite.append(target.source, receiver, ".module")
    else:
        model = target.source.segment(receiver)
        fallback = f", {spelling.string(site, 'module')}, {model})"
        edits = (
            rewrite.surround(target.source, receiver, "getattr(", fallback)
            if syntax.is_pure(receiver)
            else []
        )
    note = "Reach it through `.module`. A method called this way runs on one GPU only."
    return target.report(
        CODE,
        site,
        f"{quoted(site)} reaches the wrapper, but is meant for the model inside it",
        related=[(wrapper.site, "wrapped here") for wrapper in wrappers],
        fix=Fix("unsafe", note, tuple(edits)) if edits else None,
        advice="" if edits else "Reach it through `.module` when the model is wrapped.",
    )


def _unwrapped_calls(target: Target) -> Iterator[Diagnostic]:
    """`model = model.module` before training, which quietly leaves all GPUs but one idle."""
    for facts in target.scripts:
        for site, wrapper in facts.receivers(Wrapper, Happening.UNWRAP):
            if (
                not target.holds(site)
                or site.function is None
                or not site.function.calls("backward")
            ):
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


RULE = Rule(
    code=CODE,
    name="attribute-of-wrapper",
    summary=(
        "A model's attribute or method is reached through its wrapper, or the wrapper is "
        "dropped before training."
    ),
    why=(
        "DataParallel forwards only the call. Everything else is on `.module`, so the access "
        "raises AttributeError."
    ),
    fix_safety="Unsafe: a method that is reached through `.module` runs on one GPU.",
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
