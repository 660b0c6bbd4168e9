"""State dicts, and the files that hold them."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.events import Arguments, Event, Operand
from dpfix.analysis.domain.values import (
    NONE,
    TEXT,
    UNKNOWN,
    Checkpoint,
    Items,
    Value,
    constant_of,
    options,
)
from dpfix.analysis.interpreter.behaviours import (
    ELEMENT,
    ITEM,
    METHOD,
    SET_ITEM,
    UNPACK,
    call_method,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.libraries.registry import models, returns
from dpfix.analysis.libraries.tensors.mixing import note_escapes

CHECKPOINT_METHODS = ("state_dict", "load_state_dict")


@dataclass(slots=True, eq=False)
class Key(Value):
    """One of a state dict's keys. It has the `module.` prefix just if it was saved with it."""

    checkpoint: Checkpoint


@models("torch.nn.Module.state_dict")
def _state_dict(frame: Frame, call: Event) -> Value:
    return Checkpoint(call.site, call.receiver)


returns(UNKNOWN, "torch.nn.Module.load_state_dict", signature="state_dict strict")


@models("torch.save", signature="obj f")
def _save(frame: Frame, call: Event) -> Value:
    note_escapes(frame, call.arguments)
    return NONE


@models("torch.load", signature="f map_location")
def _load(frame: Frame, call: Event) -> Value | None:
    return None if frame.run.in_replica else Checkpoint(call.site)


@models("torch.hub.load_state_dict_from_url", "torch.utils.model_zoo.load_url")
def _download(frame: Frame, call: Event) -> Value:
    """Give a checkpoint whose keys need not be those that the project saves."""
    return Checkpoint(call.site, is_rekeyed=True)


@models("torch.nn.consume_prefix_in_state_dict_if_present", signature="state_dict")
def _consume_prefix(frame: Frame, call: Event) -> Value:
    for checkpoint in options(call["state_dict"]):
        if type(checkpoint) is Checkpoint:
            checkpoint.is_rekeyed = True
    return NONE


@ELEMENT.of(Checkpoint)
def _key(frame: Frame, node: ast.expr, checkpoint: Checkpoint) -> Value:
    return Key(checkpoint)


@METHOD.of(Key)
def _rename(frame: Frame, node: ast.Attribute, key: Key, arguments: Arguments) -> Value:
    """Keep a key's link to its state dict if the prefix stays, as in `replace("gamma", "w")`."""
    texts = [constant_of(value) for _, value in arguments.positional[:2]]
    is_unrelated = all(isinstance(text, str) and "module" not in text for text in texts)
    if node.attr in ("replace", "removeprefix", "removesuffix") and texts and is_unrelated:
        return TEXT if str(texts[0]) in "module." else key
    return TEXT


@UNPACK.of(Checkpoint)
def _unpack(frame: Frame, node: ast.expr, checkpoint: Checkpoint, names: list[str]) -> list[Value]:
    return [UNKNOWN] * len(names)


@ITEM.of(Checkpoint)
def _part(frame: Frame, node: ast.Subscript, checkpoint: Checkpoint, key: Value) -> Value:
    """Take a file's field for the checkpoint, as a record may hold the state dict in one."""
    is_field = checkpoint.owner is None and isinstance(constant_of(key), str)
    return checkpoint if is_field else UNKNOWN


@SET_ITEM.of(Checkpoint)
def _store(
    frame: Frame, node: ast.Subscript, checkpoint: Checkpoint, key: Value, stored: Operand
) -> None:
    is_kept = isinstance(constant_of(key), str) or _is_as_saved(key)
    checkpoint.is_rekeyed |= not is_kept or has_new_keys(stored[1])


@METHOD.of(Checkpoint)
def _method(
    frame: Frame, node: ast.Attribute, checkpoint: Checkpoint, arguments: Arguments
) -> Value:
    key = _key(frame, node, checkpoint)
    if node.attr in ("keys", "items"):
        pair = Items("tuple", [key, UNKNOWN], exact=True)
        return Items("iterator", [key if node.attr == "keys" else pair])
    return checkpoint if node.attr == "copy" else call_method(frame, node, UNKNOWN, arguments)


def _is_as_saved(key: Value) -> bool:
    return all(type(option) is Key for option in options(key))


def sources_of(value: Value) -> list[Value]:
    """Return a value's options, with a filtered or renamed copy taken for its state dict."""
    found: list[Value] = []
    for option in options(value):
        keys = [k for key in option.keys for k in options(key)] if type(option) is Items else []
        found += [key.checkpoint if type(key) is Key else option for key in keys] or [option]
    return found


def has_new_keys(value: Value) -> bool:
    """Tell whether a state dict's keys have been computed, and so are not those that were saved."""
    return any(
        option.is_rekeyed
        if type(option) is Checkpoint
        else type(option) is Items and not all(map(_is_as_saved, option.keys))
        for option in options(value)
    )
