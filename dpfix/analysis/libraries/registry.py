"""Finds the model of a library function, runs it, and records the call as an event."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from dpfix.analysis.domain.events import Arguments, Event, Signature
from dpfix.analysis.domain.values import UNKNOWN, Value
from dpfix.analysis.interpreter.frame import Frame

Kind = TypeVar("Kind", bound=Value)
Model = Callable[[Frame, Event], Value | None]
"""Gives a call's result, or None if it knows nothing about this call after all."""

SAME_FUNCTIONS: dict[str, str] = {}
"""Packages whose functions share another package's models, unless they have their own."""


@dataclass(frozen=True, slots=True)
class _Entry:
    model: Model
    signature: Signature
    with_names: bool


_MODELS: dict[str, _Entry] = {}


def models(*names: str, signature: str = "", with_names: bool = False) -> Callable[[Model], Model]:
    """Register what calling these dotted names does. See `Signature` for its notation.

    `package.*` covers the package's other functions, and `package.**` its subpackages' too.
    `with_names` keeps the local names at the call, for a fix that has to write code there.
    """

    def register(model: Model) -> Model:
        if taken := sorted(_MODELS.keys() & names):
            raise ValueError(f"{taken[0]} has a model already")
        _MODELS.update(dict.fromkeys(names, _Entry(model, Signature(signature), with_names)))
        _find.cache_clear()
        return model

    return register


def returns(result: Value, *names: str, signature: str = "") -> None:
    """Register functions that always give one value, and have no effect that matters."""
    models(*names, signature=signature)(lambda frame, call: result)


def method_models(
    kind: type[Kind], owner: str, names: Iterable[str], signature: str = ""
) -> Callable[[Callable[[Frame, Event, Kind], Value | None]], Model]:
    """Register what these methods of `owner` do. The model also gets the receiver, a `kind`."""

    def register(meaning: Callable[[Frame, Event, Kind], Value | None]) -> Model:
        @models(*within(owner, names), signature=signature)
        def model(frame: Frame, call: Event) -> Value | None:
            return meaning(frame, call, call.receiver) if type(call.receiver) is kind else None

        return model

    return register


def has_own_model(name: str) -> bool:
    return name in _MODELS


def within(package: str, names: Iterable[str]) -> list[str]:
    """Qualify names: `within("torch", "cat stack")` is `["torch.cat", "torch.stack"]`."""
    return [f"{package}.{name}" for name in (names.split() if isinstance(names, str) else names)]


def apply_model(
    frame: Frame, name: str, arguments: Arguments, receiver: Value = UNKNOWN
) -> Value | None:
    name, entry = _find(name)
    if entry is None:
        return None
    site = frame.snapshot(arguments.node) if entry.with_names else frame.site(arguments.node)
    call = Event(name, site, receiver, arguments, entry.signature)
    result = entry.model(frame, call)
    if result is not None:
        call.result = result
        frame.run.facts.add(call)
    return result


def signature_of(name: str) -> Signature:
    entry = _find(name)[1]
    return entry.signature if entry else Signature()


@cache
def _find(name: str) -> tuple[str, _Entry | None]:
    package, _, last = name.rpartition(".")
    if name not in _MODELS and package in SAME_FUNCTIONS:
        package = SAME_FUNCTIONS[package]
        name = f"{package}.{last}"
    parts = package.split(".")
    subtrees = (".".join([*parts[:length], "**"]) for length in range(len(parts), 0, -1))
    found = (_MODELS[key] for key in (name, f"{package}.*", *subtrees) if key in _MODELS)
    return name, next(found, None)
