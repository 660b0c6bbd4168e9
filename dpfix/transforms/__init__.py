"""The rules. Each `dpfNNN_*.py` file here defines one, as `RULE`."""

import importlib
import pkgutil
from functools import cache

from dpfix.transforms.rule import Rule


@cache
def all_rules() -> dict[str, Rule]:
    """Every rule by its code, in order."""
    names = sorted(m.name for m in pkgutil.iter_modules(__path__) if m.name.startswith("dpf"))
    rules = [importlib.import_module(f"{__name__}.{name}").RULE for name in names]
    return {rule.code: rule for rule in rules}
