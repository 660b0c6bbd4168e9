"""DPF601: every rank puts its model, or its labels, on the same GPU."""

from collections.abc import Iterator
from functools import partial

from dpfix.analysis.queries.ranks.gpus import shared_by_batches, shared_by_models
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.edits.attempts import attempt
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.ranks.own_gpu import GPU_ADVICE, to_own_gpu
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF601"


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    models = shared_by_models(job)
    labels = [shared for shared, meets in shared_by_batches(job) if meets]
    for shared in models or labels:
        if target.holds(shared.site):
            which = "the same GPU" if shared.device else "GPU 0, as none has chosen its own yet"
            effect = "the model" if models else "a tensor that meets the model's output"
            fix, advice = attempt(partial(to_own_gpu, target, job, shared), GPU_ADVICE)
            message = f"every rank puts {effect} on {which}"
            related = [(shared.wrap.site, "wrapped here")]
            yield target.report(CODE, shared.site, message, related=related, fix=fix, advice=advice)


RULE = Rule(
    code=CODE,
    name="ranks-share-a-gpu",
    summary="Every rank puts its model, or its labels, on the same GPU.",
    why=(
        'Each process starts with GPU 0 as its current one, so `.cuda()` and `"cuda"` mean GPU 0 '
        "until `set_device` is called. NCCL refuses two ranks on one GPU, and labels on GPU 0 "
        "cannot meet the output of another."
    ),
    fix_safety=(
        "Unsafe, as other tensors may be left on the first GPU. It takes the rank's GPU from "
        "`device_ids`, from a variable that holds the local rank, or from `LOCAL_RANK`."
    ),
    before=example(WRAP),
    after=example(SELECT, WRAP),
    check=for_each_job(check),
)
