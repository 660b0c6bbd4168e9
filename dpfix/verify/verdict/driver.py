"""Runs code before and after its patch, and decides whether the user would get the same results."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from dpfix.transforms.diagnostic import Destination
from dpfix.verify.collecting import is_temporary
from dpfix.verify.launch import scratch_folder
from dpfix.verify.patching import Patcher, UnreadableError
from dpfix.verify.protocol import Job, Report
from dpfix.verify.results import MILESTONES, SAVE
from dpfix.verify.verdict.compare import Comparison, Difference
from dpfix.verify.verdict.controls import instance_norms
from dpfix.verify.verdict.divergence import MIXING
from dpfix.verify.verdict.program import Files, Launch, Patch, Program, StopError, require_tested
from dpfix.verify.verdict.ranks import Ranks
from dpfix.verify.verdict.replicas import Replicas
from dpfix.verify.verdict.results.comparison import ResultComparison, compare_results
from dpfix.verify.verdict.results.lines import Leeway
from dpfix.verify.verdict.strategy import Pair, Strategy
from dpfix.verify.verdict.tolerances import HALF_PRECISION_TOLERANCE, RESULT_TOLERANCE
from dpfix.verify.verdict.verdict import Verdict
from dpfix.verify.wording import count, some

_UNREPEATABLE = "the original's numbers change from run to run; seed it"


def verdict_for(
    to: Destination | None, job: Job, launch: Launch, patcher: Patcher, revision: Files | None
) -> Verdict:
    """Verify a script with the strategy for what it is migrated to."""
    if to is Destination.DDP:
        verdict = decide(job, launch, patcher, partial(Ranks, patcher=patcher), revision)
    else:
        replicas = partial(Replicas, adds_wrappers=to is not None)
        verdict = decide(job, launch, patcher, replicas, revision)
        if verdict.after and verdict.after.status == "passed" and not verdict.after.usage.calls:
            verdict.reason = patcher.refusal or verdict.reason
    verdict.findings = patcher.remaining
    return verdict


def decide(
    job: Job,
    launch: Launch,
    patch: Patch,
    strategy: Callable[[Program], Strategy],
    revision: Files | None = None,
) -> Verdict:
    with ExitStack() as stack:
        workspace = job.workspace or stack.enter_context(scratch_folder())
        program = Program(replace(job, workspace=workspace), launch, patch, revision)
        verdict = program.verdict
        try:
            _Verification(program, strategy(program)).run()
        except StopError as stop:
            verdict.status, verdict.reason = stop.status, stop.reason
        except UnreadableError as error:
            verdict.reason = str(error)
        else:
            verdict.status, verdict.reason = "passed", verdict.passing_reason(program.name)
    return verdict


class _Verification:
    def __init__(self, program: Program, strategy: Strategy) -> None:
        self._program, self._strategy, self._verdict = program, strategy, program.verdict

    def run(self) -> None:
        program, strategy, verdict = self._program, self._strategy, self._verdict
        program.extend_patch([])
        before = verdict.before = strategy.try_original()
        require_tested(before)
        program.extend_patch(before.imported)
        after = verdict.after = strategy.try_patched(before)
        verdict.warnings = list(after.warnings)
        require_tested(after)
        strategy.check_trials(before, after)

        pairs = strategy.record(before, after)
        for pair in pairs:
            self._judge_numbers(pair, after)
        for pair in pairs if program.patched.model is None else ():
            self._judge_results(pair)
        self._judge_kinds_of_file(before, after, pair)
        if (losses := pair.comparison.losses) and not math.isfinite(losses[-1].whole):
            raise StopError("untested", f"the loss is {losses[-1].whole} on one GPU too")
        verdict.instance_norms = instance_norms(pair.split.recording)
        strategy.finish(pair, after)
        self._note_what_was_not_reached(pairs[0])

    def _judge_numbers(self, pair: Pair, after: Report) -> None:
        self._verdict.comparison = None
        if first := pair.comparison.first:
            if (explained := self._strategy.explain(pair, first)) is None:
                raise StopError("untested", _UNREPEATABLE)
            self._fail(pair.comparison, explained)
        self._verdict.comparison = pair.comparison
        if pair.is_partial:
            return
        whole, split = pair.whole, pair.split
        if self._strategy.check_length(pair, after):
            expected = len(whole.recording.steps)
            for run in split.ranks or [split]:
                if (steps := len(run.recording.steps)) != expected:
                    taken = f"{'at least ' * run.stopped}{count(steps, 'step')}"
                    original = f"{'at least ' * whole.stopped}{expected}"
                    self._program.fail(f"takes {taken} where the original takes {original}")
        if (mixed := self._strategy.hidden_mixing(pair)) and (first := mixed.first):
            self._fail(mixed, replace(first, cause=first.cause or MIXING))

    def _fail(self, comparison: Comparison, difference: Difference) -> None:
        self._verdict.comparison, self._verdict.difference = comparison, difference
        self._program.fail(f"its numbers differ from step {difference.step}")

    def _judge_results(self, pair: Pair) -> None:
        found = self._compare_results(pair, pair.whole)
        if not found.is_clean:
            if (again := pair.repeated_reference()) is None:
                raise StopError("untested", _UNREPEATABLE)
            found = self._compare_results(pair, again)
        if first := found.first:
            cause = "" if found.lacks_a_twin else self._strategy.result_cause(pair)
            self._verdict.difference = replace(first, cause=cause)
        self._verdict.results = found
        self._verdict.warnings += found.warnings
        if first:
            self._program.fail(f"it {first.text}")
        if found.unreadable:
            cause = "in a form that dpfix cannot read, so it may be rounding or a fault"
            raise StopError("untested", f"the bytes of {some(found.unreadable)} differ, {cause}")

    def _compare_results(self, pair: Pair, again: Report) -> ResultComparison:
        whole, split, job = pair.whole, pair.split, self._program.patched
        ends = {(run.status, run.stopped, len(run.recording.steps)) for run in (whole, split)}
        # A bare model's calls are counted in another way than a wrapper's.
        stop_alike = job.by_step or not (whole.stopped and pair.recipe.bare.batch_dims)
        is_complete = len(ends) == 1 and whole.status == "passed" and stop_alike
        tolerance = HALF_PRECISION_TOLERANCE if whole.recording.half_precision else RESULT_TOLERANCE
        keys = self._verdict.keys
        if job.by_step:  # A script may wrap its model only where it sees several GPUs.
            new_keys = whole.logs[0].has_data_parallel != split.logs[0].has_data_parallel
        else:
            new_keys = keys is None or keys.exist or bool(pair.recipe.bare.batch_dims)
        leeway = Leeway(tolerance, job.gpus, is_complete, new_keys)
        runs = (whole.results, again.results, split.results)
        return compare_results(*runs, leeway, job.project)

    def _judge_kinds_of_file(self, before: Report, after: Report, pair: Pair) -> None:
        """Check the kinds of file that only the trials leave, as a save of a good model may be."""

        def by_kind(report: Report) -> dict[str, str]:
            left = report.results.left.items()
            project = self._program.patched.project
            return {_kind(name): name for name, path in left if not is_temporary(path, project)}

        if before.stopped or after.stopped:
            return
        recorded, own = by_kind(pair.whole), by_kind(after)
        expected = by_kind(before) if before.status == "passed" else {}
        for kind, name in {**own, **expected}.items():
            if kind and kind not in recorded:
                if kind not in own:
                    self._program.fail(f"it leaves no file like {name}")
                if not pair.whole.stopped and kind not in by_kind(pair.split):
                    self._verdict.not_reached.append(f"the save of {name}")

    def _note_what_was_not_reached(self, pair: Pair) -> None:
        runs = (pair.whole, pair.split)
        if all(run.status == "passed" and not run.stopped for run in runs):
            return
        results = pair.whole.results
        has_saved = any(f.values for n, f in results.files.items() if n not in results.setup)
        reached = results.reached | ({SAVE} if has_saved else set())
        self._verdict.stopped_after = len(pair.comparison.losses)
        missed = [milestone for milestone in MILESTONES if milestone not in reached]
        self._verdict.not_reached = [*missed, "the end of the script"]


def _kind(name: str) -> str:
    suffix = PurePath(name).suffix
    return suffix if suffix[1:2].isalpha() else ""
