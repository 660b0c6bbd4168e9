"""What each rank did, and the sentences that say where the ranks do not work together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from dpfix.verify.usage import count, some

Digest = tuple[float, float]
"""The sum and the norm of a weight."""

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Fed:
    """What one training call was given."""

    step: int
    model: str
    samples: tuple[float, ...]
    """A number for each row of the first tensor."""
    digest: int
    """Of all the tensors, whatever the order of their rows."""


@dataclass
class RankLog:
    steps: int = 0
    """The backward passes."""
    has_group: bool = False
    """It was in a process group as it trained."""
    rows: list[int] = field(default_factory=list)
    """For each call that was trained on."""
    fed: list[Fed] = field(default_factory=list)
    """In the first steps."""
    weights: dict[int, dict[str, Digest]] = field(default_factory=dict)
    """After some of the steps."""
    last_weights: dict[str, Digest] = field(default_factory=dict)
    gpus: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    saved: set[str] = field(default_factory=set)
    """The written files that `torch.save` made."""


def summary(logs: Sequence[RankLog]) -> str:
    steps = " + ".join(str(log.steps) for log in logs)
    rows = " + ".join(str(sum(log.rows)) for log in logs)
    if len({log.steps for log in logs}) == 1:
        steps = f"{count(logs[0].steps, 'step')}{' each' * (len(logs) > 1)}"
    else:
        steps += " steps"
    return f"{count(len(logs), 'rank')} took {steps}, on {rows} rows"


def faults(logs: Sequence[RankLog], rightly_alike: Collection[str] = ()) -> list[str]:
    """Each of these spoils the training, or its checkpoint.

    `rightly_alike` names the models whose input is known not to depend on the samples.
    """
    alike = (found for found in fed_alike(logs).items() if found[0] not in rightly_alike)
    found = list(_shared_gpus(logs))
    if same := next(alike, None):
        found.append(f"{named(same[1])} see the same data: {same[0]} gets the same inputs on each")
    found.append(_drift(logs))
    found += _shared_files([log.saved for log in logs], "save")
    return [sentence for sentence in found if sentence]


def warnings(logs: Sequence[RankLog]) -> list[str]:
    return list(_shared_files([log.written - log.saved for log in logs], "write"))


def named(ranks: Sequence[int]) -> str:
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _shared(owned: Sequence[set[str]]) -> dict[str, list[int]]:
    owners = defaultdict(list)
    for rank, things in enumerate(owned):
        for thing in things:
            owners[thing].append(rank)
    return {thing: ranks for thing, ranks in sorted(owners.items()) if len(ranks) > 1}


def _shared_gpus(logs: Sequence[RankLog]) -> Iterator[str]:
    for gpu, ranks in _shared([log.gpus for log in logs]).items():
        yield f"{named(ranks)} use the same GPU, {gpu}, which NCCL refuses"


def _shared_files(files: Sequence[set[str]], verb: str) -> Iterator[str]:
    if shared := _shared(files):
        ranks = sorted({rank for owners in shared.values() for rank in owners})
        yield f"{named(ranks)} {verb} the same file{'s' * (len(shared) > 1)}: {some([*shared])}"


def fed_alike(logs: Sequence[RankLog]) -> dict[str, list[int]]:
    """The models that get rank 0's inputs on other ranks too, with those ranks.

    One whose input never changes, such as positions, counts only if all of them are so.
    """
    inputs: list[dict[str, list[int]]] = [defaultdict(list) for _ in logs]
    for rank, log in enumerate(logs):
        for fed in log.fed:
            inputs[rank][fed.model].append(fed.digest)
    alike = {}
    for model, own in inputs[0].items():
        changes = len(set(own)) > 1
        same = [
            rank
            for rank, other in enumerate(inputs)
            if other == inputs[0] or (changes and other.get(model) == own)
        ]
        if len(same) > 1:
            alike[model] = same
    return alike


def _drift(logs: Sequence[RankLog]) -> str:
    first = logs[0]
    for step in (*sorted(first.weights), None):
        for rank, log in enumerate(logs):
            if step is None:
                ours, theirs, when = first.last_weights, log.last_weights, "at the end"
            else:
                ours, theirs = first.weights[step], log.weights.get(step, {})
                when = f"after step {step}" if step else "from the start"
            apart = [name for name in ours if not _same(ours[name], theirs.get(name, ours[name]))]
            if apart:
                return f"the weights of ranks 0 and {rank} drift apart {when}: {some(apart, 2)}"
    return ""


def _same(one: Digest, other: Digest) -> bool:
    if not math.isfinite(one[1]) and not math.isfinite(other[1]):
        return True
    return math.dist(one, other) <= _ROUNDING * one[1]
