"""Decides whether N ranks of the patched code train as the original does on one GPU."""

import math
from collections import Counter
from dataclasses import replace
from typing import NoReturn

from dpfix.verify import rank_logs
from dpfix.verify.patching import Patcher
from dpfix.verify.protocol import Job, Report
from dpfix.verify.usage import Usage, count
from dpfix.verify.verdict.pairs import Launch
from dpfix.verify.verdict.rank_pair import RankPair
from dpfix.verify.verdict.trip import Files, StopError, Trip, require_tested

_STEPS_AFTER_HARDWARE = 10
"""The numbers are computed on the CPU, where a run that suits real GPUs would take too long."""
_SPARE_STEPS = 20
_NAMES_ANOTHER_GPU = ("invalid device ordinal", "invalid device id")


class RankTrip(Trip):
    def __init__(self, job: Job, launch: Launch, patcher: Patcher, revision: Files | None) -> None:
        super().__init__(replace(job, by_step=True, torchrun=True), launch, patcher, revision)
        self._patcher = patcher
        self.verdict.of_ranks = True

    def _run(self) -> None:
        self._extend_patch([])
        if self._patcher.refusal:
            raise StopError("untested", self._patcher.refusal)
        original, before = self._try_original()
        after = self._try_ranks(before)
        steps = after.logs[0].steps
        limit = self.patched.steps
        if after.gpu_kind != "virtual-cpu":
            limit = min(steps, _STEPS_AFTER_HARDWARE)
        # With the weights held still, a wait for a low loss is endless.
        most = limit or 2 * max(steps, before.logs[0].steps if before.logs else 0) + _SPARE_STEPS
        pair = RankPair(
            self.launch, replace(original, steps=most), replace(self.patched, steps=most)
        )
        if not pair.whole.recording.steps:
            cause = pair.whole.error or "it runs no backward pass"
            raise StopError("untested", f"the original gave no numbers to compare: {cause}")
        if not pair.ranks:
            stopped = f"stopped while its numbers were recorded: {pair.split.error}"
            raise StopError("untested", f"{self.subject} {stopped}")
        self._require_sharing(pair, after)
        self._judge(pair)
        self._require_complete(pair, min(steps, most))
        self.verdict.batch_norm = pair.batch_norm_gap()
        draws = [rank.draws for rank in pair.ranks]
        self.verdict.draws_random_numbers = any(d.in_training or d.were_cut for d in draws)
        if after.stopped or most < steps:
            unseen = "and an epoch's last batch may split unevenly"
            self.verdict.notes.append(f"steps after the first {most} were not compared, {unseen}")

    def _try_original(self) -> tuple[Job, Report]:
        job = replace(self.unpatched, torchrun=False, gpus=1, patched=self.revision)
        before = self.launch(replace(job, title="the original"))
        if any(sign in before.error.lower() for sign in _NAMES_ANOTHER_GPU):
            job = replace(job, gpus=self.unpatched.gpus)  # Its batches stay whole all the same.
            before = self.launch(replace(job, title="the original"))
        before.usage = _usage(before)
        self.verdict.before = before
        require_tested(before)
        if "the script needs torchrun" in before.traceback:
            advice = "name a revision from before its migration with --against"
            raise StopError("untested", f"the original does not run without torchrun; {advice}")
        return job, before

    def _try_ranks(self, before: Report) -> Report:
        """With no hand on their random numbers or their weights."""
        self._extend_patch(before.imported)
        after = self.verdict.after = self._run_patched()
        after.usage = _usage(after) if after.ranks else Usage()
        self.verdict.warnings = after.warnings + rank_logs.warnings(after.logs)
        if after.traceback and before.status == "passed":
            after.status = "failed"  # Even for a missing file: another rank may not have made it.
        require_tested(after)
        if after.status == "failed":
            if before.error and after.error.startswith(before.error):
                raise StopError("untested", f"the original fails on one GPU too: {before.error}")
            raise StopError("failed", f"{self.subject} fails")
        if not any(log.steps for log in after.logs):
            if before.logs[0].steps:
                self._fail_with(["takes no step"])
            raise StopError("untested", "the script runs no backward pass")
        if not any(log.has_group for log in after.logs) and not self.revision:
            cause = "dpfix finds no training in it to migrate, and it joins no process group"
            raise StopError("untested", f"it is not migrated: {cause}")
        # Only the recording can tell whether equal inputs are a fault.
        if faults := rank_logs.faults(after.logs, rank_logs.fed_alike(after.logs)):
            self._fail_with(faults)
        return after

    def _require_sharing(self, pair: RankPair, after: Report) -> None:
        """Ranks that each train on the whole batch would match the original exactly."""
        losses = {tuple(step.loss for step in rank.steps) for rank in pair.ranks}
        inputs = {tuple(fed.digest for fed in log.fed) for log in pair.split.logs}
        if len(losses) == len(inputs) == 1:
            after.usage.split_calls = 0
            if set(after.usage.shares) == {(1,) * len(pair.ranks)}:
                raise StopError(
                    "untested", "a batch of one sample cannot be shared; use a larger one"
                )
            self._fail_with(["the ranks see the same data: each trains on the whole batch"])
        if faults := rank_logs.faults(after.logs, rank_logs.fed_alike(pair.split.logs)):
            self._fail_with(faults)

    def _fail_with(self, faults: list[str]) -> NoReturn:
        self.verdict.warnings += faults[1:]
        raise StopError("failed", f"{self.subject} runs, but {faults[0]}")

    def _judge(self, pair: RankPair) -> None:
        if first := pair.comparison.first:
            unsteady = (rank.draws.unsteady for rank in pair.ranks)
            if cause := next(filter(None, unsteady), ""):
                raise StopError("untested", f"the numbers differ, as they must, since {cause}")
            if (located := pair.locate(first)) is None:
                raise StopError(
                    "untested", "the original's numbers change from run to run; seed it"
                )
        else:
            located = pair.hidden_mixing()
        self.verdict.comparison = pair.comparison
        if located:
            pair.comparison.add(located)
            self._fail(located)

    def _require_complete(self, pair: RankPair, steps_of_its_own: int) -> None:
        whole, losses = pair.whole, pair.comparison.losses
        expected = len(whole.recording.steps)
        if whole.status != "passed":
            if expected < steps_of_its_own or not losses:
                ending = f"after {count(expected, 'step')}: {whole.error}"
                raise StopError("untested", f"on one GPU, the original stopped {ending}")
        elif odd := [rank for rank in pair.split.ranks if len(rank.recording.steps) != expected]:
            taken = f"{'at least ' * odd[0].stopped}{count(len(odd[0].recording.steps), 'step')}"
            original = f"{'at least ' * whole.stopped}{expected}"
            self._fail_with([f"takes {taken} where the original takes {original}"])
        called = set.intersection(*({call.key for call in rank.calls} for rank in pair.ranks))
        for call in whole.recording.calls:
            if call.trained and call.changed and call.step < expected and call.key not in called:
                lost = f"{call.model} keeps state, and the ranks do not call it in step {call.step}"
                raise StopError("untested", f"{lost}, so that could not be compared")
        if not math.isfinite(last := losses[-1].whole):
            raise StopError("untested", f"the loss is {last} on one GPU too")


def _usage(report: Report) -> Usage:
    """Of the calls that were trained on."""
    shares = Counter(zip(*(log.rows for log in report.logs), strict=False))
    calls = shares.total()
    return Usage(calls, calls if report.ranks else 0, shares)
