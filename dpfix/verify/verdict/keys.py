"""What a patch does to checkpoint keys."""

from dataclasses import dataclass

from dpfix.verify.protocol import without_wrappers


@dataclass(frozen=True)
class KeyChanges:
    added: list[str]
    removed: list[str]
    renamed: dict[str, str]

    @property
    def exist(self) -> bool:
        return bool(self.added or self.removed or self.renamed)


def changed_keys(
    before: dict[str, list[str]], after: dict[str, list[str]], *, adds_wrappers: bool = False
) -> KeyChanges:
    """Compare the keys of the models that both runs called, each prefixed with its model.

    A wrapper that a migration adds is only called, and the script goes on saving the bare model.
    """
    changes = KeyChanges([], [], {})
    for model in (model for model in before if model in after):
        old = {without_wrappers(key): f"{model}:{key}" for key in before[model]}
        was_bare = not any(key.startswith("module.") for key in before[model])
        added = "module." if adds_wrappers and was_bare else ""
        new = {without_wrappers(key): f"{model}:{key.removeprefix(added)}" for key in after[model]}
        changes.added.extend(key for bare, key in new.items() if bare not in old)
        changes.removed.extend(key for bare, key in old.items() if bare not in new)
        changes.renamed.update({k: new[bare] for bare, k in old.items() if new.get(bare, k) != k})
    return changes
