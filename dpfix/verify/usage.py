"""How a run used its GPUs, and the sentences that say so."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from dpfix.verify.wording import count, some

_SHARES_SHOWN = 3


@dataclass
class Usage:
    calls: int = 0
    """The DataParallel calls that returned."""
    split_calls: int = 0
    shares: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """How many calls gave the GPUs these rows. A 0 stands for an input with no tensor."""
    last_new_call: int = 0
    """The last call that was the first of its kind, such as an epoch's short last batch."""
    wrapped: dict[str, int] = field(default_factory=dict)
    """The class of each model that was wrapped, with the dim on which it is split."""
    called: set[str] = field(default_factory=set)
    backward_passes: int = 0
    trained: set[str] = field(default_factory=set)
    """The wrapped classes whose parameters got gradients."""
    trained_split: set[str] = field(default_factory=set)
    """The wrapped classes with a split call that a backward pass went through."""

    def summary(self) -> str:
        if not self.calls:
            return "no DataParallel call was completed"
        verb = "was" if self.split_calls == 1 else "were"
        shares = [
            _rows(rows) + (f" ({count(calls, 'call')})" if len(self.shares) > 1 else "")
            for rows, calls in self.shares.most_common()
        ]
        return (
            f"{self.split_calls} of {count(self.calls, 'call')} {verb} split; "
            f"rows on each GPU: {some(shares, _SHARES_SHOWN)}"
        )

    def warnings(self, *, ran_to_its_end: bool = True) -> list[str]:
        """Return the warnings about unused GPUs. They hold only for a run that did not fail."""
        if not self.wrapped:
            return ["nothing is wrapped in DataParallel"]
        found = [
            f"the DataParallel around {name} is never called"
            for name in self.wrapped
            if name not in self.called and ran_to_its_end
        ]
        if self.backward_passes and not self.trained_split:
            found.append("one GPU did all the training: no backward pass went through a split call")
        elif alone := sorted(self.trained - self.trained_split):
            found.append(f"one GPU did all the training of {some(alone)}")
        return found


def _rows(rows: tuple[int, ...]) -> str:
    return " + ".join(map(str, rows)) if any(rows) else "no tensor to split"
