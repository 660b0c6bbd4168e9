"""Records the original on one GPU and the patched code as N ranks, and looks into the result."""

import math
from dataclasses import replace
from statistics import fmean
from tempfile import mkdtemp

from dpfix.verify.protocol import Job, Recipe, Reference, Report, Steadying
from dpfix.verify.rank_logs import Fed, RankLog
from dpfix.verify.records import CallRecord, Operation, Recording
from dpfix.verify.verdict.compare import Comparison, Difference, compare
from dpfix.verify.verdict.gaps import TOLERANCE
from dpfix.verify.verdict.pairs import BatchNormGap, Launch, may_need_autocast
from dpfix.verify.verdict.parting import first_mixing, first_parting
from dpfix.verify.verdict.rank_merging import compare_ranks
from dpfix.verify.verdict.steadying import batch_norms


class RankPair:
    """`whole` is the reference's run, and `split` that of the ranks."""

    def __init__(self, launch: Launch, reference: Job, subject: Job) -> None:
        self._launch = launch
        self._reference_job = replace(reference, role="record-whole", gpu_kind="virtual-cpu")
        self._subject_job = replace(subject, role="record-split", gpu_kind="virtual-cpu")
        self._record(Steadying())
        if self.comparison.differences and (learnt := self._learnt()) != self._recipe.steadying:
            self._record(learnt)
        if self.comparison.differences and any(rank.draws.were_cut for rank in self.ranks):
            self._try_interleaved_rows()

    @property
    def ranks(self) -> list[Recording]:
        return [report.recording for report in self.split.ranks]

    def locate(self, difference: Difference) -> Difference | None:
        """Runs both again up to the difference, traced. None if the reference does not repeat."""
        whole = self._traced_reference(difference.step)
        if whole is None:
            return None
        difference = replace(difference, cause=self._cause(difference))
        if difference.kind != "loss":
            return difference
        parting = first_parting(whole, self._traced_ranks(difference.step))
        return _at(parting, difference) if parting else difference

    def hidden_mixing(self) -> Difference | None:
        """A gap in the loss that is within the tolerance counts if rows are mixed in a model."""
        faint = self.comparison.faint
        if faint is None or (whole := self._traced_reference(faint.step)) is None:
            return None
        mixing = first_mixing(whole, self._traced_ranks(faint.step))
        if mixing is None or mixing.elements == 1:
            return None  # A mean over unequal shares differs too, and is then weighted.
        cause = "this combines samples, and each rank has only its own"
        return replace(_at(mixing, faint), cause=cause)

    def batch_norm_gap(self) -> BatchNormGap | None:
        """How far each rank's own statistics move the first step that uses batch norm."""
        frozen, losses = self.ranks[0], self.comparison.losses
        step = next((call.step for call in frozen.calls if call.batch_norms and call.trained), None)
        if not (layers := batch_norms(frozen)):
            return None
        step = min(step or 1, len(losses))
        unfrozen = self._recipe.steadying.free_batch_norms | layers
        steadying = replace(self._recipe.steadying, free_batch_norms=unfrozen)
        free = self._follow(
            replace(self._recipe, steadying=steadying), "measuring batch norm", step
        )
        if not free.ranks or any(len(rank.recording.steps) < step for rank in free.ranks):
            return BatchNormGap(sorted(layers), "loss", math.nan)
        whole = losses[step - 1].split
        split = fmean(rank.recording.steps[step - 1].loss for rank in free.ranks)
        share = abs(split - whole) / max(abs(whole), abs(split), 1e-12)
        return BatchNormGap(sorted(layers), "loss", share, (whole, split))

    def _record(self, steadying: Steadying) -> None:
        self._recipe = Recipe(self._new_folder(), steadying)
        self.whole = self._lead(self._recipe, "on one GPU")
        self.split, self.comparison = Report("untested"), Comparison()
        if may_need_autocast(self.whole, steadying):
            self._record(replace(steadying, autocast=True))
        elif self.whole.recording.steps:
            self.split, self.comparison = self._compared(self._recipe)

    def _compared(self, recipe: Recipe) -> tuple[Report, Comparison]:
        # A script may fail at its end once its weights are held still, as in a test of accuracy.
        steps = None if self.whole.status == "passed" else len(self.whole.recording.steps) - 1
        split = self._follow(recipe, "shared among the ranks", steps)
        ranks = [report.recording for report in split.ranks]
        return split, compare_ranks(self.whole.recording, ranks) if ranks else Comparison()

    def _learnt(self) -> Steadying:
        per_sample = frozenset(
            site
            for site, shapes in self.whole.recording.draws.shapes.items()
            if all(0 < len(rank.draws.shapes.get(site, ())) < len(shapes) for rank in self.ranks)
        )
        # SyncBatchNorm calls torch's batch norm only when it is on a single GPU.
        synced = frozenset(batch_norms(self.whole.recording) - batch_norms(self.ranks[0]))
        return replace(self._recipe.steadying, sites_per_sample=per_sample, free_batch_norms=synced)

    def _try_interleaved_rows(self) -> None:
        recipe = replace(self._recipe, steadying=replace(self._recipe.steadying, interleaved=True))
        split, comparison = self._compared(recipe)
        old, new = self.comparison.first, comparison.first
        if split.ranks and old and (new is None or new.step > old.step):
            self._recipe, self.split, self.comparison = recipe, split, comparison

    def _traced_reference(self, step: int) -> CallRecord | None:
        """The step, as if it were one call. None if the reference does not repeat."""
        recipe = replace(self._recipe, folder=self._new_folder(), traced_step=step)
        whole = self._lead(recipe, "finding the difference", step).recording
        if compare(self.whole.recording, whole).differences:
            return None
        return CallRecord("", step, 0, trace={0: whole.trace})

    def _traced_ranks(self, step: int) -> CallRecord:
        recipe = replace(self._recipe, traced_step=step)
        ranks = self._follow(recipe, "finding the difference", step).ranks
        split = {number: rank.recording.trace for number, rank in enumerate(ranks)}
        return CallRecord("", step, 0, trace=split)

    def _cause(self, difference: Difference) -> str:
        step = difference.step
        whole, *parts = (_first_fed(log, step) for log in (*self.whole.logs, *self.split.logs))
        shares = [part.samples for part in parts if part and whole and part.model == whole.model]
        if whole and len(shares) == len(parts):
            rows, total = [len(share) for share in shares], len(whole.samples)
            if sum(rows) != total and set(rows) != {total}:
                given = " + ".join(map(str, rows))
                return f"the ranks give {whole.model} {given} rows, and the original {total}"
            joined = sorted(sample for share in shares for sample in share)
            if sum(rows) == total and not all(map(_is_close, joined, sorted(whole.samples))):
                return f"the ranks give {whole.model} other inputs than the original does"
        if difference.kind == "loss":
            loss = self.comparison.losses[step - 1]
            if _is_close(loss.whole, loss.split * len(parts)):
                return "the ranks' losses add up to the original's, but gradients are averaged"
        return difference.cause

    def _lead(self, recipe: Recipe, title: str, steps: int | None = None) -> Report:
        job = self._reference_job
        return self._launch(replace(job, recipe=recipe, title=title, steps=steps or job.steps))

    def _follow(self, recipe: Recipe, title: str, steps: int | None = None) -> Report:
        whole, job = self.whole.recording, self._subject_job
        models = frozenset(call.model.partition("#")[0] for call in whole.calls)
        recipe = replace(recipe, reference=Reference(whole.parameters, {}, models, whole.draws))
        return self._launch(replace(job, recipe=recipe, title=title, steps=steps or job.steps))

    def _new_folder(self) -> str:
        return mkdtemp(dir=self._subject_job.workspace)


def _at(operation: Operation, difference: Difference) -> Difference:
    layer = f"{operation.layer} ({operation.name})" if operation.layer else operation.name
    return replace(difference, layer=layer, location=operation.location)


def _first_fed(log: RankLog, step: int) -> Fed | None:
    """Calls are logged as the backward pass reaches them, so the first comes last."""
    return next((fed for fed in reversed(log.fed) if fed.step == step), None)


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
