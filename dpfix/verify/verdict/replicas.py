"""Verifies DataParallel: one process, with a replica of the model on each GPU."""

from dataclasses import replace

from dpfix.verify.protocol import BareModels, Controls, Overrun, Recipe, Reference, Report
from dpfix.verify.records import CallRecord, Recording
from dpfix.verify.verdict.compare import Comparison, Difference, compare
from dpfix.verify.verdict.controls import batch_norms, drawn_for_each_row, learn, rigid_draw
from dpfix.verify.verdict.divergence import first_mixing
from dpfix.verify.verdict.program import Program, StopError
from dpfix.verify.verdict.strategy import SPARE_STEPS, STEPS_AFTER_HARDWARE, Pair, Strategy
from dpfix.verify.verdict.verdict import changed_keys
from dpfix.verify.wording import count, some

_STEPS_WITH_VARIED_DRAWS = 5


class Replicas(Strategy):
    def __init__(self, program: Program, *, adds_wrappers: bool = False) -> None:
        super().__init__(program)
        self._adds_wrappers = adds_wrappers
        self._limit = program.patched.steps
        self._with_varied_draws: dict[Pair, Pair] = {}
        """The same runs with each row's own draws. Batch norm's gap may depend on them."""

    def try_original(self) -> Report:
        return self.program.launch(replace(self.program.unpatched, title="as it is"))

    def try_patched(self, before: Report) -> Report:
        return self.program.run_patched() if self.program.patched.patched else before

    def check_trials(self, before: Report, after: Report) -> None:
        self.verdict.keys = changed_keys(before.state_keys, after.state_keys)
        if after.status == "failed":
            self._rule_out_bad_input(after)
            raise StopError("failed", f"{self.program.name} fails")
        self.verdict.warnings += after.usage.warnings(ran_to_its_end=not after.stopped)
        if not after.usage.calls:
            never = "the script never calls a DataParallel model; try --model, or --to"
            raise StopError("untested", never)

    def _rule_out_bad_input(self, after: Report) -> None:
        if self.program.unpatched.model is not None:
            job = replace(self.program.unpatched, role="record-whole", gpu_kind="virtual-cpu")
            whole = self.program.launch(replace(job, title="on one GPU"))
            if not whole.usage.calls and whole.error.split(":")[0] == after.error.split(":")[0]:
                advice = "the original fails on one device too, so check --input"
                raise StopError("untested", f"{advice}: {whole.error}")

    def record(self, before: Report, after: Report) -> list[Pair]:
        program, usage = self.program, after.usage
        if after.gpu_kind != "virtual-cpu":
            self._limit = min(usage.calls, max(STEPS_AFTER_HARDWARE, usage.last_new_call))
        subject = replace(program.patched, steps=self._limit)
        bare = BareModels(usage.wrapped, min(usage.backward_passes, self._limit or usage.calls))
        overrun = Overrun(2 * usage.calls + SPARE_STEPS, usage.backward_passes)
        may_be_bare = self._adds_wrappers or bool(program.revision)
        recipe = Recipe("", bare=bare if may_be_bare else BareModels(), overrun=overrun)
        original = replace(subject, patched=program.revision)
        pair = Pair(self, original, subject, recipe)
        if not pair.whole.recording.is_empty:
            self.verdict.keys = changed_keys(
                pair.whole.state_keys, after.state_keys, adds_wrappers=self._adds_wrappers
            )
        else:
            cause = pair.whole.error or f"it calls no {some(list(usage.wrapped))}"
            if pair.whole.status == "failed" and subject.model is None:
                unwrapped = replace(original, unwrapped=True)
                pair = Pair(self, unwrapped, subject, replace(recipe, bare=bare))
            if pair.whole.recording.is_empty:
                raise StopError("untested", f"the original gave no numbers to compare: {cause}")
            self.verdict.notes.append("the original fails in a wrapper, so it ran without one")

        is_edited = bool(program.revision or subject.patched)
        if not is_edited or not (pair.comparison.changed_form or _ends_early(pair)):
            return [pair]
        # What the original cannot vouch for is held to the new code on one device.
        pair.is_partial = True
        pair.comparison = compare(pair.whole.recording, pair.split.recording, allow_new_form=True)
        return [Pair(self, subject, subject, recipe), pair]

    def explain(self, pair: Pair, difference: Difference) -> Difference | None:
        if pair.is_partial and _is_uncontrolled_past_the_wrapper(pair):
            cause = "with random numbers or batch norm, which cannot be held still there"
            raise StopError("untested", f"the original trains past its wrapper, {cause}")
        located = pair.locate(difference)
        if located and not pair.comparison.changed_form:
            if draw := rigid_draw(pair.whole.recording, pair.split.recording):
                raise StopError(
                    "untested", f"each GPU draws over its own part of the batch: {draw}"
                )
        return located

    def check_length(self, pair: Pair, after: Report) -> bool:
        """Allow a recording to fail only at the script's end, where a test of accuracy often is."""
        whole, split = pair.whole, pair.split
        calls = min(after.usage.calls, self._limit or after.usage.calls)
        passes = after.usage.backward_passes if calls == after.usage.calls else 0
        if split.status != "passed":
            if split.usage.calls < calls or split.usage.backward_passes < passes:
                raise StopError("untested", f"{self.program.name} {_ending(split)}")
        if _ends_early(pair):
            raise StopError("untested", f"on one GPU, the code {_ending(whole)}")
        return not (any if self._limit else all)([whole.stopped, split.stopped])

    def hidden_mixing(self, pair: Pair) -> Comparison | None:
        """Look for mixing that a small weight, or equal draws for all rows, would hide.

        Both signs can be innocent, so each counts only if it leads to a line that mixes rows.
        """
        if found := _mixing(pair, pair.comparison.faint):
            return found
        runs = (pair.whole.recording, pair.split.recording)
        if not (kinds := drawn_for_each_row(*runs)):
            return None
        calls = max(sum(c.step <= _STEPS_WITH_VARIED_DRAWS for c in run.calls) for run in runs)
        controls = replace(pair.recipe.controls, varied_draws=kinds)
        varied = pair.recorded_again(replace(pair.recipe, controls=controls, calls=calls))
        if not varied.comparison.differences:
            self._with_varied_draws[pair] = varied
        return _mixing(varied, varied.comparison.first or varied.comparison.faint)

    def finish(self, pair: Pair, after: Report) -> None:
        verdict, split, comparison = self.verdict, pair.split.recording, pair.comparison
        if not comparison.losses:
            _require_evidence(comparison, after)
        if self.program.patched.gpus > 1:
            _require_split(after)
        gap = pair in self._with_varied_draws and self._with_varied_draws[pair].batch_norm_gap()
        layers = sorted(batch_norms(split))
        verdict.batch_norm = replace(gap, layers=layers) if gap else pair.batch_norm_gap()
        verdict.draws_random_numbers = any(any(call.draws.values()) for call in split.calls)
        if pair.is_partial:
            verdict.notes.append(
                "where the original stops or returns something else, "
                f"{self.program.name} was compared with itself on one device"
            )
        if split.held_back:
            held = some(split.held_back, 2)
            verdict.notes.append(f"the original does not train {held}, so they were held still")
        if comparison.unmerged:
            verdict.notes.append(f"{comparison.unmerged}, which was not compared")
        if self.program.patched.model is not None:
            for name, how in comparison.mergings.items():
                verdict.notes.append(f"{name} comes from each GPU: its caller must take the {how}")

    def compare(self, whole: Recording, split: Report) -> Comparison:
        return compare(whole, split.recording)

    def reference(self, whole: Recording) -> Reference:
        return Reference(whole.parameters, whole.calls[0].outputs if whole.calls else {})

    def learn(self, pair: Pair) -> Controls:
        return learn(pair.recipe.controls, pair.whole.recording, pair.split.recording)

    def up_to(self, recipe: Recipe, split: Recording, step: int, call: int | None) -> Recipe:
        calls = sum(other.step <= step for other in split.calls) if call is None else call + 1
        return replace(recipe, calls=calls)

    def tracing(self, recipe: Recipe, difference: Difference) -> Recipe:
        return replace(recipe, traced_call=difference.call)

    def trace_of(self, report: Report) -> CallRecord | None:
        return next((call for call in report.recording.calls if call.trace), None)


