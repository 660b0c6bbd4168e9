"""Learns from one pair of recordings how the next should control its draws and its batch norm.

A run cannot tell which dim of a draw is the batch. Two runs can: it is the one whose size differs.
"""

from collections.abc import Iterator
from dataclasses import replace

from dpfix.verify.protocol import Controls
from dpfix.verify.records import DrawSummary, Recording


def learn(controls: Controls, whole: Recording, split: Recording) -> Controls:
    dims: dict[str, frozenset[int]] = {}
    per_sample = set(controls.drawn_per_sample)
    for kind, old, new in _paired_draws(whole, split):
        if old.count != new.count:
            per_sample.add(kind)
        if old.rigid_at is None and (differing := _differing_dims(old, new)):
            dims[kind] = dims.get(kind, controls.batch_dims.get(kind, frozenset())) | differing
    guessed = {call.dim for call in split.calls}
    dims = {kind: found for kind, found in dims.items() if found != guessed}
    # Synchronized batch norm, for one, calls torch's only when it is on a single GPU.
    unused = batch_norms(whole) - batch_norms(split) if split.calls else set()
    return replace(
        controls,
        batch_dims={**controls.batch_dims, **dims},
        drawn_per_sample=frozenset(per_sample),
        free_batch_norms=controls.free_batch_norms | unused,
    )


def rigid_draw(whole: Recording, split: Recording) -> str | None:
    """Find the line of a draw over the batch that cannot be made independent of the split."""
    for kind, old, new in _paired_draws(whole, split):
        if new.rigid_at is not None and _differing_dims(old, new):
            return f"{kind.partition('/')[0]}{new.rigid_at and ' at '}{new.rigid_at}"
    return None


def drawn_for_each_row(whole: Recording, split: Recording) -> frozenset[str]:
    """Return the kinds of draw that always have the batch as one dim, apart from dropout."""
    kinds, irregular = set(), set()
    for kind, old, new in _paired_draws(whole, split):
        dims = _differing_dims(old, new)
        if dims and not kind.startswith("dropout/"):
            kinds.add(kind)
        if any(old.sizes[dim] & new.sizes[dim] for dim in dims) or old.count != new.count:
            irregular.add(kind)
    return frozenset(kinds - irregular)


def batch_norms(recording: Recording) -> set[str]:
    return {layer for call in recording.calls for layer in call.batch_norms}


def instance_norms(recording: Recording) -> list[str]:
    return sorted({layer for call in recording.calls for layer in call.instance_norms})


def _differing_dims(old: DrawSummary, new: DrawSummary) -> frozenset[int]:
    return frozenset(dim for dim, sizes in old.sizes.items() if sizes != new.sizes[dim])


def _paired_draws(
    whole: Recording, split: Recording
) -> Iterator[tuple[str, DrawSummary, DrawSummary]]:
    for old, new in zip(whole.calls, split.calls, strict=False):
        for summaries in new.draws.values():
            for kind, summary in summaries.items():
                if kind in old.draws[0]:
                    yield kind, old.draws[0][kind], summary
