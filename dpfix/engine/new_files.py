"""Makes the files that fixes add a part of the result, linked with those that need them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dpfix.engine.findings import Skipped
from dpfix.engine.paths import display_path
from dpfix.engine.results import FileResult


def with_new_files(
    outcomes: Sequence[FileResult | Skipped], cwd: Path
) -> list[FileResult | Skipped]:
    files = {o.absolute_path: o for o in outcomes if isinstance(o, FileResult)}
    for user, new in [(file, new) for file in files.values() for new in file.created]:
        from dpfix.source.diffs import creating_diff

        name, content = display_path(new.path, cwd), new.text.encode()
        patch = creating_diff(name, new.text)
        files.setdefault(
            new.path, FileResult(name, new.path, patched=content, patch=patch, is_new=True)
        )
        members = (new.path, user.absolute_path)
        group = tuple(sorted({p for path in members for p in (path, *files[path].linked)}))
        files.update((path, replace(files[path], linked=group)) for path in group)
    return [*files.values(), *(outcome for outcome in outcomes if isinstance(outcome, Skipped))]
