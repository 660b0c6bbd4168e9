"""A stray's fix while it is being put together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project.scopes import File
from dpfix.source.edits import Edit
from dpfix.transforms.devices.anchoring import Anchor


@dataclass(slots=True)
class Plan:
    """Edits, each with the place that it changes, and what to tell the user about them."""

    note: str
    steps: list[tuple[Site, list[Edit]]] = field(default_factory=list)
    is_atomic: bool = False
    """Whether each step needs the others. Otherwise each file's share is harmless alone."""
    risk: str = ""
    handed_over_at: Site | None = None
    """The call that takes the stray into the edited file. The finding is reported there."""

    def add(self, site: Site, edits: list[Edit], anchor: Anchor) -> "Plan":
        self.steps.append((site, [*edits, *anchor.definition]))
        self.risk = self.risk or anchor.risk
        return self

    @property
    def files(self) -> set[File]:
        return {site.file for site, _ in self.steps}


def together(plans: Sequence[Plan | None], *, across_files: bool = False) -> Plan | None:
    """Join the plans into an atomic one. Return None if any of them is missing."""
    made = [plan for plan in plans if plan]
    if not made or len(made) < len(plans):
        return None
    steps = [step for plan in made for step in plan.steps]
    whole = Plan(made[0].note, steps, True, max(plan.risk for plan in made))
    return whole if len(whole.files) == 1 or (steps and across_files) else None
