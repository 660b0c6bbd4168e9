"""Imports one of the suite's files, with stand-ins for whatever it cannot import."""

import ast
import builtins
import linecache
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

# The suite's own test harness, which is slow to import and replaces `torch.manual_seed`.
_ALWAYS_STUBBED = ("paritybench", "torch.testing._internal", "torch._dynamo.testing")


class _Stub(MagicMock):
    __all__ = ()

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (type("StubbedBase", (), {"__init__": lambda *args, **kwargs: None}),)


def load(name: str, source: bytes) -> ModuleType:
    path = f"{name}.py"
    lines = [f"{line}\n" for line in source.decode(errors="replace").split("\n")]
    linecache.cache[path] = (len(source), None, lines, path)
    module = sys.modules[name] = ModuleType(name)
    # Only this file's imports get stand-ins. torch must still see its optional ones fail.
    vars(module).update(__file__=path, __builtins__={**vars(builtins), "__import__": _import})
    # A file is a whole project pasted together. One outdated statement must not cost the rest.
    for statement in ast.parse(source, path).body:
        code = compile(ast.Module([statement], []), path, "exec")
        try:
            exec(code, vars(module))
        except Exception:
            if "TESTCASES" in code.co_names:
                raise
    return module


def _import(
    name: str, scope: Any = None, local: Any = None, wanted: Any = (), level: int = 0
) -> Any:
    if name.startswith(_ALWAYS_STUBBED):
        return _Stub()
    try:
        module = builtins.__import__(name, scope, local, wanted, level)
    except ImportError:
        # `import torch.gone` must still bind the real torch.
        return _Stub() if wanted else sys.modules.get(name.partition(".")[0]) or _Stub()
    missing = [member for member in wanted or () if member != "*" and not hasattr(module, member)]
    if not missing:
        return module
    return SimpleNamespace(**{member: getattr(module, member, _Stub()) for member in wanted})
