"""Which saved state dicts a `load_state_dict` may be given, with their keys as they were saved."""

import ast

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Checkpoint,
    Module,
    Site,
    Value,
    Wrapper,
    force,
    forced_leaves,
    options,
)
from dpfix.analysis.libraries.checkpoints import has_new_keys
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.queries.wrapping import wrapping

_SAVED = "torch.nn.Module.state_dict"
LOAD = "torch.nn.Module.load_state_dict"
_PREFIX = "module."
_ADAPTERS = (
    "consume_prefix_in_state_dict_if_present",
    "register_load_state_dict_pre_hook",
    "_register_load_state_dict_pre_hook",
)


def runs_that_load(program: Program, file: File) -> list[Facts]:
    """A file's own runs, and those of the scripts that wrap the models which it loads."""
    loads = [use for use in file.mentions("load_state_dict") if use.call]
    if not loads:
        return []
    starts = dict.fromkeys(file.enclosing(use.parents) or file for use in loads)
    own = wrapping(program, file).scripts or [
        program.setup(start) for start in starts if _constructs_something(start)
    ]
    models = (
        model for facts in own for load in facts.of(LOAD) for model in model_kinds(load.receiver)
    )
    files = dict.fromkeys(model.file for model in models if isinstance(model, Class))
    return list(
        dict.fromkeys([*own, *(facts for f in files for facts in wrapping(program, f).scripts)])
    )


def _constructs_something(start: Function | File) -> bool:
    """Only then can the model that is loaded be matched with one that is saved."""
    code = start.node if isinstance(start, Function) else start.source.tree
    assigned = (node.value for node in syntax.statements(code) if isinstance(node, ast.Assign))
    return any(
        syntax.last_name(call.func)[:1].isupper()
        for value in assigned
        for call in syntax.calls_in(value)
    )


def may_change_keys(program: Program, load: Event) -> bool:
    """Whether the keys may be changed between the saving and this load."""
    given = force(load["state_dict"])
    is_followed = all(type(option) is Checkpoint for option in options(given))
    file = load.site.file
    if has_new_keys(given) or any(program.references(file, *_ADAPTERS)):
        return True
    may_retry = any(isinstance(node, ast.Try) for node in syntax.parents_of(file.source, load.node))
    return _handles_the_prefix(program, load.site, anywhere=may_retry or not is_followed)


def checkpoints_for(program: Program, load: Event, runs: list[Facts]) -> list[Checkpoint]:
    """The state dict that is passed, or else those that the runs save for this kind of model."""
    given = force(load["state_dict"])
    direct = [c for c in options(given) if type(c) is Checkpoint and c.owner]
    kinds = model_kinds(load.receiver)
    saved = (c for facts in runs for c in _saved_in(program, facts))
    return direct or [c for c in saved if c.owner and model_kinds(c.owner) & kinds]


def _saved_in(program: Program, facts: Facts) -> list[Checkpoint]:
    """`state_dict()` is also called to copy or to inspect weights."""

    def find() -> list[Checkpoint]:
        written = [leaf for save in facts.of("torch.save") for leaf in forced_leaves(save["obj"])]
        taken = (event.result for event in facts.of(_SAVED) if type(event.result) is Checkpoint)
        return [
            c
            for c in taken
            if not c.is_rekeyed and (c in written or _may_be_saved_unseen(program, c.site))
        ]

    return program.remember(("saved", facts), find, [])


def _may_be_saved_unseen(program: Program, site: Site) -> bool:
    def search() -> bool:
        code = site.function.node if site.function else site.file.source.tree
        names = [
            getattr(code, "name", ""),
            *(syntax.last_name(c.func) for c in syntax.calls_in(code)),
        ]
        return any(map(hints.looks_like_saving, names)) and not _handles_the_prefix(
            program, site, anywhere=False
        )

    return program.remember(("saves", site.function or site.file), search)


def _handles_the_prefix(program: Program, site: Site, *, anywhere: bool) -> bool:
    """Whether the site's function, or with `anywhere` a user of its file, knows the prefix."""
    uses = [use for use in program.strings(site.file, "module") if _is_the_prefix(use[1])]

    scope = site.function.node if site.function else site.file.source.tree
    if any(anywhere or scope in use.parents for _, use in uses):
        return True
    return any(
        isinstance(node, ast.Slice)
        and syntax.literal(node.lower) == len(_PREFIX)
        and not node.upper
        for node in ast.walk(site.file.source.tree if anywhere else scope)
    )


def _is_the_prefix(string: syntax.Mention) -> bool:
    is_an_attribute = syntax.last_name(getattr(string.parent, "func", None)) in (
        "getattr",
        "hasattr",
    )
    return not is_an_attribute and str(syntax.literal(string.node)).strip("^\\.") == "module"


def model_kinds(value: Value) -> set[object]:
    """Equal for models that can share a checkpoint: a class, or the code that builds a layer."""
    found: set[object] = set()
    for option in options(value):
        if type(option) is Wrapper:
            found |= model_kinds(option.inner)
        elif type(option) is Module and (option.cls or option.site):
            found.add(option.cls or (option.site and ast.unparse(option.site.node)))
    return found
