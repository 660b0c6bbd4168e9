"""Which classes of other files can bring a file's code onto their forward path."""

import ast
from collections.abc import Iterable, Sequence
from functools import cache
from heapq import heappop, heappush
from itertools import islice

from dpfix.analysis import hints
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.interpreter.frame import Analysis
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.rnn import PACK
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.project.texts import Text

MAX_IN_A_CROWD = 4
_MAKERS = torch_api.FACTORIES | torch_api.RANDOM_FACTORIES | torch_api.LEGACY_TYPES
_PLACERS = frozenset(
    ["cuda", "numpy", "from_numpy", "parameters", "pack_padded_sequence", "pad_packed_sequence"]
)


def outside_classes(program: Analysis, file: File) -> list[Class]:
    dependents = program.imports.dependent_texts(file.path)
    if not dependents:
        return []
    if program.imports.is_crowded(file.path):
        return _some_callers(program, file, dependents)
    found: dict[Class, None] = {}
    called, extended = _callable_from_outside(program, file), {cls.name for cls in file.classes}
    seen = set(called)
    while called or extended:
        functions: set[str] = set()
        known = len(found)
        for text in dependents:
            used, bases = called and called & text.words, extended and extended & text.bases
            if (used or bases) and (user := program.file(text.path)):
                more_functions, classes = _users_in(user, used, bases)
                functions |= more_functions - seen
                found.update(dict.fromkeys(classes))
        seen |= functions
        called, extended = functions, {cls.name for cls in list(found)[known:]}
    return list(found)


def _some_callers(program: Analysis, file: File, dependents: Sequence[Text]) -> list[Class]:
    """A sample of a crowd. A fault in what they call mostly shows from any of them."""
    defined = {node.name for node in file.definitions}
    importers = [text for text in dependents if defined & text.imported_words and text.bases]
    called = _callable_from_outside(program, file) if importers else set()
    paths = (text.path for text in importers if called & text.imported_words)
    users = filter(None, map(program.file, paths))
    found = (
        cls for user in islice(users, MAX_IN_A_CROWD) for cls in _users_in(user, called, set())[1]
    )
    return list(islice(found, MAX_IN_A_CROWD))


def visiting_children(program: Analysis, file: File, paths: list[Summary]) -> list[Summary]:
    """Children that run the file's code without importing it, as their parent hands it over."""
    queue = [path for path in paths if path.cls.file is not file]
    seen, found = {path.cls for path in paths}, []
    for parent in queue:
        for cls in parent.children:
            if cls not in seen and cls.file is not file and (path := program.forward(cls)):
                seen.add(cls)
                queue.append(path)
                if any(function.file is file for function in path.facts.entered):
                    found.append(path)
    return found


def _callable_from_outside(program: Analysis, file: File) -> set[str]:
    """The definitions about which the file's own forward paths do not tell everything."""
    names = set()
    for cls in file.classes:
        summary = program.forward(cls)
        facts = summary.facts if summary else None
        entered = {
            **(facts.entered if facts else {}),
            **(program.blueprint(cls).facts.entered if facts else {}),
        }
        others = [m for m in cls.methods.values() if m not in entered and m.name != "__init__"]
        strays = facts and (facts.has(PACK) or any(origin.meetings for origin in facts.origins))
        if strays or (not facts and _places_tensors(file, cls.node)):
            names.add(cls.name)
        else:
            placing = {
                m.name
                for m in others
                if not m.name.startswith("__")
                and isinstance(m.node, ast.stmt)
                and _places_tensors(file, m.node)
            }
            # Whoever builds an instance may hand it to the code that calls these.
            names |= placing | ({cls.name} if placing else set())
    functions = [node for node in file.source.tree.body if isinstance(node, ast.FunctionDef)]
    names.update(f.name for f in functions if _places_tensors(file, f))
    return names | _users_in(file, names, set())[0]


def _users_in(file: File, called: set[str], extended: set[str]) -> tuple[set[str], list[Class]]:
    """The functions and plain classes that use a name, and the classes that use or extend one."""
    aliases = (alias for alias, name in file.aliases.items() if name in called)
    using = set[int]().union(*map(file.definitions_with, (*called, *aliases)))
    using.update(position for name in extended for position in file.heirs.get(name, ()))
    functions: set[str] = set()
    classes: list[Class] = []
    ahead = sorted(using)
    while ahead:
        position = heappop(ahead)
        node = file.definitions[position]
        further: Iterable[int]
        if isinstance(node, ast.FunctionDef):
            functions.add(node.name)
            further = file.definitions_with(node.name)
        else:
            classes.append(file.class_at(node, None))
            further = file.heirs.get(node.name, ())
        for later in further:
            if later > position and later not in using:
                using.add(later)
                heappush(ahead, later)
    return functions, classes


def _places_tensors(file: File, code: ast.stmt) -> bool:
    """Code that names no device and makes no tensor is harmless, whoever calls it."""
    written = syntax.words_of(syntax.lines_text(file.source, code))
    words = written | {name for alias, name in file.aliases.items() if alias in written}
    if (
        words.isdisjoint(_MAKERS)
        and words.isdisjoint(_PLACERS)
        and not any(map(_is_a_device_word, words))
    ):
        return False
    for node in syntax.walk(code):
        if isinstance(node, ast.Call):
            name = syntax.last_name(node.func)
            name = file.aliases.get(name, name)
            if (
                name in _PLACERS
                or name == "device"
                or (name in _MAKERS and not syntax.keyword(node, "device"))
            ):
                return True
        elif isinstance(node, ast.Constant):
            if str(node.value).startswith("cuda"):
                return True
        elif isinstance(node, ast.Name) or (
            isinstance(node, ast.Attribute) and syntax.is_self(node.value)
        ):
            if _is_a_device_word(syntax.last_name(node)):
                return True
        elif isinstance(node, ast.Attribute) and node.attr == "cuda":
            return True
    return False


@cache
def _is_a_device_word(word: str) -> bool:
    return "cuda" in word or hints.looks_like_device(word)
