"""Checks that the ranks build the same data, and between them train on each sample once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

from dpfix.verify.rank_logs import LoaderPass, RankLog
from dpfix.verify.wording import count

_TOO_MANY_FOR_CHANCE = 6
_SURELY_NO_REPLACEMENT = 14
"""Drawn with replacement from m samples, sqrt(14 m) all differ once in a thousand tries."""


def sample_faults(logs: Sequence[RankLog], original: RankLog | None) -> list[str]:
    """Return at most one fault in the ranks' samples, as the first explains the rest."""
    found = (
        *_in_loaders(logs, original),
        *(_never_reshuffled(logs[0], original) if original else ()),
        *_trained_on_validation(logs),
        *(_repeated_rows(logs, original) if original else ()),
    )
    return list(found[:1])


def padded_evaluation(logs: Sequence[RankLog]) -> str:
    """Describe the padding of an evaluation's shards. The script may drop the copies again."""
    for passes in zip(*(_passes(log, trained=False) for log in logs)):
        if all(each.is_sharded for each in passes) and (padding := _padding(passes)):
            return padding
    return ""


def shared_out(logs: Sequence[RankLog], *, trained: bool) -> list[LoaderPass]:
    """Return rank 0's passes in which the other ranks load other samples."""
    aligned = zip(*(_passes(log, trained=trained) for log in logs))
    return [first for first, *rest in aligned if any(p.indexes != first.indexes for p in rest)]


def _passes(log: RankLog, *, trained: bool) -> list[LoaderPass]:
    return [each for each in log.passes if each.is_trained_on == trained]


def _in_loaders(logs: Sequence[RankLog], original: RankLog | None) -> Iterator[str]:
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


def _trained_on_validation(logs: Sequence[RankLog]) -> Iterator[str]:
    """Find ranks that train on another's held-out samples, unless each evaluates its own."""
    trained = [{sample for fed in log.inputs for sample in fed.samples} for log in logs]
    if any(own & log.evaluated for own, log in zip(trained, logs)):
        return
    for one, other in permutations(range(len(logs)), 2):
        held_out = logs[other].evaluated
        if len(seen := trained[one] & held_out) >= max(2, len(held_out) / 10):
            yield f"rank {one} trains on {len(seen)} samples that rank {other} keeps for evaluation"


def _repeated_rows(logs: Sequence[RankLog], original: RankLog) -> Iterator[str]:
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