def _mixing(pair: Pair, sign: Difference | None) -> Comparison | None:
    located = pair.locate(sign, first_mixing) if sign and sign.call is not None else None
    return pair.comparison.including(located) if located and located.layer else None


def _require_evidence(comparison: Comparison, after: Report) -> None:
    if after.stopped:
        raise StopError("untested", "it was stopped before any backward pass; raise --steps")
    if comparison.unmerged:
        cause = "and no backward pass shows how they are combined"
        raise StopError("untested", f"{comparison.unmerged}, {cause}")
    if not comparison.has_finite_output:
        raise StopError("untested", "there is no loss, and no finite output to compare")


def _require_split(after: Report) -> None:
    usage = after.usage
    if set(usage.shares) == {(1,)}:
        raise StopError("untested", "a batch of one sample reaches one GPU; use a larger one")
    if not usage.split_calls:
        raise StopError("untested", "no call was split over the GPUs")
    if usage.trained and not usage.trained_split:
        raise StopError("untested", "one GPU did all the training")


def _is_uncontrolled_past_the_wrapper(pair: Pair) -> bool:
    is_bypassed = not any(call.trained for call in pair.whole.recording.calls)
    trained = (call for call in pair.split.recording.calls if call.trained)
    return is_bypassed and any(call.batch_norms or any(call.draws.values()) for call in trained)


def _ends_early(pair: Pair) -> bool:
    old, new = pair.whole.recording, pair.split.recording
    is_shorter = len(old.calls) < len(new.calls) or len(old.steps) < len(new.steps)
    return pair.whole.status != "passed" and is_shorter


def _ending(report: Report) -> str:
    after = f" after {count(len(report.recording.calls), 'call')}" if report.gpu_kind else ""
    return f"stopped{after} while its numbers were recorded: {report.error}"
