"""Which classes of other files can bring a file's code onto their forward path."""

import ast
from collections.abc import Iterable, Sequence, Set
from functools import cache, partial
from heapq import heappop, heappush
from itertools import islice

from dpfix.analysis import hints
from dpfix.analysis.domain.facts import Facts, Summary
from dpfix.analysis.interpreter.frame import Analysis
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.rnn import PACK
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.project.texts import Text

MAX_IN_A_CROWD = 4
_Users = tuple[list[str], list[Class]]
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
    called = frozenset(_callable_from_outside(program, file))
    extended = frozenset(cls.name for cls in file.classes)
    seen = set(called)
    while called or extended:
        functions: set[str] = set()
        known = len(found)
        for text in dependents:
            used, bases = called and called & text.words, extended and extended & text.bases
            if used or bases:  # The files that one user imports mostly lead to the same question.
                search = partial(_users_in_text, program, text, used, bases)
                more_functions, classes = program.remember((text, *used, None, *bases), search)
                functions.update(more_functions)
                found.update(dict.fromkeys(classes))
        called = frozenset(functions - seen)
        extended = frozenset(cls.name for cls in list(found)[known:])
        seen |= called
    return list(found)


def _users_in_text(program: Analysis, text: Text, called: Set[str], extended: Set[str]) -> _Users:
    file = program.file(text.path)
    return _users_in(file, called, extended) if file else ([], [])


def _some_callers(program: Analysis, file: File, dependents: Sequence[Text]) -> list[Class]:
    """Pick a few classes from a crowd. A fault in what they call mostly shows from any one."""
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
    """Find the child modules that run a file's code because their parent hands it over."""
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
    """Name the definitions about which the file's own forward paths do not tell everything."""
    names = set()
    for cls in file.classes:
        summary = program.forward(cls)
        facts = summary and summary.facts
        if _has_strays(facts) if facts else _places_tensors(file, cls.node):
            names.add(cls.name)
            continue
        entered = {*facts.entered, *program.blueprint(cls).facts.entered} if facts else ()
        placing = {
            name
            for name, method in cls.methods.items()
            if method not in entered and not name.startswith("__")
            if isinstance(method.node, ast.stmt) and _places_tensors(file, method.node)
        }
        if placing:  # Whoever builds an instance may hand it to the code that calls these.
            names |= {*placing, cls.name}
    functions = [node for node in file.source.tree.body if isinstance(node, ast.FunctionDef)]
    names.update(f.name for f in functions if _places_tensors(file, f))
    return names.union(_users_in(file, names, set())[0])


def _has_strays(facts: Facts) -> bool:
    return facts.has(PACK) or any(origin.meetings for origin in facts.origins)


def _users_in(file: File, called: Set[str], extended: Set[str]) -> _Users:
    """Find the functions that use a name, and the classes that use or extend one, in turn."""
    aliases = (alias for alias, name in file.aliases.items() if name in called)
    using = set[int]().union(*map(file.definitions_with, (*called, *aliases)))
    using.update(position for name in extended for position in file.heirs.get(name, ()))
    functions: list[str] = []
    classes: list[Class] = []
    ahead = sorted(using)
    while ahead:
        position = heappop(ahead)
        node = file.definitions[position]
        further: Iterable[int]
        if isinstance(node, ast.FunctionDef):
            functions.append(node.name)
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
    """Tell whether code names a device or makes a tensor. Other code is harmless to call."""
    written = syntax.words_of(syntax.lines_text(file.source, code))
    words = written | {name for alias, name in file.aliases.items() if alias in written}
    may_place = words & torch_api.MAKERS or words & _PLACERS or any(map(_is_a_device_word, words))
    return bool(may_place) and any(_places_a_tensor(file, node) for node in syntax.walk(code))


def _places_a_tensor(file: File, node: ast.AST) -> bool:
    match node:
        case ast.Call(callee):
            name = syntax.last_name(callee)
            name = file.aliases.get(name, name)
            is_made_on_cpu = name in torch_api.MAKERS and not syntax.keyword(node, "device")
            return is_made_on_cpu or name in _PLACERS or name == "device"
        case ast.Constant(value):
            return str(value).startswith("cuda")
        case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
            return _is_a_device_word(name)
    return isinstance(node, ast.Attribute) and node.attr == "cuda"


@cache
def _is_a_device_word(word: str) -> bool:
    return "cuda" in word or hints.looks_like_device(word)
