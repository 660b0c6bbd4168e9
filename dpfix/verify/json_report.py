"""A verdict as JSON. Every field here is a promise, so each is written out by name."""

import json
import math
from dataclasses import asdict

from dpfix.report.json import listed
from dpfix.verify.protocol import Report
from dpfix.verify.table import patched_names
from dpfix.verify.usage import Usage
from dpfix.verify.verdict.compare import Comparison, Difference
from dpfix.verify.verdict.results.comparison import ResultComparison
from dpfix.verify.verdict.verdict import BatchNormGap, Verdict

Fields = dict[str, object]


def render_json(verdict: Verdict, gpus: int, repair: Fields | None = None) -> str:
    before, after, revision = verdict.before, verdict.after, verdict.revision
    document = {
        "version": 1,
        "status": verdict.status,
        "reason": verdict.reason,
        "gpus": gpus,
        "ranks": gpus if verdict.of_ranks else None,
        "gpu_kind": before and before.gpu_kind,
        "against": revision and {"revision": revision.name, "commit": revision.commit},
        "patched": patched_names(verdict),
        "before": before and _run(before),
        "after": after and _run(after),
        "split": after and _usage(after.usage),
        "comparison": verdict.comparison and _comparison(verdict, verdict.comparison),
        "results": verdict.results and _results(verdict.results),
        "stopped_after": verdict.stopped_after,
        "not_reached": verdict.not_reached,
        "without_gradient": after and after.without_gradient,
        "state_dict": verdict.keys and asdict(verdict.keys),
        **listed("findings", verdict.findings),
        "warnings": verdict.warnings,
        "repair": repair,
    }
    return json.dumps(document, indent=2) + "\n"


def _run(report: Report) -> Fields:
    return {
        "status": report.status,
        "error": report.error or None,
        "location": report.location or None,
        "calls": report.usage.calls,
    }


def _usage(usage: Usage) -> Fields:
    return {
        "calls": usage.calls,
        "split_calls": usage.split_calls,
        "rows": [{"rows": rows, "calls": calls} for rows, calls in usage.shares.most_common()],
    }


def _comparison(verdict: Verdict, comparison: Comparison) -> Fields:
    found, trained = comparison.differences, bool(comparison.losses)
    return {
        "calls": comparison.calls,
        "outputs_match": None if verdict.of_ranks else "output" not in found,
        "gradients_match": "gradient" not in found if trained else None,
        "losses_match": "loss" not in found if trained else None,
        "state_matches": "state" not in found,
        "difference": verdict.difference and verdict.difference.text,
        "first_difference": verdict.difference and _difference(verdict.difference),
        "steps": [
            {
                "step": step,
                "loss_on_one_gpu": _number(loss.whole),
                "loss_on_all_gpus": _number(loss.split),
                "matches": loss.matches,
            }
            for step, loss in enumerate(comparison.losses, 1)
        ],
        "batch_norm": verdict.batch_norm and _batch_norm(verdict.batch_norm),
        "instance_norms": verdict.instance_norms,
        "random_numbers": verdict.draws_random_numbers,
        "note": "; ".join(verdict.notes) or None,
    }


def _results(results: ResultComparison) -> Fields:
    return {
        "printed_matches": results.printed is None,
        "files_match": results.written is None and not results.unreadable,
        "lines": results.lines,
        "files": results.files,
        "varying": results.varying,
    }


def _difference(difference: Difference) -> Fields:
    return {
        "step": difference.step,
        "kind": difference.kind,
        "message": difference.text,
        "layer": difference.layer or None,
        "location": difference.location or None,
        "cause": difference.cause or None,
    }


def _batch_norm(gap: BatchNormGap) -> Fields:
    return {"layers": gap.layers, "measured": gap.of, "gap": _number(gap.share)}


def _number(value: float) -> float | None:
    """Return None for NaN and infinity, which JSON lacks."""
    return value if math.isfinite(value) else None
