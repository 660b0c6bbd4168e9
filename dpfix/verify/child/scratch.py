"""Smooths over what a script would notice of its scratch tree."""

from __future__ import annotations

import errno
import os
from dataclasses import replace

from dpfix.verify.child.writes import Write, on_write
from dpfix.verify.isolation import overlay, scratch_copy
from dpfix.verify.isolation.tree import COPY_VARIABLE, real_name
from dpfix.verify.protocol import Job


def adapt_to_scratch_tree(job: Job) -> Job:
    if not job.workspace:
        return job
    if job.protection == "overlay":
        overlay.allow_folder_renames()
    elif COPY_VARIABLE in os.environ:
        scratch_copy.import_from_the_copy(job.project or real_name(os.getcwd()))
        on_write(_make_writable)
        return replace(job, args=list(map(scratch_copy.seen_argument, job.args)))
    return job


def _make_writable(write: Write) -> None:
    follows_link = write.kind in ("overwrite", "update")
    keeps_content = write.kind == "update"
    scratch_copy.make_writable(write.path, follows_link=follows_link, keeps_content=keeps_content)


def explain_refusal(error: BaseException | None, job: Job) -> str:
    """Explain an error that looks like a write which the protection of files refused."""
    if error is None or not job.workspace or job.protection == "none":
        return ""
    if job.protection == "overlay":
        signs = [os.strerror(errno.EROFS), os.strerror(errno.EOVERFLOW)]
        advice = "no overlay covers that place, so have the script write within its project"
    else:
        signs = [os.strerror(errno.EACCES), "cannot be opened", "readonly database"]
        advice = "Landlock lets it write only to a copy of its project, so give it a relative path"
    is_refusal = any(sign in str(error) for sign in signs)
    return f"verify protects your files, and {advice}" if is_refusal else ""
