"""DPF404: a checkpoint saved with `module.` keys and loaded without, or the reverse."""

import ast
import re
from collections.abc import Iterable, Iterator

from dpfix.analysis.facts import Facts
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.values import (
    Checkpoint,
    Module,
    Site,
    Value,
    Wrapper,
    options,
)
from dpfix.analysis.wrapping import wrapping
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF404"


_ADAPTS_KEYS = re.compile(r"""['"]\^?module\\?\.?['"]|\[7:\]|consume_prefix""")


def check(target: Target) -> Iterable[Diagnostic]:
    if "load_state_dict" not in target.source.text:
        return []
    program = target.program
    runs = [*target.scripts, *_runs_of_neighbours(target)]
    saves = [(site, value) for facts in runs for site, value in facts.saves if _is_stored(site)]
    found = []
    for site, receiver, loaded in (load for facts in runs for load in facts.loads):
        if not target.holds(site) or program.shows(target.file, _ADAPTS_KEYS):
            continue
        sources = [(c.site, c.owner) for c in options(loaded) if type(c) is Checkpoint]
        sources = sources or [(saved, v) for saved, v in saves if _models(v) & _models(receiver)]
        if (
            sources
            and _models(receiver)
            and all(_is_wrapped(v) != _is_wrapped(receiver) for _, v in sources)
        ):
            has, wants = (
                ("lacks", "expects") if _is_wrapped(receiver) else ("has", "does not expect")
            )
            found.append(
                target.report(
                    CODE,
                    site,
                    f"the checkpoint {has} the `module.` prefix that this model {wants}",
                    related=[(saved, "saved here") for saved, _ in sources],
                    advice="Save `model.module.state_dict()`, and load it before wrapping.",
                )
            )
    return once_per_node(found)


def _runs_of_neighbours(target: Target) -> Iterator[Facts]:
    """A script that only loads shares its model's file with the script that wraps and saves."""
    program = target.program
    starts = [
        target.file.enclosing(m.parents) or target.file
        for m in target.file.mentions("load_state_dict")
    ]
    own = target.scripts or [
        program.setup(start) for start in starts if _constructs_a_model(target, start)
    ]
    models = (
        model for facts in own for _, receiver, _ in facts.loads for model in _models(receiver)
    )
    for file in dict.fromkeys(model.file for model in models if isinstance(model, Class)):
        yield from wrapping(program, file).scripts
    yield from own


def _constructs_a_model(target: Target, start: Function | File) -> bool:
    """Only then can the model that is loaded be matched with one that is saved."""
    text = start.text if isinstance(start, Function) else target.source.text
    return bool(re.search(r"= *[\w.]*[A-Z]\w*\(", text))


def _is_stored(site: Site) -> bool:
    """`state_dict()` is also called to copy or to inspect weights."""
    text = site.function.text if site.function else site.file.source.text
    return "save" in text


def _is_wrapped(value: Value) -> bool:
    return any(type(option) is Wrapper for option in options(value))


def _models(value: Value) -> set[object]:
    found: set[object] = set()
    for option in options(value):
        if type(option) is Wrapper:
            found |= _models(option.inner)
        elif type(option) is Module and (option.cls or option.site):
            found.add(option.cls or (option.site and ast.unparse(option.site.node)))
    return found


RULE = Rule(
    code=CODE,
    name="checkpoint-prefix",
    summary="A checkpoint is saved with `module.` keys and loaded without them, or the reverse.",
    why=(
        "A wrapper's `state_dict` puts `module.` before every key. Strict loading into a model "
        "that is wrapped differently raises."
    ),
    fix_safety="None: existing checkpoint files decide which side has to change.",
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
build().load_state_dict(torch.load("net.pt"))
""",
    check=check,
)
