"""The programs that wrap a model in DistributedDataParallel."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, wraps
from pathlib import Path
from typing import TypeVar

from dpfix.analysis.domain.base import Branch
from dpfix.analysis.domain.conditions import exclude_each_other, implies
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import Distributed, Site
from dpfix.analysis.graph.control import guards_on_the_way
from dpfix.analysis.libraries.distributed.parallel import DISTRIBUTE
from dpfix.analysis.libraries.distributed.processes import PROCESSES, SPAWN
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.project.texts import whole_word

Found = TypeVar("Found")
_WRAPPER = "DistributedDataParallel"
_INIT = "torch.distributed.init_process_group"


class DdpJob:
    """One run that wraps a model, and the files that its script can reach."""

    def __init__(self, program: Program, script: File, facts: Facts) -> None:
        self.program = program
        self.script = script
        self.facts = facts
        self.wraps = [e.result for e in facts.of(DISTRIBUTE) if type(e.result) is Distributed]
        self.inits = facts.of(_INIT)
        self.starts = [start.site for start in facts.of(_INIT, DISTRIBUTE)]
        """Past any of these, there are several ranks."""

    @cached_property
    def paths(self) -> list[Path]:
        return [self.script.path, *self.program.imports.needed_by(self.script.path)]

    def files_with(self, word: str) -> list[File]:
        def find() -> list[File]:
            paths = (path for path in self.paths if self.program.may_mention(path, word))
            return [file for path in paths if (file := self.program.file(path))]

        return self.program.remember(("job files", self.script, word), find)

    def mentions(self, *names: str) -> Iterator[tuple[Site, syntax.Mention]]:
        """Every name or attribute that is spelled so, whether or not the run gets there."""
        for name in names:
            texts = map(self.program.imports.text, self.paths)
            paths = (t.path for t in texts if t.has_word(name) or self.program.is_edited(t.path))
            for file in filter(None, map(self.program.file, paths)):
                for use in file.references(name):
                    yield Site(file, use.node, file.enclosing(use.parents)), use

    def strings(self, word: str) -> Iterator[tuple[Site, syntax.Mention]]:
        for file in self.files_with(word):
            for use in syntax.strings(file.source, word):
                yield Site(file, use.node, file.enclosing(use.parents)), use

    def is_in_ranks(self, site: Site) -> bool:
        """Whether a site is reached with the ranks started, on a path that also wraps a model."""
        starts = self.starts
        workers = {e.node for e in self.facts.of(*SPAWN, *PROCESSES)}

        def process(of: Site) -> list[syntax.Located]:
            return [caller.node for caller in of.callers() if caller.node in workers]

        return any(not exclude_each_other(site.branch, w.site.branch) for w in self.wraps) and any(
            process(start) == process(site)
            and start.order < site.order
            and not exclude_each_other(site.branch, start.branch)
            for start in starts
        )

    def is_only_for_ranks(self, site: Site) -> bool:
        """Whether a run with a single process skips a site, if there can be such a run."""
        return any(implies(_way_to(site), _way_to(start)) for start in self.starts)

    def has_started(self, site: Site) -> bool:
        """Whether there is a process group on every way to a site. Other scripts may import it."""
        if site.file is not self.script or self.program.imports.dependents(site.file.path):
            return False
        # A run need not follow every call to a function.
        functions = (step.function for step in (site, *site.callers()) if step.function)
        if any(len(f.file.mentions(f.name)) > 1 for f in functions if f.name != "__init__"):
            return False
        return any(
            init.site.order < site.order and implies(_way_to(site), _way_to(init.site))
            for init in self.inits
        )

    @cached_property
    def has_one_rank(self) -> bool:
        return bool(self.inits) and all(init.constant("world_size") == 1 for init in self.inits)


def once_per_job(query: Callable[[DdpJob], Iterable[Found]]) -> Callable[[DdpJob], list[Found]]:
    """Cache a query's answer. Each file that a job runs asks the same questions."""

    @wraps(query)
    def remembered(job: DdpJob) -> list[Found]:
        return job.program.remember((query, job), lambda: list(query(job)))

    return remembered


def _way_to(site: Site) -> Branch:
    return tuple((test.node, outcome) for test, outcome in guards_on_the_way(site))


def may_distribute(program: Program) -> bool:
    """Whether the project has a DistributedDataParallel. It takes no run to tell."""
    return bool(_wrap_calls(program))


def jobs_using(program: Program, file: File) -> list[DdpJob]:
    """The jobs that may run a file's code."""

    def find() -> list[DdpJob]:
        users = {file.path, *program.imports.dependents(file.path)}
        found: list[DdpJob] = []
        for home, calls in _wrap_calls(program).items():
            scripts = [home.path, *program.imports.dependents(home.path)]
            if not users.isdisjoint(scripts):
                found += (job for p in scripts if p in users for job in _from_the_top(program, p))
                found += _from_inside(program, home, calls) if home.path in users else []
        return [job for job in dict.fromkeys(found) if not job.has_one_rank]

    return program.remember(("jobs", file), find, []) if may_distribute(program) else []


def _wrap_calls(program: Program) -> dict[File, list[syntax.Mention]]:
    def find() -> dict[File, list[syntax.Mention]]:
        names = [_WRAPPER, *sorted(program.aliases(_WRAPPER))]
        paths = sorted({path for name in names for path in _paths_calling(program, name)})
        calls = {
            file: [use for name in names for use in file.mentions(name) if use.call]
            for file in filter(None, map(program.file, paths))
        }
        return {file: found for file, found in calls.items() if found and not file.is_helper}

    return program.remember("distributing", find)


def _paths_calling(program: Program, name: str) -> Iterator[Path]:
    call = re.compile(rf"{whole_word(name)}[\s\\)]*\(")
    return (path for path in program.paths_with(name) if call.search(program.text(path)))


def _from_the_top(program: Program, path: Path) -> list[DdpJob]:
    def find() -> list[DdpJob]:
        is_a_script = program.may_mention(path, "__main__") or not program.imports.dependents(path)
        script = program.file(path) if is_a_script else None
        jobs = [DdpJob(program, script, program.rank_setup(script))] if script else []
        return [job for job in jobs if job.wraps]

    return program.remember(("job", path), find, [])


def _from_inside(program: Program, home: File, calls: list[syntax.Mention]) -> list[DdpJob]:
    """Find the jobs that start in a function with no visible caller."""

    def find() -> list[DdpJob]:
        reached: set[ast.AST] = {
            wrap.site.node for job in _from_the_top(program, home.path) for wrap in job.wraps
        }
        starts = (home.enclosing(use.parents) for use in calls if use.call not in reached)
        functions = dict.fromkeys(function for function in starts if function)
        jobs = (DdpJob(program, home, program.rank_setup(f)) for f in functions if not f.owner)
        return [job for job in jobs if job.wraps and job.inits]

    return program.remember(("inner jobs", home), find, [])
