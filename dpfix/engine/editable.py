"""Which other files a fix may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dpfix.engine.settings import Settings
from dpfix.transforms.diagnostic import Safety


@dataclass(frozen=True)
class Editable:
    targets: Mapping[Path, Settings]
    failures: Mapping[Path, str]
    """Why a target could not be checked, alone or with the files linked to it."""

    def objection(self, origin: Path, other: Path, code: str, safety: Safety) -> str | None:
        """Why a fix for `origin` may not change `other`, as a clause to follow that file's name."""
        if other not in self.targets:
            return "which is not among the files being checked"
        if failure := self.failures.get(other) or self.failures.get(origin):
            return f"which could not be checked with this file: {failure}"
        ours, theirs = self.targets[origin], self.targets[other]
        if all(rule.code != code for rule in theirs.rules):
            return f"whose settings leave out {code}"
        if safety == "unsafe" and ours.unsafe_fixes and not theirs.unsafe_fixes:
            return "whose settings allow no unsafe fix"
        if theirs.torch_version and (
            ours.torch_version is None or ours.torch_version > theirs.torch_version
        ):
            return "whose settings name an older torch"
        return None
