"""Makes the files that fixes add a part of the result, linked with those that need them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dpfix.engine.findings import Skipped
from dpfix.engine.projects.paths import display_path
from dpfix.engine.results import FileResult
from dpfix.source.edits import Edit
from dpfix.source.storage import document_from
from dpfix.transforms.migration.helper_text import helper_text


def with_new_files(
    outcomes: Sequence[FileResult | Skipped], cwd: Path
) -> list[FileResult | Skipped]:
    files = {o.absolute_path: o for o in outcomes if isinstance(o, FileResult)}
    additions = [(file, new) for file in files.values() for new in file.created]
    for user, new in additions:
        uses = {name for _, other in additions if other.path == new.path for name in other.uses}
        known = files.get(new.path, FileResult(display_path(new.path, cwd), new.path))
        files[new.path] = _with_text(known, helper_text(uses, new.existing), new.existing)
        members = (new.path, user.absolute_path)
        group = tuple(sorted({p for path in members for p in (path, *files[path].linked)}))
        files.update((path, replace(files[path], linked=group)) for path in group)
    return [*files.values(), *(outcome for outcome in outcomes if isinstance(outcome, Skipped))]


def _with_text(file: FileResult, text: str, existing: str) -> FileResult:
    from dpfix.source.diffs import creating_diff, unified_diff

    if not existing:
        patch = creating_diff(file.path, text)
        return replace(file, patched=text.encode(), patch=patch, is_new=True)
    original = file.absolute_path.read_bytes()
    document = document_from(file.absolute_path, original)
    edits = document.stored_edits([Edit(len(document.text), len(document.text), text)])
    patch = unified_diff(file.path, document, edits)
    return replace(file, original=original, patched=document.edited(edits).encode(), patch=patch)
