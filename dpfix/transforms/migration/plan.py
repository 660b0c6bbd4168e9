"""One script's migration: its fix, or what stands in the way. Two rules report it."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from dpfix.analysis import Doubt, File, Program, Site, TrainingProgram, syntax, training_program
from dpfix.transforms.diagnostic import Destination, Fix, NewFile
from dpfix.transforms.migration import helper_file
from dpfix.transforms.migration.edits import Editor
from dpfix.transforms.target import Target


@dataclass(frozen=True)
class Migration:
    training: TrainingProgram
    doubts: list[Doubt]
    fix: Fix | None = None


def migration_of(target: Target) -> Migration | None:
    if target.options.to is not Destination.DDP:
        return None
    return target.program.remember(("migration", target.file), lambda: _plan(target))


def _plan(target: Target) -> Migration | None:
    program, script = target.program, target.file
    if helper_file.imports_helper(program, script) or helper_file.is_helper(program, script.path):
        return None
    files = [script, *filter(None, map(program.file, program.imports.may_be_run_by(script.path)))]
    name = helper_file.free_name(program, files) or helper_file.NAMES[-1]
    training = training_program(program, script, name)
    if training is None:
        return None
    doubts = [*training.doubts, *_setting_doubts(target, training)]
    if any(doubt.is_final for doubt in doubts):
        return Migration(training, [doubt for doubt in doubts if doubt.is_final])

    editor = Editor(training, name)
    edits = {script: [], **editor.edits()}
    home = helper_file.home_for(program, script, list(edits))
    stuck = [(site, "has to change, but cannot where it stands") for site in editor.stuck]
    if home is None:
        stuck.append(
            (training.losses[0][0], "is in a file that could not import the script's helper")
        )
    if home is None or stuck:
        advice = "Give it a statement of its own, or move the files into one package."
        return Migration(training, [Doubt(*found, advice, is_final=True) for found in stuck])

    doubts += _other_jobs(program, edits)
    for file, own in edits.items():
        first_use = min((edit.start for edit in own), default=len(file.source.text))
        own[:0] = home.import_edits(program, file, name, first_use)
    path = home.folder / f"{name}.py"
    command = f"torchrun --nproc_per_node=gpu {_how_to_start(target, home)}"
    fix = target.fix(
        "unsafe" if doubts else "safe",
        f"Share each batch among the ranks. Run it as `{command}`.",
        edits.items(),
    )
    is_there = helper_file.is_helper(program, path)
    created = () if is_there else (NewFile(path, helper_file.helper_text()),)
    return Migration(training, doubts, replace(fix, created=created))


def _other_jobs(program: Program, edited: Iterable[File]) -> Iterator[Doubt]:
    """Importing the helper starts the ranks, which a job that starts its own cannot have."""
    users = {user for file in edited for user in program.imports.dependents(file.path)}
    for user in filter(None, map(program.file, sorted(users))):
        for call in syntax.calls_in(user.source.tree, "init_process_group"):
            problem = "starts ranks of its own, in a program that imports files of this one"
            yield Doubt(
                Site(user, call), problem, "If it is not run by torchrun, use --unsafe-fixes."
            )


def _setting_doubts(target: Target, training: TrainingProgram) -> list[Doubt]:
    site: Site = training.losses[0][0] if training.losses else training.doubts[0].site
    if target.source.path.suffix == ".ipynb":
        problem = "is computed in a notebook, which torchrun cannot start"
        return [Doubt(site, problem, "Use `--to dataparallel`, or export it.", is_final=True)]
    if not target.options.supports(1, 10):
        problem = "is computed with a torch before 1.10, which has no torchrun"
        return [Doubt(site, problem, "Upgrade torch, and pass --torch-version.")]
    return []


def _how_to_start(target: Target, home: helper_file.Home) -> str:
    path = target.file.path
    if home.package and path.is_relative_to(home.folder):
        return "-m " + ".".join(path.relative_to(home.folder.parent).with_suffix("").parts)
    return os.path.relpath(path, target.options.cwd or target.program.workspace.root)


def place_in_script(target: Target, site: Site) -> Site:
    """A finding is the script's, so one in another file is shown at the script's last statement."""
    if target.holds(site):
        return site
    last = target.source.tree.body[-1]
    return Site(target.file, getattr(last, "test", None) or getattr(last, "iter", last))
