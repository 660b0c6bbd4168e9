"""Verifies DistributedDataParallel: one process, or rank, for each GPU."""

from collections import Counter
from dataclasses import replace

from dpfix.verify import rank_faults
from dpfix.verify.patching import Patcher
from dpfix.verify.protocol import Controls, Recipe, Reference, Report
from dpfix.verify.records import CallRecord, Operation, Recording
from dpfix.verify.usage import Usage
from dpfix.verify.verdict import rank_causes
from dpfix.verify.verdict.compare import Comparison, Difference
from dpfix.verify.verdict.controls import batch_norms
from dpfix.verify.verdict.divergence import first_mixing
from dpfix.verify.verdict.program import Program, StopError
from dpfix.verify.verdict.rank_merging import compare_ranks
from dpfix.verify.verdict.strategy import SPARE_STEPS, STEPS_AFTER_HARDWARE, Pair, Strategy
from dpfix.verify.wording import count, some

_NAMES_ANOTHER_GPU = ("invalid device ordinal", "invalid device id")
_MOST_WORK = 0.8
UNDIVIDED = "the work is not divided"


class Ranks(Strategy):
    def __init__(self, program: Program, patcher: Patcher) -> None:
        super().__init__(program)
        self._patcher = patcher
        program.patched = replace(program.patched, by_step=True, torchrun=True)
        self._original = replace(
            program.patched, torchrun=False, gpus=1, patched=program.revision, title="the original"
        )
        self._most_steps = 0
        self.verdict.of_ranks = True

    def try_original(self) -> Report:
        if self._patcher.refusal:
            raise StopError("untested", self._patcher.refusal)
        before = self.program.launch(self._original)
        if any(sign in before.error.lower() for sign in _NAMES_ANOTHER_GPU):
            # Its batches stay whole all the same.
            self._original = replace(self._original, gpus=self.program.patched.gpus)
            before = self.program.launch(self._original)
        elif before.status == "failed" and not (self._patcher.migrates or before.starts_ranks):
            as_one_rank = replace(self._original, torchrun=True)
            ranked = self.program.launch(as_one_rank)
            if ranked.status == "passed" or "the script needs torchrun" in before.traceback:
                self._original, before = as_one_rank, ranked
                self.verdict.notes.append(
                    "it starts only under torchrun, so the original is one rank"
                )
        if len(before.ranks) > 1:
            advice = "name a revision that trains on one with --against"
            raise StopError("untested", f"the original always starts several ranks; {advice}")
        before.usage = _usage(before)
        return before

    def try_patched(self, before: Report) -> Report:
        if self._patcher.migrates:  # Its helper would restart each rank, to give it this one.
            seed = self.program.patched.hash_seed or "0"
            self.program.patched = replace(self.program.patched, hash_seed=seed)
        after = before if before.starts_ranks else self.program.run_patched()
        if after.starts_ranks:
            self.program.patched = replace(self.program.patched, torchrun=False)
            after = self.program.run_patched()
        after.usage = _usage(after) if after.ranks else Usage()
        if after.traceback and before.status == "passed":
            after.status = "failed"  # Even for a missing file: another rank may not have made it.
        return after

    def check_trials(self, before: Report, after: Report) -> None:
        logs, original = after.logs, before.logs[0] if before.logs else None
        self.verdict.warnings += rank_faults.warnings(logs)
        # Only the recording can tell whether equal inputs are a fault.
        faults = rank_faults.faults(logs, rank_faults.same_inputs(logs), original) if logs else []
        if after.status == "failed":
            if before.error and after.error.startswith(before.error):
                raise StopError("untested", f"the original fails on one GPU too: {before.error}")
            self.verdict.warnings += faults
            raise StopError("failed", f"{self.program.name} fails")
        if not any(log.steps for log in logs):
            if original and original.steps:
                self.program.fail("takes no step")
            raise StopError("untested", "the script runs no backward pass")
        if not any(log.has_group for log in logs) and not self.program.revision:
            cause = "dpfix finds no training to migrate; --repair looks for it by running"
            raise StopError("untested", f"it is not migrated: {cause}")
        if len(logs) < 2:
            raise StopError("untested", "the script starts only one rank")
        if faults := faults or self._double_writes(after):
            self.program.fail(*faults)

    def _double_writes(self, after: Report) -> list[str]:
        seen = {name for log in after.logs for name in log.written}
        kept = after.results.left.keys() | {name for log in after.logs for name in log.saved}
        if fault := rank_faults.double_writes(after.logs, kept):
            return [fault]
        self.verdict.warnings += filter(None, [rank_faults.double_writes(after.logs, seen)])
        # Who wrote a file past Python shows only if each rank has files of its own.
        if not (unseen := kept - seen) or not self.program.patched.torchrun:
            return []
        apart = replace(self.program.patched, separate_files=True, title="seeing who writes what")
        run = self.program.launch(apart)
        written = run.results.left_by_rank
        if shared := rank_faults.owners_of_shared(names & unseen for names in written):
            return [rank_faults.same_files(shared, "write")]
        if run.status != "passed":
            doubt = f"it could not be seen that only one rank writes {some(sorted(unseen))}"
            self.verdict.warnings.append(f"{doubt}: with files of their own, the ranks stop")
        return []

    def record(self, before: Report, after: Report) -> list[Pair]:
        steps, limit = after.logs[0].steps, self.program.patched.steps
        if after.gpu_kind != "virtual-cpu":
            limit = min(steps, STEPS_AFTER_HARDWARE)
        most = limit or 2 * max(steps, before.logs[0].steps if before.logs else 0) + SPARE_STEPS
        self._most_steps = min(steps, most)
        log = after.logs[0]
        takes_turns = any(each.is_sharded and each.is_trained_on for each in log.passes)
        if log.hash_seed.isdigit():  # That spares each rank its restart.
            self.program.patched = replace(self.program.patched, hash_seed=log.hash_seed)
        controls = Controls(interleaved=takes_turns, frees_all_batch_norms=log.splits_calls)
        recipe = Recipe("", controls, steps=most)
        pair = Pair(self, self._original, self.program.patched, recipe)
        if not pair.whole.recording.steps:
            cause = pair.whole.error or "it runs no backward pass"
            raise StopError("untested", f"the original gave no numbers to compare: {cause}")
        if not pair.split.ranks:
            stopped = f"stopped while its numbers were recorded: {pair.split.error}"
            stopped += f", at {pair.split.location}" * bool(pair.split.location)
            raise StopError("untested", f"{self.program.name} {stopped}")
        pair = _with_the_better_row_order(pair)
        self._require_sharing(pair, after)
        return [pair]

    def _require_sharing(self, pair: Pair, after: Report) -> None:
        """Fail ranks that each train on the whole batch, which would match the original exactly."""
        ranks = pair.split.recordings
        losses = {tuple(step.loss for step in rank.steps) for rank in ranks}
        inputs = {tuple(fed.digest for fed in log.inputs) for log in pair.split.logs}
        if after.logs[0].splits_calls:
            self._require_divided_work(pair, after)
        elif len(losses) == len(inputs) == 1:
            after.usage.split_calls = 0
            _require_several_samples(after)
            self.program.fail("the ranks see the same data: each trains on the whole batch")
        if faults := rank_faults.faults(after.logs, rank_faults.same_inputs(pair.split.logs)):
            self.program.fail(*faults)
        if fault := rank_causes.shared_noise(pair.split):
            self.program.fail(fault)

    def _require_divided_work(self, pair: Pair, after: Report) -> None:
        # A layer's input may hold no samples, and a model may be divided only within.
        share = min(_share_of_work(pair, of_models=True), _share_of_work(pair, of_models=False))
        if share <= _MOST_WORK:
            self.verdict.notes.append(f"the busiest rank does {share:.0%} of one GPU's training")
        else:
            _require_several_samples(after)
            after.usage.split_calls = 0
            self.program.fail(f"{UNDIVIDED}: a rank does {share:.0%} of one GPU's training")

    def explain(self, pair: Pair, difference: Difference) -> Difference | None:
        if found := rank_causes.other_batch_size(pair, difference):
            return found
        if cause := rank_causes.uncontrolled_draw(pair):
            raise StopError("untested", f"the numbers differ, as they must, since {cause}")
        if self._depends_on_hash_seed(pair, difference.step):
            return replace(difference, location="", cause=rank_causes.HASH_SEED)
        located = pair.locate(difference)
        return located and rank_causes.with_cause(pair, located)

    def _depends_on_hash_seed(self, pair: Pair, step: int) -> bool:
        if self.program.patched.hash_seed:
            return False
        recipe = replace(pair.recipe, one_hash_seed=True, steps=step)
        alike = pair.with_new_subject_run(recipe, "finding the difference")
        ours, theirs = (
            [(s.loss, s.gradients) for rank in run.split.recordings for s in rank.steps[:step]]
            for run in (pair, alike)
        )
        return bool(alike.split.ranks) and ours != theirs and not alike.comparison.differences

    def check_length(self, pair: Pair, after: Report) -> bool:
        whole, ranks = pair.whole, pair.split.recordings
        expected = len(whole.recording.steps)
        if whole.status != "passed" and (expected < self._most_steps or not pair.comparison.losses):
            ending = f"after {count(expected, 'step')}: {whole.error}"
            raise StopError("untested", f"on one GPU, the original stopped {ending}")
        called = set.intersection(*({call.key for call in rank.calls} for rank in ranks))
        is_as_long = all(len(rank.steps) >= expected - 1 for rank in ranks)
        for call in whole.recording.calls if is_as_long else ():
            if call.trained and call.changed and call.step < expected and call.key not in called:
                lost = f"{call.model} keeps state, and the ranks do not call it in step {call.step}"
                raise StopError("untested", f"{lost}, so that could not be compared")
        return whole.status == "passed"

    def hidden_mixing(self, pair: Pair) -> Comparison | None:
        """Count a gap in the loss that is within the tolerance, if a model mixes rows."""

        def mixing(whole: CallRecord, split: CallRecord) -> Operation | None:
            found = first_mixing(whole, split)
            # A mean over unequal shares differs too, and is then weighted.
            return found if found and found.elements > 1 else None

        located = pair.locate(pair.comparison.faint, mixing) if pair.comparison.faint else None
        return pair.comparison.including(located) if located and located.layer else None

    def result_cause(self, pair: Pair) -> str:
        if cause := rank_causes.uncontrolled_draw(pair) or rank_causes.uncontrolled_evaluation(
            pair
        ):
            raise StopError("untested", f"the results differ, as they must, since {cause}")
        return rank_causes.sharded_evaluation(pair.split.logs)

    def finish(self, pair: Pair, after: Report) -> None:
        draws = [rank.draws for rank in pair.split.recordings]
        self.verdict.draws_random_numbers = any(d.in_training or d.were_cut for d in draws)
        if (scale := pair.comparison.loss_scale) != 1:
            scaled = f"each rank's loss is scaled by {scale:g}, and the gradients agree"
            self.verdict.notes.append(scaled)
        self.verdict.batch_norm = pair.batch_norm_gap()

    def compare(self, whole: Recording, split: Report) -> Comparison:
        return compare_ranks(whole, split.recordings) if split.ranks else Comparison()

    def reference(self, whole: Recording) -> Reference:
        models = frozenset(call.model.partition("#")[0] for call in whole.calls)
        return Reference(whole.parameters, {}, models, whole.draws)

    def learn(self, pair: Pair) -> Controls:
        whole, ranks, known = pair.whole.recording, pair.split.recordings, pair.recipe.controls
        per_sample = frozenset(
            site
            for site, shapes in whole.draws.shapes.items()
            if all(0 < len(rank.draws.shapes.get(site, ())) < len(shapes) for rank in ranks)
        )
        # SyncBatchNorm calls torch's batch norm only when it is on a single GPU.
        synced = known.free_batch_norms | (batch_norms(whole) - batch_norms(ranks[0]))
        return replace(
            known, sites_per_sample=known.sites_per_sample | per_sample, free_batch_norms=synced
        )

    def up_to(self, recipe: Recipe, split: Recording, step: int, call: int | None) -> Recipe:
        return replace(recipe, steps=step)

    def tracing(self, recipe: Recipe, difference: Difference) -> Recipe:
        return replace(recipe, traced_step=difference.step if difference.kind == "loss" else None)

    def trace_of(self, report: Report) -> CallRecord | None:
        """Return the traced step as if it were one call."""
        traces = {number: rank.trace for number, rank in enumerate(report.recordings)}
        return CallRecord("", 0, 0, trace=traces) if traces[0] else None


