"""Finds, in the ranks' logs, where they do not work together, and says so in a sentence each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import permutations

from dpfix.verify.rank_logs import Digest, LoaderPass, RankLog
from dpfix.verify.wording import count, named, some

_ROUNDING = 1e-6

Logs = Sequence[RankLog]
_TOO_MANY_FOR_CHANCE = 6
_SURELY_NO_REPLACEMENT = 14
"""Drawn with replacement from m samples, sqrt(14 m) all differ once in a thousand tries."""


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
    found += [drift(logs), _other_state(logs), *_sample_faults(logs, original)]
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


def _sample_faults(logs: Logs, original: RankLog | None) -> list[str]:
    """Return at most one fault in the ranks' samples, as the first explains the rest."""
    found = (
        *_in_loaders(logs, original),
        *(_never_reshuffled(logs[0], original) if original else ()),
        *_trained_on_validation(logs),
        *(_repeated_rows(logs, original) if original else ()),
    )
    return list(found[:1])


def padded_evaluation(logs: Logs) -> str:
    """Describe the padding of an evaluation's shards. The script may drop the copies again."""
    for passes in zip(*(_passes(log, trained=False) for log in logs)):
        if all(each.is_sharded for each in passes) and (padding := _padding(passes)):
            return padding
    return ""


def shared_out(logs: Logs, *, trained: bool) -> list[LoaderPass]:
    """Return rank 0's passes in which the other ranks load other samples."""
    aligned = zip(*(_passes(log, trained=trained) for log in logs))
    return [first for first, *rest in aligned if any(p.indexes != first.indexes for p in rest)]


def _passes(log: RankLog, *, trained: bool) -> list[LoaderPass]:
    return [each for each in log.passes if each.is_trained_on == trained]


def _in_loaders(logs: Logs, original: RankLog | None) -> Iterator[str]:
    alone = _passes(original, trained=True) if original else []
    for number, passes in enumerate(zip(*(_passes(log, trained=True) for log in logs))):
        first = passes[0]
        is_sharded = all(each.is_sharded for each in passes)
        whole = alone[number] if number < len(alone) else None
        is_the_originals = whole and all(
            (each.dataset, each.size) == (whole.dataset, whole.size) for each in passes
        )
        # Otherwise each rank's shard may be a dataset of its own.
        for rank, other in enumerate(passes if is_sharded or is_the_originals else ()):
            for name, digest in first.contents.items():
                if other.contents.get(name, digest) != digest:
                    yield f"ranks 0 and {rank} build other data: {first.dataset}.{name} differs"
        is_once_each = whole and whole.is_complete and not _repeats([whole])
        is_shared_out = any(each.indexes != first.indexes for each in passes)
        if (is_sharded or (is_once_each and is_the_originals)) and is_shared_out:
            if repeats := _repeats(passes):
                yield _padding(passes) or (
                    f"the ranks' shards overlap: {count(repeats, 'sample')} of {first.dataset} "
                    f"would be trained on again in one epoch, at {first.location}"
                )


def _never_reshuffled(log: RankLog, original: RankLog) -> Iterator[str]:
    def repeats_its_order(first: LoaderPass, second: LoaderPass) -> bool:
        return all(one == other for one, other in zip(first.indexes, second.indexes))

    ours, theirs = (_passes(each, trained=True)[:2] for each in (log, original))
    if len(ours) == len(theirs) == 2 and ours[0].location == ours[1].location:
        is_long = len(ours[1].indexes) >= _TOO_MANY_FOR_CHANCE
        if is_long and repeats_its_order(*ours) and not repeats_its_order(*theirs):
            yield (
                f"every epoch has the same batches, at {ours[1].location}, where one GPU shuffles "
                "anew; call the sampler's set_epoch"
            )


def _repeats(passes: Sequence[LoaderPass]) -> int:
    indexes = [index for each in passes for index in each.indexes]
    return len(indexes) - len(set(indexes))


def _padding(passes: Sequence[LoaderPass]) -> str:
    first, extra = passes[0], sum(len(each.indexes) for each in passes) - passes[0].size
    if not 0 < extra == _repeats(passes) < len(passes):
        return ""
    return (
        f"the shards are padded: {count(extra, 'sample')} of the {first.size} in {first.dataset} "
        f"would count twice in each pass, at {first.location}"
    )


def _trained_on_validation(logs: Logs) -> Iterator[str]:
    """Find ranks that train on another's held-out samples, unless each evaluates its own."""
    trained = [{sample for fed in log.inputs for sample in fed.samples} for log in logs]
    if any(own & log.evaluated for own, log in zip(trained, logs)):
        return
    for one, other in permutations(range(len(logs)), 2):
        held_out = logs[other].evaluated
        if len(seen := trained[one] & held_out) >= max(2, len(held_out) / 10):
            yield f"rank {one} trains on {len(seen)} samples that rank {other} keeps for evaluation"


def _repeated_rows(logs: Logs, original: RankLog) -> Iterator[str]:
    """Find ranks that repeat rows sooner than the original, where no loader indexes them."""
    ranks = [_rows_by_step(log) for log in logs]
    for model, steps in _rows_by_step(original).items():
        seen: set[float] = set()
        epoch = []
        for step, rows in steps.items():
            if len(set(rows) - seen) < len(rows):
                break
            seen.update(rows)
            epoch.append(step)
        distinct = len({row for rows in steps.values() for row in rows})
        own = [rank[model] for rank in ranks]
        shares = [{row for step in epoch for row in rows.get(step, ())} for rows in own]
        repeats = sum(map(len, shares)) - len(set().union(*shares))
        is_shared_out = any(share != shares[0] for share in shares)
        is_sure = len(seen) ** 2 > _SURELY_NO_REPLACEMENT * distinct
        if is_sure and is_shared_out and sum(map(len, shares)) <= len(seen):
            if repeats >= max(3, len(seen) / 8):
                yield (
                    f"the ranks' shards overlap: in {count(len(epoch), 'step')}, {model} gets "
                    f"{repeats} samples on more than one rank, and on one GPU it gets none twice"
                )


def _rows_by_step(log: RankLog) -> dict[str, dict[int, tuple[float, ...]]]:
    found: dict[str, dict[int, tuple[float, ...]]] = defaultdict(dict)
    for fed in log.inputs:
        found[fed.model][fed.step] = fed.samples
    return found
