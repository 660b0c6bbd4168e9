"""Reads a pickle or a checkpoint as plain data, and runs none of the code that it names."""

from __future__ import annotations

import io
import pickle
import re
import sys
from typing import Any

import torch

_TRUSTED = re.compile(
    r"torch\._(utils|tensor)\._rebuild_\w+|torch\.serialization\._get_layout"
    r"|torch\.(Size|Tensor|device|\w*Storage|b?float\w*|u?int\d+|bool|complex\d+)"
    r"|torch\.storage\.UntypedStorage|torch\.nn\.parameter\.Parameter"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|collections\.(OrderedDict|Counter|deque)|_codecs\.encode"
    r"|(builtins|__builtin__)\.(set|frozenset|list|dict|tuple|bytes|bytearray|complex|slice)"
)


class Instance:
    """Stands in for any other class or function, and keeps what it is given."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Instance:
        self = super().__new__(cls)
        self.parts = {**dict(enumerate(arguments)), **keywords}
        return self

    parts: dict[Any, Any]

    def __call__(self, *arguments: Any) -> Instance:
        return Instance(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.parts.update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def append(self, value: Any) -> None:
        self.parts[len(self.parts)] = value


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: load_checkpoint(io.BytesIO(data))
        if _TRUSTED.fullmatch(f"{module}.{name}"):
            return super().find_class(module, name)
        return type(name, (Instance,), {})


def load(file: Any, **options: Any) -> Any:
    return Unpickler(file, **options).load()


def load_checkpoint(source: Any, *, mmap: bool = False) -> Any:
    module = sys.modules[__name__]  # It has `Unpickler` and `load`, as `pickle` has.
    return torch.load(source, "cpu", module, weights_only=False, mmap=mmap)