def _require_several_samples(after: Report) -> None:
    if set(after.usage.shares) == {(1,) * len(after.logs)}:
        raise StopError("untested", "a batch of one sample cannot be shared; use a larger one")


def _share_of_work(pair: Pair, *, of_models: bool) -> float:
    """Return the busiest rank's share of the work, in the steps that both sides took."""
    whole, ranks = pair.whole.logs[0].work, [log.work for log in pair.split.logs]
    steps = [key for key in whole if bool(key[0]) == of_models and key in ranks[0]]
    total = sum(whole[key] for key in steps)
    return max(sum(work[key] for key in steps) for work in ranks) / total if total else 1


def _with_the_better_row_order(pair: Pair) -> Pair:
    """Try the other way to share a draw's rows, blocks or every Nth, and keep the better."""
    old, controls = pair.comparison.first, pair.recipe.controls
    if not old or not any(rank.draws.were_cut for rank in pair.split.recordings):
        return pair
    other = replace(controls, interleaved=not controls.interleaved)
    tried = pair.with_new_subject_run(replace(pair.recipe, controls=other), "split over the GPUs")
    new = tried.comparison.first
    return tried if tried.split.ranks and (new is None or new.step > old.step) else pair


def _usage(report: Report) -> Usage:
    """Count the rows that each rank got in each training call."""
    shares = Counter(zip(*(log.rows for log in report.logs), strict=False))
    calls = shares.total()
    return Usage(calls, calls if len(report.ranks) > 1 else 0, shares)
