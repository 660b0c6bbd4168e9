"""The rules, in a folder for each family. Each `dpfNNN_*.py` file defines one, as `RULE`."""

import importlib
from functools import cache
from pathlib import Path

from dpfix.transforms.rule import Rule


@cache
def all_rules() -> dict[str, Rule]:
    """Return every rule by its code, in order."""
    folder = Path(__file__).parent
    paths = sorted(folder.rglob("dpf*.py"), key=lambda path: path.name)
    names = (".".join(path.relative_to(folder).with_suffix("").parts) for path in paths)
    rules = [importlib.import_module(f"{__name__}.{name}").RULE for name in names]
    return {rule.code: rule for rule in rules}
