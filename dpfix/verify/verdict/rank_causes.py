"""Says why ranks differ from the original, where their logs and recordings show it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from dpfix.verify.protocol import Report
from dpfix.verify.rank_faults import padded_evaluation, shared_out
from dpfix.verify.rank_logs import ModelInput, RankLog
from dpfix.verify.records import AUGMENTATION
from dpfix.verify.verdict.compare import Difference
from dpfix.verify.verdict.strategy import Pair
from dpfix.verify.verdict.tolerances import TOLERANCE

HASH_SEED = (
    "each rank has its own hash seed, and so its own order for a set of strings, as when it "
    "numbers classes or words; sort the set"
)


def shared_noise(split: Report) -> str:
    augmented = {AUGMENTATION + each.dataset for each in shared_out(split.logs, trained=True)}
    for (one, ours), (other, theirs) in combinations(enumerate(split.recordings), 2):
        for draw, states in ours.draws.own_noise.items():
            is_for_own_samples = draw in augmented or not draw.startswith(AUGMENTATION)
            if is_for_own_samples and set(states) & set(theirs.draws.own_noise.get(draw, ())):
                advice = "seed each rank differently once the data and the model are built"
                return f"ranks {one} and {other} draw the same noise, in {draw}; {advice}"
    return ""


def uncontrolled_draw(pair: Pair) -> str:
    return next(filter(None, (rank.draws.uncontrolled for rank in pair.split.recordings)), "")


def uncontrolled_evaluation(pair: Pair) -> str:
    own = pair.split.recording.draws.shapes
    for site, shapes in pair.whole.recording.draws.shapes.items():
        is_noise = not site.with_gradients and all(shapes) and "torch/utils/data" not in site.file
        if is_noise and 0 < len(own.get(site, ())) < len(shapes):
            return f"each rank draws its own noise as it evaluates: {site.text}"
    return ""


def sharded_evaluation(logs: Sequence[RankLog]) -> str:
    """Guess that a difference in results comes from a sharded or padded evaluation."""
    if padding := padded_evaluation(logs):
        return f"if this comes from an evaluation: {padding}"
    if sharded := shared_out(logs, trained=False):
        return (
            f"if this comes from an evaluation: each rank has one shard, at {sharded[0].location}"
        )
    return ""


def other_batch_size(pair: Pair, difference: Difference) -> Difference | None:
    whole, parts = _inputs(pair, difference.step)
    if not whole:
        return None
    rows, total = [len(part.samples) for part in parts], len(whole.samples)
    if sum(rows) == total or len({part.samples for part in parts}) == 1:
        return None
    cause = (
        f"the ranks give {whole.model} {' + '.join(map(str, rows))} rows, and the original {total}"
    )
    if set(rows) == {total}:
        grown = "doubled" if len(rows) == 2 else f"grown {len(rows)} times"
        cause = f"the whole batch has {grown}: {cause}; divide the batch size among the ranks"
    loaders = shared_out(pair.split.logs, trained=True)
    return replace(difference, location=loaders[0].location if loaders else "", cause=cause)


def with_cause(pair: Pair, difference: Difference) -> Difference:
    whole, parts = _inputs(pair, difference.step)
    joined = sorted(sample for part in parts for sample in part.samples)
    if whole and len(joined) == len(whole.samples):
        if not all(map(_is_close, joined, sorted(whole.samples))):
            cause = f"the ranks give {whole.model} other inputs than the original does"
            return replace(difference, cause=cause)
    if difference.kind == "loss":
        loss = pair.comparison.losses[difference.step - 1]
        if _is_close(loss.whole, loss.split * len(pair.split.ranks)):
            cause = "the ranks' losses add up to the original's, but gradients are averaged"
            return replace(difference, cause=cause)
    if difference.kind == "gradient":
        return _for_gradients(pair, difference)
    return difference


def _for_gradients(pair: Pair, difference: Difference) -> Difference:
    old, new = (run.recording.steps[difference.step - 1] for run in (pair.whole, pair.split))
    whole, own = (math.hypot(*(g.size for g in s.gradients.values() if g)) for s in (old, new))
    ranks, cause = len(pair.split.ranks), difference.cause
    if _is_close(1, own * ranks / (whole or math.nan)):
        cause = (
            f"the gradients are 1/{ranks} of the original's, as when each rank takes the whole "
            "loss of rows that were gathered without their gradients"
        )
    return replace(difference, location=new.location, cause=cause)


def _inputs(pair: Pair, step: int) -> tuple[ModelInput | None, list[ModelInput]]:
    """Return the inputs of the step's first call, if the original and all ranks make it."""
    whole, *found = (_first_input(log, step) for log in (*pair.whole.logs, *pair.split.logs))
    parts = [part for part in found if part and whole and part.model == whole.model]
    return (whole, parts) if len(parts) == len(found) else (None, [])


def _first_input(log: RankLog, step: int) -> ModelInput | None:
    """Return a step's first call. The backward pass logs calls, so it is logged last."""
    return next((fed for fed in reversed(log.inputs) if fed.step == step), None)


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
