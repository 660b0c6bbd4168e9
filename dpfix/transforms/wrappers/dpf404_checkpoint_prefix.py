"""DPF404: a checkpoint saved with `module.` keys and loaded without, or the reverse."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import UNKNOWN, Site, any_wrappers_in, options
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.project.syntax import Located
from dpfix.analysis.queries.wrappers.checkpoint_keys import (
    LOAD,
    Mismatch,
    dependent_loads,
    has_prefix,
    mismatches,
    reads_own_files,
    receivers_at,
)
from dpfix.analysis.queries.wrappers.wrapping import contents
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Related, Target, once_per_node
from dpfix.transforms.wrappers import unwrapping

CODE = "DPF404"
Step = tuple[File, list[Edit] | None]


def check(target: Target) -> Iterable[Diagnostic]:
    callers = (load.site.caller for facts in target.scripts for load in facts.of(LOAD))
    if "state_dict" not in target.source.text and not any(map(target.holds, callers)):
        return []
    runs = target.loading_scripts
    found = mismatches(target.program, target.file) if runs else []
    here = [(m, m.load.site) for m in found if target.holds(m.load.site)]
    if not here:
        here = [(m, site) for m in found for site in _causes(m, runs) if target.holds(site)][:1]
    return once_per_node(_report(target, runs, mismatch, site) for mismatch, site in here)


def _causes(mismatch: Mismatch, runs: list[Facts]) -> Iterator[Site]:
    """Where a wrapper is saved, or is handed to the helper that loads."""
    if reads_own_files(mismatch, runs):
        if not has_prefix(mismatch.load.receiver):
            yield from (checkpoint.site for checkpoint in mismatch.saved)
        elif mismatch.load.site.caller:
            yield mismatch.load.site.caller


def _report(target: Target, runs: list[Facts], mismatch: Mismatch, site: Site) -> Diagnostic:
    load = mismatch.load
    has, wants = ("lacks", "expects") if has_prefix(load.receiver) else ("has", "does not expect")
    model = "this model" if site is load.site else "the model which loads it"
    related: list[Related] = [(checkpoint.site, "saved here") for checkpoint in mismatch.saved]
    fix = _fix(target, runs, mismatch)
    return target.report(
        CODE,
        site,
        f"the checkpoint {has} the `module.` prefix that {model} {wants}",
        related=[*related, (load.site, "loaded here")],
        fix=fix,
        advice="" if fix else "Save `model.module.state_dict()`, and load it before wrapping.",
    )


def _fix(target: Target, runs: list[Facts], mismatch: Mismatch) -> Fix | None:
    if _has_more_prefixes(target, mismatch):
        return None
    for note, steps in _plans(target, runs, mismatch):
        if all(edits is not None for _, edits in steps):
            return target.fix("unsafe", note, ((file, edits or []) for file, edits in steps))
    return None


def _has_more_prefixes(target: Target, mismatch: Mismatch) -> bool:
    """A second wrapper, or a child that is called `module`, has keys that start the same."""
    models = [mismatch.load.receiver, *(c.owner or UNKNOWN for c in mismatch.saved)]
    inner = [w.inner for model in models for w in any_wrappers_in(model)]
    classes = (getattr(model, "cls", None) for value in inner for model in options(value))
    return any(
        any_wrappers_in(part) for value in inner for part in contents(target.program, value)
    ) or any(cls and "module" in target.program.attributes(cls) for cls in classes)


def _plans(
    target: Target, runs: list[Facts], mismatch: Mismatch
) -> Iterator[tuple[str, list[Step]]]:
    load = mismatch.load
    saves = [_on_bare_model(runs, checkpoint.site) for checkpoint in mismatch.saved]
    if mismatch.is_copy:
        given = load.operand("state_dict")
        if given and all(checkpoint.site.node is given[0] for checkpoint in mismatch.saved):
            yield "Copy between the bare models.", [*saves, _on_bare_model(runs, load.site)]
    elif not has_prefix(load.receiver) and reads_own_files(mismatch, runs):
        if loads := dependent_loads(target.program, mismatch, runs):
            note = (
                "Save the bare model, and load files with or without the prefix. "
                "Code outside the project that expects the prefix will not find it in new files."
            )
            yield note, [*saves, *(s for other in loads for s in _either_form(runs, other))]
    note = "Load files with or without the prefix. The argument has to be a mapping of keys."
    yield note, _either_form(runs, load)


def _on_bare_model(runs: list[Facts], site: Site) -> Step:
    sightings, method = receivers_at(runs, site), getattr(site.node, "func", None)
    if not any(has_prefix(model) for _, model in sightings):
        return site.file, []
    if not isinstance(method, ast.Attribute):
        return site.file, None
    return site.file, unwrapping.unwrap(method.value, sightings)


def _either_form(runs: list[Facts], load: Event) -> list[Step]:
    site, given = load.site, load.operand("state_dict")
    if given is None or isinstance(given[0], ast.Starred):
        return [(site.file, None)]
    source, prefix = site.file.source, spelling.string(site, "module.")
    # Much legacy code runs on a Python that has no `removeprefix`.
    key = f"k[7:] if k.startswith({prefix}) else k"
    keys = source.segment(given[0])
    if not isinstance(given[0], ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        keys = f"({keys})"
    stripped = f"{{{key}: v for k, v in {keys}.items()}}"
    return [_on_bare_model(runs, site), (site.file, _pass(site, given[0], stripped))]


def _pass(load: Site, argument: ast.expr, code: str) -> list[Edit]:
    """Gives the load another argument, from a line of its own where there can be one."""
    source, statement = load.file.source, syntax.parents_of(load.file.source, load.node)[-1]
    scope = load.function.node if load.function else None
    free = (name for name in ("state_dict", "bare_state") if not _is_a_variable(load, name, scope))
    name = next(free, None)
    if name and isinstance(statement, ast.Expr | ast.Assign):
        if rewrite.stands_alone(source, statement):
            named = rewrite.insert_before(source, statement, f"{name} = {code}")
            return named + rewrite.replace(source, argument, name)
    return rewrite.replace(source, argument, code)


def _is_a_variable(site: Site, name: str, scope: Located | None) -> bool:
    is_a_parameter = site.function and name in site.function.local_names
    return bool(is_a_parameter) or any(not use.receiver for use in site.file.mentions(name, scope))


RULE = Rule(
    code=CODE,
    name="checkpoint-prefix",
    summary="A checkpoint is saved with `module.` keys and loaded without them, or the reverse.",
    why=(
        "A wrapper's `state_dict` puts `module.` before every key. Strict loading into a model "
        "that is wrapped differently raises."
    ),
    fix_safety=(
        "Unsafe, as new files get other keys. The bare model is saved, and each load takes files "
        "of either form. Where other code may rely on the prefix, only the failing load changes."
    ),
    before="""\
def build():
    return nn.Linear(4, 2).cuda()


model = nn.DataParallel(build())
torch.save(model.state_dict(), "net.pt")
build().load_state_dict(torch.load("net.pt"))
""",
    after="""\
def build():
    return nn.Linear(4, 2).cuda()


model = nn.DataParallel(build())
torch.save(model.module.state_dict(), "net.pt")
state_dict = {k[7:] if k.startswith("module.") else k: v for k, v in torch.load("net.pt").items()}
build().load_state_dict(state_dict)
""",
    check=check,
)
