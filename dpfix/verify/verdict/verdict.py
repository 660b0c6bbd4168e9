"""What `verify` found."""

from dataclasses import dataclass, field

from dpfix.engine.findings import Finding
from dpfix.verify.protocol import Report, Status, without_wrappers
from dpfix.verify.revision import Revision
from dpfix.verify.verdict.compare import Comparison, Difference
from dpfix.verify.verdict.results.comparison import ResultComparison
from dpfix.verify.wording import count, percent


@dataclass(frozen=True)
class KeyChanges:
    """What a patch does to checkpoint keys."""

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


@dataclass(frozen=True)
class BatchNormGap:
    layers: list[str]
    of: str
    """What was measured: "loss" or "output"."""
    share: float
    losses: tuple[float, float] | None = None
    """With the whole batch's statistics, and with each GPU's own."""


@dataclass
class Verdict:
    """What a verification found. A field is None if it did not get that far."""

    status: Status = "untested"
    reason: str = ""
    patched: dict[str, bytes] = field(default_factory=dict)
    before: Report | None = None
    after: Report | None = None
    comparison: Comparison | None = None
    results: ResultComparison | None = None
    difference: Difference | None = None
    """The first difference, with the place where the runs diverge."""
    batch_norm: BatchNormGap | None = None
    instance_norms: list[str] = field(default_factory=list)
    """The instance norms that keep running statistics, as each GPU does for its own samples."""
    draws_random_numbers: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    keys: KeyChanges | None = None
    findings: list[Finding] = field(default_factory=list)
    """What reading the patched code still finds."""
    revision: Revision | None = None
    of_ranks: bool = False
    """The patched code ran as one process for each GPU."""
    stopped_after: int | None = None
    """The steps that were compared, if the script goes on after them."""
    not_reached: list[str] = field(default_factory=list)

    def passing_reason(self, subject: str) -> str:
        reason = f"{subject} runs and matches"
        if self.stopped_after is not None:
            reason += f" for {count(self.stopped_after, 'step')}"
        if self.comparison and not self.comparison.losses:
            reason += " (forward only: it runs no backward pass)"
        exceptions = []
        if gap := self.batch_norm:
            size = f" (which moves the {gap.of} by {percent(gap.share)})" if gap.share >= 0 else ""
            exceptions.append(f"batch norm takes its statistics on each GPU{size}")
        if self.instance_norms:
            exceptions.append("instance norm keeps running statistics on each GPU")
        if self.draws_random_numbers:
            exceptions.append("each GPU draws its own random numbers")
        if exceptions:
            reason += f", except that {' and '.join(exceptions)}"
        if self.not_reached:
            *others, last = self.not_reached
            reason += f"; it did not reach {', '.join(others)}{' or ' * bool(others)}{last}"
        return reason
