"""DPF403: a model's attribute reached through its wrapper."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpfix.analysis import syntax
from dpfix.analysis.semantics import conditions
from dpfix.analysis.values import (
    Module,
    Site,
    Value,
    Wrapper,
    options,
)
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF403"


def check(target: Target) -> Iterable[Diagnostic]:
    groups: dict[ast.AST, list[tuple[Site, Value]]] = defaultdict(list)
    for facts in target.scripts:
        for site, value in facts.wrapper_reads:
            if target.holds(site) and _receiver(site.node):
                groups[site.node].append((site, value))
        for site, value, name in facts.wrapper_writes:
            stored = next(iter(getattr(site.node, "targets", ())), None)
            if (
                target.holds(site)
                and isinstance(stored, ast.Attribute)
                and _belongs_to_model(target, value, name)
            ):
                groups[stored].append((site.at(stored), value))
    reads = [
        _report(target, group)
        for group in groups.values()
        if not (_is_guarded(target, group[0][0]) or _is_for_training(target, group))
    ]
    return once_per_node([*reads, *_unwrapped_calls(target)])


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
        if isinstance(parent, ast.If | ast.IfExp | ast.Try):
            reach = (
                f".module.{site.node.attr}" if isinstance(site.node, ast.Attribute) else ".module["
            )
            text = target.source.segment(parent)
            if reach in text or (isinstance(parent, ast.Try) and "AttributeError" in text):
                return True
            if not isinstance(parent, ast.Try) and "hasattr" in target.source.segment(parent.test):
                return True
    return False


def _is_for_training(target: Target, group: list[tuple[Site, Value]]) -> bool:
    """A factory that wraps only in training mode, called by a script that does not train."""
    wrappers = [
        option for _, value in group for option in options(value) if type(option) is Wrapper
    ]
    return "backward" not in target.source.text and all(
        any(result and "train" in text.lower() for text, result in conditions.atoms(w.site.branch))
        for w in wrappers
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
    wrappers = [
        option for _, value in group for option in options(value) if type(option) is Wrapper
    ]
    if all(type(value) is Wrapper for _, value in group) and site.caller is None:
        edits = rewrite.append(target.source, receiver, ".module")
    else:
        model = target.source.segment(receiver)
        fallback = f", {spelling.string(target.file, 'module')}, {model})"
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
        for site, wrapper in facts.unwraps:
            if (
                not target.holds(site)
                or site.function is None
                or ".backward(" not in site.function.text
            ):
                continue
            calls = (
                s
                for s, module in facts.bare_calls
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
