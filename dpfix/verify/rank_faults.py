"""Finds, in the ranks' logs, where they do not work together, and says so in a sentence each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from dpfix.verify.rank_logs import Digest, RankLog
from dpfix.verify.rank_samples import sample_faults
from dpfix.verify.wording import count, named, some

_ROUNDING = 1e-6

Logs = Sequence[RankLog]


def closing_lines(logs: Logs) -> list[str]:
    """Return the summary and the warnings that `dpfix run` ends with."""
    if not logs:
        return []
    saved = {name for log in logs for name in log.saved}
    others = {name for log in logs for name in log.written} - saved
    found = [
        *faults(logs),
        double_writes(logs, saved),
        double_writes(logs, others),
        *warnings(logs),
    ]
    trained = [_summary(logs)] if any(log.steps for log in logs) else []
    return trained + [f"warning: {sentence}" for sentence in found if sentence]


def faults(
    logs: Logs, rightly_alike: Collection[str] = (), original: RankLog | None = None
) -> list[str]:
    """Return the faults that spoil the training.

    `rightly_alike` names the models whose input is known not to depend on the samples.
    """
    alike = (found for found in same_inputs(logs).items() if found[0] not in rightly_alike)
    found = list(_shared_gpus(logs))
    if logs[0].splits_calls:
        return list(filter(None, [*found, drift(logs), _other_state(logs)]))
    if same := next(alike, None):
        found.append(f"{named(same[1])} see the same data: {same[0]} gets the same inputs on each")
    found += [drift(logs), _other_state(logs), *sample_faults(logs, original)]
    return [sentence for sentence in found if sentence]


def warnings(logs: Logs) -> list[str]:
    return list(dict.fromkeys(text for log in logs for text in log.warnings))


def double_writes(logs: Logs, among: Collection[str]) -> str:
    shared = owners_of_shared([[name for name in log.written if name in among] for log in logs])
    if not shared:
        return ""
    name, owners = next(iter(shared.items()))
    verb = "save" if all(name in logs[rank].saved for rank in owners) else "write"
    line = logs[owners[-1]].written[name]
    return same_files(shared, verb) + (line and f", at {line}")


def same_files(shared: dict[str, list[int]], verb: str) -> str:
    ranks = sorted({rank for owners in shared.values() for rank in owners})
    return f"{named(ranks)} {verb} the same file{'s' * (len(shared) > 1)}: {some([*shared])}"


def owners_of_shared(owned: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    """Map each thing that several ranks have to those ranks."""
    owners = defaultdict(list)
    for rank, things in enumerate(owned):
        for thing in things:
            owners[thing].append(rank)
    return {thing: ranks for thing, ranks in sorted(owners.items()) if len(ranks) > 1}


def same_inputs(logs: Logs) -> dict[str, list[int]]:
    """Map each model that gets rank 0's inputs on other ranks too to those ranks.

    A model whose input never changes, such as positions, counts only if all are like that.
    """
    inputs: list[dict[str, list[int]]] = [defaultdict(list) for _ in logs]
    for rank, log in enumerate(logs):
        for fed in log.inputs:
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


def drift(logs: Logs) -> str:
    for step in (*sorted(logs[0].weights), None) if logs else ():
        first = logs[0]
        for rank, log in enumerate(logs):
            if step is not None:
                apart = _apart(first.weights[step], log.weights.get(step, {}))
                when = f"after step {step}" if step else "from the start"
            elif first.steps == log.steps and first.has_ended and log.has_ended:
                apart, when = _apart(first.last_weights, log.last_weights), "at the end"
            else:
                continue
            if apart:
                cause = first.unexchanged.get(apart[0]) or _other_rates(first, log, rank, step)
                weights = f"the weights of ranks 0 and {rank} drift apart {when}: {some(apart, 2)}"
                return f"{weights}; {cause}" if cause else weights
    return ""


def _other_rates(first: RankLog, log: RankLog, rank: int, until: int | None) -> str:
    ours = theirs = ("", "")
    for step in sorted({*first.rates, *log.rates}):
        ours, theirs = first.rates.get(step, ours), log.rates.get(step, theirs)
        if ours[0] != theirs[0] and step <= (until or step):
            rates = f"{ours[0]} on rank 0 and {theirs[0]} on rank {rank}"
            return f"the learning rates differ in step {step}, {rates}, at {ours[1]}"
    return ""


def _other_state(logs: Logs) -> str:
    for rank, log in enumerate(logs):
        if apart := _apart(logs[0].first_state, log.first_state):
            return f"ranks 0 and {rank} start with other values in {some(apart, 2)}"
    return ""


def _summary(logs: Logs) -> str:
    steps = " + ".join(str(log.steps) for log in logs)
    rows = " + ".join(str(sum(log.rows)) for log in logs)
    if len({log.steps for log in logs}) == 1:
        steps = f"{count(logs[0].steps, 'step')}{' each' * (len(logs) > 1)}"
    else:
        steps += " steps"
    return f"{count(len(logs), 'rank')} took {steps}, on {rows} rows"


def _shared_gpus(logs: Logs) -> Iterator[str]:
    for gpu, ranks in owners_of_shared(log.gpus for log in logs).items():
        yield f"{named(ranks)} use the same GPU, {gpu}, which NCCL refuses"


def _apart(ours: dict[str, Digest], theirs: dict[str, Digest]) -> list[str]:
    return [name for name in ours if not _same(ours[name], theirs.get(name, ours[name]))]


def _same(one: Digest, other: Digest) -> bool:
    if not math.isfinite(one[1]) and not math.isfinite(other[1]):
        return True
    return math.dist(one, other) <= _ROUNDING * one[1]
